"""A kernel that refuses float32 stays in 16 bits in the reference, and the code around it is checked."""

import ctypes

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
    assert (len(guard.report.checks), guard.report.unchecked, guard.report.skipped) == (3, [], [])


@torch.library.custom_op("precision_guard_tests::double_into", mutates_args=["out"])
def double_into(x: Tensor, out: Tensor) -> None:
    if x.dtype != torch.bfloat16:
        raise RuntimeError("only bf16 is supported")
    out.copy_(2 * x)


def double_by_pointer(x, out):
    """Leaves no trace in the version counter, as a Triton kernel does."""
    if x.dtype != torch.bfloat16:
        raise RuntimeError("only bf16 is supported")
    doubled = 2 * x
    ctypes.memmove(out.data_ptr(), doubled.data_ptr(), min(doubled.nbytes, out.nbytes))


def add_with_gradient(x, out):
    if x.dtype != torch.bfloat16:
        raise RuntimeError("only bf16 is supported")
    out.add_(x, alpha=2)


def double_into_dict(buffers):
    if buffers["x"].dtype != torch.bfloat16:
        raise RuntimeError("only bf16 is supported")
    buffers["out"].copy_(2 * buffers["x"])
    buffers["is_filled"] = True


def through_a_dict(x, out):
    buffers = {"x": x, "out": out}
    double_into_dict(buffers)
    assert buffers["is_filled"]
    assert buffers["out"] is out


@pytest.mark.parametrize("kernel", [double_into, double_by_pointer, add_with_gradient, through_a_dict])
def test_what_a_kernel_writes_to_an_argument_reaches_the_reference(kernel):
    class Writing(Subject):
        def loss(self, x, y):
            output = self(x)
            doubled = torch.zeros_like(output)
            kernel(output if kernel is add_with_gradient else output.detach(), doubled)
            return (output + doubled - y).square().mean()

    result = run_without_trace(Writing, precision="bf16-mixed")
    assert (result.warnings, result.report.skipped) == ([], [])
    assert all(check.loss_error < 0.01 and check.grad_error < 0.05 for check in result.report.checks[:-1])
    assert ["refuses float32" in text for text in result.report.unchecked] == [True]
