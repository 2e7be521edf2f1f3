"""A step that raises because of precision is cured and taken again."""

from collections import UserDict

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin, in_shadow, keep_writes
from tests.adapters.fabric.loops import make_fabric, network, set_up
from tests.helpers import Healthy, batch, factorised, fit, guard_warnings, loader, make_trainer, tf32_guard

curing = pytest.mark.parametrize("reaction", ["pin", "fallback"])
pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")


class Raises(Healthy):
    """From step 3 on, for which the default schedule has no check."""

    def __init__(self):
        super().__init__()
        self.draws = []

    def loss(self, x, y):
        self.draws.append(torch.rand(()).item())
        return super().loss(x, y) + factorised(self(x), 30 * (self.global_step >= 3))


def guarded(model, reaction, **options):
    guard = PrecisionGuard(emulate=True, on_divergence=reaction)
    return guard.report, [str(warning) for warning in fit(model, guard, max_steps=8, **options)]


@curing
def test_the_run_goes_on(reaction):
    plain, model = Raises(), Raises()
    torch.manual_seed(1)
    fit(plain, max_steps=8)
    torch.manual_seed(1)
    report, [told] = guarded(model, reaction)
    assert "at step 3" in told
    assert "The step is taken again." in told
    assert [event.kind for event in report.events] == ["start", reaction]
    assert [culprit.name for culprit in report.culprits] == ["covariance"]
    assert model.draws == plain.draws
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=2e-3)


def test_warn_lets_the_exception_through():
    with pytest.raises(torch.linalg.LinAlgError):
        guarded(Raises(), "warn")


@curing
def test_a_step_that_is_checked_never_raises(reaction):
    class AtOnce(Healthy):
        attempts = 0

        def loss(self, x, y):
            self.attempts += 1
            return factorised(self(x), 30)

    report, [told] = guarded(model := AtOnce(), reaction)
    assert "In FP32 it runs" in told
    assert (report.diverged, model.attempts) == (True, 8)


@curing
@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_other_stages_go_on(reaction, stage):
    class Scores(Healthy):
        def predict_step(self, batch, batch_idx):
            return factorised(self(batch[0]), 30 * (batch_idx == 2))

        def validation_step(self, batch, batch_idx):
            self.log("score", self.predict_step(batch, batch_idx))

        test_step = validation_step

    expected = getattr(make_trainer(), stage)(Scores(), loader())
    with guard_warnings() as told:
        result = getattr(make_trainer(tf32_guard(emulate=True, on_divergence=reaction)), stage)(Scores(), loader())
    assert len(told) == 1
    torch.testing.assert_close(result, expected, rtol=0.05, atol=0)


@curing
def test_the_first_exception_stands_if_the_step_raises_again(reaction):
    class Twice(Raises):
        def loss(self, x, y):
            loss = super().loss(x, y)
            if self.global_step == 3 and not in_shadow():
                raise KeyError("second")
            return loss

    with guard_warnings() as told, pytest.raises(torch.linalg.LinAlgError):
        make_trainer(PrecisionGuard(emulate=True, on_divergence=reaction)).fit(Twice(), loader())
    assert "raised again" in str(told[-1])


@curing
def test_an_error_that_fp32_has_too_is_left_alone(reaction):
    class Broken(Healthy):
        attempts = 0

        def loss(self, x, y):
            self.attempts += 1
            return super().loss(x, y) + {0: 0, 1: 0, 2: 0}[self.global_step]

    guard, model = PrecisionGuard(emulate=True, on_divergence=reaction), Broken()
    with guard_warnings() as told, pytest.raises(KeyError):
        make_trainer(guard).fit(model, loader())
    assert (told, guard.report.diverged, model.attempts) == ([], False, 4)


class Manual(Raises):
    def __init__(self, steps_first):
        super().__init__()
        self.automatic_optimization, self.steps_first = False, steps_first

    def training_step(self, batch, batch_idx):
        shift, optimizer = 30 * (batch_idx == 3), self.optimizers()
        extra = 0 if self.steps_first else factorised(self(batch[0]), shift)
        optimizer.zero_grad()
        self.manual_backward(loss := Healthy.loss(self, *batch) + extra)
        optimizer.step()
        self.log("factor", factorised(self(batch[0]), shift))
        return loss


def test_a_manual_step_is_taken_again_only_before_its_update():
    trainer = make_trainer(PrecisionGuard(emulate=True, on_divergence="pin"))
    with guard_warnings():
        trainer.fit(Manual(steps_first=False), loader())
    assert trainer.global_step == 4

    trainer = make_trainer(PrecisionGuard(emulate=True, on_divergence="pin"))
    with guard_warnings() as told, pytest.raises(torch.linalg.LinAlgError):
        trainer.fit(Manual(steps_first=True), loader())
    assert trainer.global_step == 4
    assert "cannot be taken again" in str(told[0])


