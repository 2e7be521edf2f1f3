"""A kernel that refuses float32 stays in 16 bits in the reference, and the code around it is checked."""

import pytest
import torch
from torch import Tensor, nn

from lightning_precision_guard import PrecisionGuard, Report, in_shadow
from tests.helpers import fit
from tests.replay.harness import Subject, run_without_trace


def refuse(x, slopes):
    if x.dtype == torch.float32 or slopes.dtype != torch.float32:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")


def plain_function(x, slopes):
    if x.dtype != torch.bfloat16:
        raise TypeError(f"expected dtype BFloat16, got {x.dtype}")
    return x * slopes.to(x.dtype)


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slopes):
        refuse(x, slopes)
        ctx.save_for_backward(slopes)
        return x * slopes.to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        refuse(gradient, *ctx.saved_tensors)
        return gradient * ctx.saved_tensors[0].to(gradient.dtype), None


@torch.library.custom_op("precision_guard_tests::half_only", mutates_args=())
def operator(x: Tensor, slopes: Tensor) -> Tensor:
    refuse(x, slopes)
    return x * 2


operator.register_autograd(lambda ctx, gradient: (gradient * 2, None))


class Layer(nn.Module):
    def forward(self, x, slopes):
        assert x.dtype in (torch.float16, torch.bfloat16)
        return x * 2


KERNELS = {
    "plain_function": plain_function,
    "Function": lambda *args: Function.apply(*args),
    "precision_guard_tests.half_only": operator,
    "forward": Layer(),
}


def with_kernel(name):
    class Attending(Subject):
        def forward(self, x):
            return self.net[1:](KERNELS[name](self.net[0](x), torch.full((32,), 2.0, dtype=torch.float32)))

    return Attending


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("name", KERNELS)
def test_a_healthy_model_is_checked_and_the_report_names_the_kernel(name, precision):
    result = run_without_trace(with_kernel(name), precision=precision)
    report = result.report
    assert (result.warnings, report.skipped, len(report.checks)) == ([], [], 4)
    assert all(0 < check.grad_error < 0.05 for check in report.checks[:-1])
    (text,) = report.unchecked
    assert text.startswith(name)
    assert text.endswith("refuses float32, so it stays in bf16 in the FP32 reference")
    assert text in str(report)
    assert text in report._repr_html_()
    report.save("report.json")
    assert Report.load("report.json").unchecked == [text]
    assert "apply" not in vars(Function)


@pytest.mark.parametrize("name", KERNELS)
def test_a_fault_beside_the_kernel_is_named_and_pinned(name):
    model, guard = with_kernel(name)(), PrecisionGuard(on_divergence="pin")
    model.fragile = True
    (warning,) = fit(model, guard, precision="bf16-mixed")
    assert "pinned variance_by_moments" in str(warning)


def test_a_fallback_that_the_kernel_would_refuse_is_not_made():
    model, guard = with_kernel("Function")(), PrecisionGuard(on_divergence="fallback")
    model.fragile = True
    (warning,) = fit(model, guard, precision="bf16-mixed")
    assert "cannot fall back to FP32" in str(warning)
    assert [event.kind for event in guard.report.events] == ["start"]


def test_an_error_that_is_not_about_types_keeps_nothing_in_16_bits():
    class Shy(Subject):
        def forward(self, x):
            if in_shadow():
                raise KeyError("not here")
            return self.net(x)

    fit(Shy(), guard := PrecisionGuard(), precision="bf16-mixed")
    assert (guard.report.checks, guard.report.unchecked) == ([], [])
    assert "not here" in guard.report.skipped[0]
