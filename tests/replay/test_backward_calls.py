"""A replay differentiates what the real step does, whatever it freezes and however it calls ``backward``."""

import lightning as L
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
from tests.helpers import Healthy, batch, fit, guard_warnings, variance_by_moments
from tests.replay.harness import Subject, run_without_trace


class Forces(Subject):
    def training_step(self, batch, batch_idx):
        data = {"positions": batch[0].requires_grad_()}
        (forces,) = torch.autograd.grad(self(data["positions"]).sum(), data["positions"], create_graph=True)
        data["positions"].requires_grad_(False)
        return (forces - batch[1]).square().mean()


class FreezesAfterUse(Subject):
    def training_step(self, batch, batch_idx):
        self.net[0].requires_grad_(True)
        loss = self.loss(*batch)
        self.net[0].requires_grad_(False)
        return loss


class UnfreezesAfterUse(Subject):
    def training_step(self, batch, batch_idx):
        self.net[0].requires_grad_(False)
        loss = self.loss(*batch)
        self.net[0].requires_grad_(True)
        return loss


class FrozenBetweenSteps(Subject):
    def on_train_batch_start(self, batch, batch_idx):
        self.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.requires_grad_(True)
        return self.loss(*batch)


class Recomputes(Subject):
    """Its only leaf outside the checkpoint is frozen by the time of the backward pass."""

    def training_step(self, batch, batch_idx):
        output = checkpoint(self.net, 2 * batch[0].requires_grad_(), use_reentrant=True)
        batch[0].requires_grad_(False)
        return (output - batch[1]).square().mean()


@pytest.mark.parametrize("options", [{}, {"precision": "bf16-mixed"}, {"precision": "bf16-true"}], ids=str)
@pytest.mark.parametrize("make", [Forces, FreezesAfterUse, UnfreezesAfterUse, FrozenBetweenSteps, Recomputes])
def test_a_step_that_changes_requires_grad_has_its_gradient_checked(make, options):
    report = run_without_trace(make, limit_val_batches=0, **options).report
    assert (report.skipped, len(report.checks)) == ([], 3)
    assert all(0 < check.grad_error < 0.05 for check in report.checks)


CALLS = {
    "by keyword": lambda backward, y, seed, weights: backward(y, gradient=seed),
    "by position": lambda backward, y, seed, weights: backward(y, seed),
    "with inputs": lambda backward, y, seed, weights: backward(y, gradient=seed, inputs=weights),
    "twice": lambda backward, y, seed, weights: [backward(y, seed, True), backward(y, seed)],
}


@pytest.mark.parametrize("is_fragile", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_fabrics_backward_takes_a_gradient(call, is_fragile):
    with guard_warnings(), PrecisionGuardPlugin("tf32", emulate=True, on_divergence="warn") as guard:
        fabric = L.Fabric(accelerator="cpu", plugins=[guard])
        model = fabric.setup(Healthy())

        @guard.watch
        def step(x, target):
            y = model(x)
            seed = variance_by_moments(target).expand_as(y) if is_fragile else y.detach() - target
            CALLS[call](fabric.backward, y, seed, list(model.parameters()))
            return y.square().mean()

        step(*batch())
    (check,) = guard.report.checks
    assert guard.report.diverged == is_fragile
    assert check.loss_error < 0.01
    assert check.grad_error > 1 if is_fragile else 0 < check.grad_error < 0.01


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("call", CALLS)
def test_manual_backward_takes_a_gradient(call, precision):
    class Manual(Healthy):
        def training_step(self, batch, batch_idx):
            y = self(batch[0])
            self.zero_grad()
            CALLS[call](self.manual_backward, y, y.detach() - batch[1].to(y), list(self.parameters()))
            self.optimizers().step()

    model = Manual()
    model.automatic_optimization = False
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    assert fit(model, guard, precision=precision, max_steps=1) == []
    assert 0 < guard.report.checks[0].grad_error < 0.05


def test_only_the_inputs_that_are_asked_for_are_differentiated():
    class Manual(Healthy):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(loss=self.loss(*batch), inputs=[self.net[2].weight])
            assert self.net[0].weight.grad is None
            self.optimizers().step()

    model = Manual()
    model.automatic_optimization = False
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    assert fit(model, guard, max_steps=1) == []
    assert 0 < guard.report.checks[0].grad_error < 0.01
