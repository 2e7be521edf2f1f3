"""A replay looks inside a custom operator, and names one that may round where it cannot look."""

import pytest
import torch

from lightning_precision_guard import PrecisionGuard
from tests.helpers import Healthy, fit, loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
AVERAGE = torch.full((8, 1), 1 / 8)


@torch.library.custom_op("guard_tests::by_matmul", mutates_args=())
def by_matmul(x: torch.Tensor) -> torch.Tensor:
    return (x @ AVERAGE).float()


@torch.library.custom_op("guard_tests::by_cast", mutates_args=())
def by_cast(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().float().mean(1, keepdim=True)


@torch.library.custom_op("guard_tests::by_bits", mutates_args=())
def by_bits(x: torch.Tensor) -> torch.Tensor:
    return (x.view(torch.int32) & ~0x1FFF).view(torch.float32).mean(1, keepdim=True)


@torch.library.custom_op("guard_tests::by_numpy", mutates_args=())
def by_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy().astype("float16").mean(1, keepdims=True).astype("float32"))


class Averages(Healthy):
    def __init__(self, mean, offset):
        super().__init__()
        self.mean, self.offset = mean, offset

    def loss(self, x, y):
        return super().loss(x, self.mean(y + self.offset) - self.offset)


@pytest.mark.parametrize(("mean", "precision"), [(by_matmul, "bf16-mixed"), (by_cast, "32-true")])
@pytest.mark.parametrize("offset", [0, 3001])
def test_what_rounds_inside_a_python_operator_is_checked_and_cured(mean, precision, offset):
    guard = PrecisionGuard(on_divergence="pin")
    fit(Averages(mean, offset), guard, precision=precision)
    assert [event.kind for event in guard.report.events] == ["start", "pin"][: 1 + bool(offset)]
    assert (guard.report.unchecked, guard.report.checks[-1].suspicious) == ([], False)


@pytest.mark.parametrize("name", ["by_bits", "by_numpy"])
def test_an_operator_that_handles_memory_itself_is_named_and_not_passed(name, caplog):
    guard = PrecisionGuard(emulate=True)
    with caplog.at_level("INFO"):
        fit(Averages(globals()[name], 3001), guard)
    assert guard.report.unchecked == [f"the custom operator guard_tests::{name} may round in the FP32 reference"]
    assert "a kernel was not checked" in caplog.text
    assert "no divergence" not in (caplog.text + str(guard.report)).lower()


def test_it_is_named_in_a_stage_that_has_no_tf32():
    make_trainer(guard := PrecisionGuard(emulate=True)).validate(Averages(by_bits, 3001), loader())
    assert ["by_bits" in text for text in guard.report.unchecked] == [True]
