"""A loss that is not finite between two checks is explained before the optimizer spreads it to the weights."""

import lightning as L
import pytest
import torch

from lightning_precision_guard import PrecisionDivergenceError, PrecisionGuard, PrecisionGuardPlugin
from tests.cuda_stand_in import waits
from tests.gpu import training
from tests.helpers import guard_warnings, make_trainer, tf32_guard

pytestmark = pytest.mark.gpu


def root_of_variance(x):
    """The variance is near 1. Rounding to nearest can take it under the first bound, and truncation over the second."""
    variance = training.variance_by_matmuls(x)
    return (variance - 0.1).sqrt() + (4 - variance).sqrt()


class Late(training.Healthy):
    """Its fourth batch takes a root of what TF32 makes negative."""

    def training_step(self, batch, index):
        if batch[0].is_cuda:
            torch.cuda._sleep(10**7)  # The host gets ahead of the device.
        residual = self.residual(*batch)
        return (root_of_variance(residual) if index == 3 else residual.square()).mean()


class LateByHand(Late):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()


def assert_explained(told, report):
    assert "so precision is the cause" in str(told[0])
    assert [culprit.name for culprit in report.culprits] == ["variance_by_matmuls"]
    assert not any("not the cause" in str(warning) for warning in told)


@pytest.mark.parametrize(("make", "accumulated"), [(Late, 1), (Late, 5), (LateByHand, 1)])
def test_under_the_trainer(make, accumulated):
    guard = PrecisionGuard(check_every_n_steps=100)
    assert_explained(training.fit(make, guard, accumulate_grad_batches=accumulated).warnings, guard.report)


def test_raise_comes_before_the_weights_change():
    model, guard = Late(), PrecisionGuard(on_divergence="raise")
    with pytest.raises(PrecisionDivergenceError):
        make_trainer(guard, accelerator="cuda", devices=1).fit(model, training.batches(model))
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("batches", [4, 6])
def test_in_a_test_run_also_on_its_last_batch(batches):
    model, guard = type("Tested", (Late,), {"test_step": Late.training_step})(), tf32_guard()
    with guard_warnings() as told:
        make_trainer(guard, accelerator="cuda", devices=1).test(model, training.batches(model, batches))
    assert_explained(told, guard.report)


@pytest.mark.parametrize("loop", ["usual", "whole step watched", "optimizer not set up"])
def test_under_fabric(loop):
    with guard_warnings() as told, PrecisionGuardPlugin() as guard:
        fabric, model = L.Fabric(accelerator="cuda", devices=1, plugins=[guard]), Late()
        wrapper, optimizer = fabric.setup_module(model), model.configure_optimizers()
        optimizer = optimizer if loop == "optimizer not set up" else fabric.setup_optimizers(optimizer)
        loss_of = wrapper.module.training_step if loop == "whole step watched" else guard.watch(model.training_step)

        def step(batch, index):
            optimizer.zero_grad()
            fabric.backward(loss_of(batch, index))
            optimizer.step()

        step = guard.watch(step) if loop == "whole step watched" else step
        for index, batch in enumerate(training.batches(model)):
            step(fabric.to_device(batch), index)
    assert_explained(told, guard.report)


def test_weights_that_are_not_finite_get_no_verdict():
    def spoil(model):
        model.net[0].weight.data[0, 0] = torch.nan
        return model

    told = training.fit(training.Healthy, guard := PrecisionGuard(), prepare=spoil).warnings
    assert (guard.report.checks, guard.report.diverged) == ([], False)
    assert "the weights are already not finite" in str(told[0])
    assert not any("the cause" in str(warning) for warning in told)


@pytest.mark.stand_in_only
def test_between_checks_the_host_waits_only_for_the_loss_and_only_after_backward():
    seen = []

    class Watching(training.Healthy):
        def on_train_batch_start(self, batch, index):
            self.before = waits()

        def on_after_backward(self):
            self.after_backward = waits() - self.before

        def on_train_batch_end(self, *args):
            seen.append((self.after_backward, waits() - self.before))

    training.fit(Watching, PrecisionGuard(check_every_n_steps=100))
    assert seen[1:] == [({}, {"event": 1})] * (training.STEPS - 1)
