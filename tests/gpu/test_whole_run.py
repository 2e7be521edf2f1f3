"""The checks beside the steps, with tensors that cross to the device."""

import pytest
import torch

from tests.guard.probes.test_half_state import FineBatch, FineBuffer, Gain
from tests.helpers import Healthy, fit, guard_warnings, loader, make_trainer, tf32_guard

pytestmark = pytest.mark.gpu
ON_GPU = {"accelerator": "cuda", "devices": 1}


def rounded(x, offset):
    """Wide enough for cuBLAS to take a TF32 kernel."""
    return ((x + offset).repeat(8, 8) @ torch.eye(8 * x.size(1), device=x.device))[: len(x), : x.size(1)] - offset


class Moving(Healthy):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0], rounded(batch[1], 30007)


class Rounding(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure):
        loss = torch.enable_grad()(closure)()
        for weight in self.param_groups[0]["params"]:
            weight -= 0.01 * (rounded(weight.grad, 3001) if weight.dim() == 2 else weight.grad)
        return loss


class Optimized(Healthy):
    def configure_optimizers(self):
        return Rounding(self.parameters(), {})


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (Moving, {}, "in rounded"),
        (Optimized, {}, "the optimizer's update"),
        (FineBatch, {"precision": "bf16-true"}, "cast of batch[1]"),
        (FineBuffer, {"precision": "bf16-true"}, "cast of the buffer phases"),
        (Gain, {"precision": "bf16-true", "max_epochs": 33}, "updates of gain round away"),
    ],
)
def test_the_fault_is_told_and_the_run_is_unchanged(model, options, words):
    on, off = model(), model()
    (warning,) = fit(on, tf32_guard(), **ON_GPU, **options)
    fit(off, tf32_guard(shadow=False), **ON_GPU, **options)
    assert words in str(warning)
    assert all(map(torch.equal, on.parameters(), off.parameters()))


@pytest.mark.parametrize("model", [Moving, Optimized])
def test_tf32_for_training_alone_leaves_nothing_to_tell(model):
    assert fit(model(), guard := tf32_guard("tf32-train"), validate=True, **ON_GPU) == []
    assert {check.stage for check in guard.report.checks} == {"train"}


def test_a_prediction_is_checked():
    class Wide(Healthy):
        def predict_step(self, batch, batch_idx):
            return rounded(self(batch[0]), 30007)

    with guard_warnings() as told:
        make_trainer(tf32_guard(), **ON_GPU).predict(Wide(), loader())
    assert ["prediction under TF32" in str(warning) for warning in told] == [True]
