"""What is lost in 16-bit batches, buffers, weights, averages and sums, and by a gradient scaler."""

import copy

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_precision_guard import PrecisionDivergenceError, PrecisionGuard, PrecisionGuardPlugin
from tests.adapters.fabric import loops
from tests.helpers import Healthy, fit, guard_warnings, loader, make_trainer


def told(model, precision="bf16-true", max_epochs=1, **options):
    guard = PrecisionGuard(**options)
    return [str(warning) for warning in fit(model, guard, precision=precision, max_epochs=max_epochs)], guard.report


class FineBatch(Healthy):
    def loss(self, x, y):
        return (self(x) - 3 * (1024 * y).sin()).square().mean()


class FineBuffer(Healthy):
    def __init__(self):
        super().__init__()
        self.register_buffer("phases", torch.linspace(1001, 1100, 8))
        self.register_buffer("harmless", torch.linspace(0.1, 0.2, 8))

    def loss(self, x, y):
        return (self(x) - 3 * self.phases.sin() + self.harmless).square().mean()


@pytest.mark.parametrize(("model", "name"), [(FineBatch, "batch[1]"), (FineBuffer, "the buffer phases")])
@pytest.mark.parametrize("reaction", ["warn", "pin", "fallback"])
def test_lightnings_cast_is_named_and_no_cure_is_claimed(model, name, reaction):
    (message,), report = told(model(), max_epochs=3, on_divergence=reaction)
    assert f"cause: Lightning's cast of {name} to bf16" in message
    assert 'fix: use precision="bf16-mixed"' in message
    assert ([event.kind for event in report.events], report.checks[-1].step) == (["start"], 8)
    assert told(model(), "bf16-mixed")[0] == []


@pytest.mark.parametrize(("model", "warns"), [(Healthy, False), (FineBatch, True)])
def test_the_hook_between_the_cast_and_the_step_is_replayed_too(model, warns):
    class Hooked(model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0].div_(16), batch[1].view(-1, 8)

    assert ["cast of batch[1]" in message for message in told(Hooked(), max_epochs=2)[0]] == [True] * warns


def test_a_table_that_was_cached_in_16_bits_is_made_anew():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = None

        def forward(self, like):
            if self.table is None:
                self.table = 3 * torch.arange(1001, 1009).to(like.dtype).sin()
            return self.table

    class Cached(Healthy):
        def __init__(self):
            super().__init__()
            self.table = Table()

        def loss(self, x, y):
            return (self(x) - self.table(x)).square().mean()

    guard = PrecisionGuard(on_divergence="pin")
    (warning,) = fit(Cached(), guard, precision="bf16-true", validate=True, num_sanity_val_steps=1)
    assert "self.table = " in guard.report.sites[0].source
    assert "action: none" in str(warning)


class Gain(Healthy):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.net(x) * self.gain


def test_weights_whose_updates_round_away_are_named():
    (message,), report = told(Gain(), max_epochs=33)
    assert "the updates of gain round away" in message
    assert report.diverged
    with pytest.raises(PrecisionDivergenceError, match="round away"):
        told(Gain(), max_epochs=33, on_divergence="raise")


def test_a_frozen_weight_is_healthy():
    model = Gain()
    model.gain.requires_grad_(False)
    assert told(model, max_epochs=33)[0] == []


def test_lost_updates_under_fabric():
    with PrecisionGuardPlugin(precision="bf16-true") as guard, guard_warnings() as warnings:
        fabric = loops.make_fabric(guard)
        loops.train(fabric, *loops.set_up(fabric, Gain()), steps=130)
    assert ["the updates of gain round away" in str(warning) for warning in warnings] == [True]


@pytest.mark.parametrize(("share", "warns"), [(0.002, True), (0.2, False), (None, False)])
def test_a_moving_average_whose_updates_round_away(share, warns):
    class Averaged(Healthy):
        def __init__(self):
            super().__init__()
            self.average = copy.deepcopy(self.net).requires_grad_(False).bfloat16()

        def on_train_batch_end(self, *args):
            for kept, live in zip(self.average.parameters(), self.net.parameters(), strict=True) if share else ():
                kept.lerp_(live.detach().bfloat16(), share)

    messages, _ = told(Averaged(), "bf16-mixed", max_epochs=35)
    assert ["the updates of average." in message for message in messages] == [True] * warns


@pytest.mark.parametrize(("batches", "warns"), [(800, True), (64, False)])
def test_a_sum_that_stops_growing(batches, warns):
    class Summing(Healthy):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def validation_step(self, batch, batch_idx):
            self.total += (loss := self.loss(*batch))
            self.log("val_loss", loss)

    with guard_warnings() as warnings:
        make_trainer(PrecisionGuard(), precision="bf16-true").validate(Summing(), loader(batches, 4), verbose=False)
    assert ["cause: total is a running sum in bf16" in str(warning) for warning in warnings] == [True] * warns


def scaled(model, **options):
    guard, scaler = PrecisionGuard(**options), torch.amp.GradScaler("cpu")
    warnings = fit(model, guard, plugins=[MixedPrecision("16-mixed", "cpu", scaler)], max_epochs=28)
    return warnings, guard.report, scaler.get_scale()


def test_a_scaler_that_collapses_between_checks_is_explained_and_saved():
    class Collapsing(Healthy):
        def loss(self, x, y):
            sure = self(x) * 0 + (20 if self.global_step > 70 else 0)
            never = (1 - torch.where((p := sure.sigmoid()) > 1 - 1e-6, 1 - 1e-6, p)).sqrt()
            return super().loss(x, y) + never.mean()

    (warning,), report, scale = scaled(Collapsing(), on_divergence="pin")
    assert "No loss scale makes the gradient finite" in str(warning)
    assert (report.sites[0].source[:5], report.events[-1].step < 100, scale >= 1) == ("never", True, True)


def test_a_scaler_that_finds_its_level_is_healthy():
    class Large(Healthy):
        def loss(self, x, y):
            return 1e5 * super().loss(x, y)

    warnings, _, scale = scaled(Large())
    assert (warnings, scale < 64) == ([], True)