@curing
def test_accumulated_gradients_are_kept(reaction):
    class Late(Healthy):
        def training_step(self, batch, batch_idx):
            return self.loss(*batch) + factorised(self(batch[0]), 30 * (batch_idx == 3))

        def on_before_optimizer_step(self, optimizer):
            self.gradient = self.net[2].weight.grad.clone()

    plain, model = Late(), Late()
    fit(plain, accumulate_grad_batches=4)
    assert fit(model, PrecisionGuard(emulate=True, on_divergence=reaction), accumulate_grad_batches=4)
    assert (model.gradient - plain.gradient).norm() < 0.02 * plain.gradient.norm()


@curing
def test_modes_that_the_failed_attempt_had_switched_are_put_back(reaction):
    class Toggles(Manual):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                was_training = self.training
                extra = factorised(self.eval()(batch[0]), 30 * (batch_idx == 3))
                self.train(was_training).manual_backward(Healthy.loss(self, *batch) + extra)
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[index].parameters(), lr=0.01) for index in (0, 2)]

    report, _ = guarded(model := Toggles(steps_first=False), reaction)
    assert report.events[-1].step == 3
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert all(module.training for module in model.modules())


class Edits(Healthy):
    """It takes its batch apart and doubles it in place, from step ``first`` on."""

    def __init__(self, first=0):
        super().__init__()
        self.first, self.sums = first, {}

    def training_step(self, batch, batch_idx):
        x = batch.pop("x")
        if batch_idx >= self.first:
            x *= 2
        self.sums[batch_idx] = x.sum().item()
        return self(x).square().mean() + factorised(self(x), 30 * (batch_idx == 3))

    predict_step = training_step


def mappings(kind=dict):
    return DataLoader(range(5), None, collate_fn=lambda seed: kind(x=batch(seed=seed)[0]))


@pytest.mark.parametrize(("method", "kind"), [("fit", dict), ("fit", UserDict), ("predict", dict)])
def test_the_step_is_taken_again_on_the_batch_as_it_came(method, kind):
    plain, model = Edits(), Edits()
    getattr(make_trainer(), method)(plain, mappings(kind))
    with guard_warnings() as told:
        getattr(make_trainer(tf32_guard(emulate=True, on_divergence="pin")), method)(model, mappings(kind))
    assert "The step is taken again." in str(told[0])
    assert model.sums == plain.sums


def test_a_batch_that_cannot_be_put_back_is_not_trained_on():
    with guard_warnings() as told, pytest.raises(torch.linalg.LinAlgError):
        make_trainer(PrecisionGuard(emulate=True, on_divergence="pin")).fit(Edits(first=3), mappings())
    assert "it had already overwritten its batch" in str(told[0])


@pytest.mark.parametrize("reaction", ["warn", "pin"])
@pytest.mark.parametrize("failing", [{2}, {2, 3}, {2, 4}], ids=str)
def test_an_error_that_comes_and_goes_is_not_put_down_to_precision(reaction, failing):
    """The real step raises, and so do the replays with these numbers. The even ones are as trained."""
    replays = []

    class Flaky(Healthy):
        def loss(self, x, y):
            if in_shadow():
                with keep_writes():
                    replays.append(self.global_step)
            if self.global_step == 3 and replays.count(3) in {0, *failing}:
                raise RuntimeError("flaky")
            return super().loss(x, y)

    guard = PrecisionGuard(emulate=True, on_divergence=reaction)
    with guard_warnings() as told, pytest.raises(RuntimeError, match="flaky"):
        make_trainer(guard).fit(Flaky(), loader())
    assert replays.count(3) > 2
    assert (told, guard.report.diverged) == ([], False)


class Factorises(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, shift):
        return self.net(x).square().mean() + factorised(x, shift)


@curing
@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_fabric_goes_on(reaction, watch, precision):
    with (
        guard_warnings() as told,
        PrecisionGuardPlugin("tf32", precision, emulate=True, on_divergence=reaction) as guard,
    ):
        fabric = make_fabric(guard)
        model, optimizer = set_up(fabric, Factorises())
        loss_of = guard.watch(lambda *inputs: model(*inputs)) if watch else model
        for step in range(6):
            optimizer.zero_grad()
            fabric.backward(loss_of(batch(seed=step)[0], 30 * (step >= 3)))
            optimizer.step()
    assert "at step 3" in str(told[0])
    assert "The step is taken again." in str(told[0])
    assert [event.kind for event in guard.report.events] == ["start", reaction]
