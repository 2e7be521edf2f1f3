"""Wherever a fault comes in a run that cures, the weights stay finite and no batch counts twice."""

import lightning as L
import pytest
import torch
import torchmetrics
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
from tests.adapters.fabric.loops import make_fabric
from tests.helpers import batch, factorised, guard_warnings, make_trainer, nan_if_rounded

STEPS = 7


def nan_gradient_if_rounded(x, is_fragile):
    """Zero. If ``is_fragile``, any rounding of a matmul's operand makes its gradient NaN."""
    level = x.new_full((len(x), 64), 1 + 2**-12 if is_fragile else 2.0, dtype=torch.float32)
    above_one = (level @ torch.full((64, 8), 1 / 64)).float() - 1
    return 0 * (above_one + 0 * x).sqrt().sum()


FAULTS = {
    "raise": lambda x, is_fragile: 0 * factorised(x.float(), 30 * is_fragile) if is_fragile else 0,
    "loss": lambda x, is_fragile: nan_if_rounded(x, is_fragile).sum(),
    "gradient": nan_gradient_if_rounded,
}


class Counts(L.LightningModule):
    """It counts its batches in several ways, and has a fault between two of them at one step."""

    def __init__(self, fault, step, place):
        super().__init__()
        torch.manual_seed(0)
        self.fault, self.step, self.place = fault, step, place
        self.layer, self.norm, self.samples = nn.Linear(8, 8), nn.BatchNorm1d(8), torchmetrics.SumMetric()
        self.calls, self.indices, self.total = 0, [], torch.zeros(())

    def forward(self, x, index):
        hidden = self.layer(x)
        loss = hidden.square().mean()
        for place in range(7):
            if place == self.place:
                loss = loss + FAULTS[self.fault](hidden, index == self.step)
            self.count(place, x, index)
        return loss

    def count(self, place, x, index):
        if place == 0:
            self.norm(x)
        elif place == 1:
            self.samples.update(len(x))
        elif place == 2:
            self.calls += 1
        elif place == 3:
            self.indices.append(index)
        elif place == 4:
            self.total += 1
        elif place == 5 and self._fabric is None:
            self.log("logged", 1.0, reduce_fx="sum", on_step=False, on_epoch=True, batch_size=1)

    def training_step(self, x, index):
        return self(x, index)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def with_trainer(model, batches, precision, **options):
    guard = PrecisionGuard(**options)
    trainer = make_trainer(guard, precision=precision)
    trainer.fit(model, DataLoader(batches, None))
    assert trainer.callback_metrics["logged"] == STEPS
    return guard.report


def with_fabric(model, batches, precision, watches=False, **options):
    with PrecisionGuardPlugin(precision=precision, **options) as guard:
        fabric = make_fabric(guard)
        wrapper, optimizer = fabric.setup(model, model.configure_optimizers())
        loss_of = guard.watch(lambda *inputs: wrapper(*inputs)) if watches else wrapper
        for index, x in enumerate(batches):
            optimizer.zero_grad()
            fabric.backward(loss_of(x, index))
            optimizer.step()
    return guard.report


def with_watch(*args, **options):
    return with_fabric(*args, watches=True, **options)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("train", [with_trainer, with_fabric, with_watch])
@settings(max_examples=6, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    step=st.integers(0, STEPS - 1),
    place=st.integers(0, 6),
    setting=st.sampled_from(
        [("32-true", "auto"), ("32-true", "pin"), ("bf16-mixed", "pin"), ("bf16-mixed", "fallback")]
    ),
)
def test_the_weights_stay_finite_and_each_batch_counts_once(train, fault, step, place, setting):
    precision, reaction = setting
    model = Counts(fault, step, place)
    batches = [batch(seed=seed)[0] for seed in range(STEPS)]
    with guard_warnings():
        report = train(model, batches, precision, emulate=precision == "32-true", on_divergence=reaction)
    assert report.diverged or "a training loss that was not finite" in report.unchecked
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert model.indices == list(range(STEPS))
    assert [model.norm.num_batches_tracked, model.samples.compute() / 16, model.calls, model.total] == [STEPS] * 4


def test_a_validation_batch_that_is_taken_again_counts_once():
    class Validates(Counts):
        def validation_step(self, x, index):
            self(x, index)

    model = Validates("raise", step=3, place=6)
    trainer = make_trainer(PrecisionGuard("tf32", emulate=True, on_divergence="pin"))
    with guard_warnings() as told:
        [result] = trainer.validate(model, DataLoader([batch(seed=seed)[0] for seed in range(STEPS)], None))
    assert "The step is taken again." in str(told[0])
    assert (result["logged"], model.samples.compute() / 16, model.calls) == (STEPS, STEPS, STEPS)
