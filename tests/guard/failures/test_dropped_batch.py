"""A run that cures never applies the update of a loss that precision made NaN. No check is due at step 3."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
from tests.adapters.fabric import loops
from tests.helpers import Healthy, batch, fit, guard_warnings, nan_if_rounded

curing = pytest.mark.parametrize("reaction", ["auto", "pin", "fallback"])
pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")


class Late(Healthy):
    """Rounding makes its loss NaN from the fourth batch of each epoch on."""

    def training_step(self, batch, batch_idx):
        x, y = batch
        return self.loss(x, y) + nan_if_rounded(self(x), batch_idx >= 3).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class ByHand(Late):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(loss := super().training_step(batch, batch_idx))
        self.optimizers().step()
        return loss


class Normalised(Late):
    """The NaN passes through BatchNorm's statistics."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def training_step(self, batch, batch_idx):
        hidden = self(batch[0])
        return (self.norm(hidden + nan_if_rounded(hidden, batch_idx >= 3)) - batch[1]).square().mean()


class Recomputed(Late):
    def training_step(self, batch, batch_idx):
        def part(x):
            return self(x) * (1 + nan_if_rounded(self(x), batch_idx >= 3))

        return (checkpoint(part, batch[0].requires_grad_(), use_reentrant=True) - batch[1]).square().mean()


class ByChance(Late):
    """Only the random state and the batch that the step started with lead to the NaN."""

    def training_step(self, batch, batch_idx):
        x, y = batch
        is_fresh = x.abs().max() < 50
        x += 100
        if batch_idx == 2:
            state = torch.get_rng_state()
            torch.rand(())
            self.unlucky_draw = torch.rand(()).item()
            torch.set_rng_state(state)
        is_unlucky = torch.rand(()).item() == getattr(self, "unlucky_draw", None)
        return self.loss(x / 100, y) + nan_if_rounded(self(x / 100), is_fresh and is_unlucky).mean()


class Recurrent(Late):
    """It carries a hidden state, a running mean and a large queue, and the NaN reaches them all."""

    def __init__(self):
        super().__init__()
        self.hidden, self.mean_loss = None, 1.0
        self.register_buffer("queue", torch.zeros(2**16, 8))

    def training_step(self, batch, batch_idx):
        output = self(batch[0]) + (0 if self.hidden is None else 0.1 * self.hidden[0]) + self.queue.mean()
        output = output + nan_if_rounded(output, batch_idx >= 3)
        self.hidden, self.queue[:16] = (output.detach(), None), output.detach()
        return (output - batch[1]).square().mean() / self.mean_loss

    def on_train_batch_end(self, outputs, *args):
        self.mean_loss = 0.9 * self.mean_loss + 0.1 * outputs["loss"].item()


class PlainBackward(ByHand):
    def manual_backward(self, loss):
        loss.backward()


class SeededBackward(ByHand):
    def manual_backward(self, loss):
        super().manual_backward(loss.expand(2), gradient=torch.ones(2))


class LineSearch(Late):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2, line_search_fn="strong_wolfe")


def is_finite(model):
    return all(tensor.isfinite().all() for tensor in model.state_dict().values())


def guarded(model, reaction, steps=8, **options):
    guard = PrecisionGuard(emulate=True, on_divergence=reaction)
    return [str(warning) for warning in fit(model, guard, max_steps=steps, **options)]


@curing
@pytest.mark.parametrize(
    "make", [Late, ByHand, Normalised, Recomputed, ByChance, Recurrent, PlainBackward, SeededBackward, LineSearch]
)
def test_the_run_goes_on_with_finite_weights(make, reaction):
    [told] = guarded(model := make(), reaction)
    assert is_finite(model)
    assert "differs from FP32 at step 3" in told
    assert "in nan_if_rounded" in told
    assert "The batch is left out of the update." in told


def test_other_losses_that_were_not_finite_do_not_use_the_protection_up():
    class Scored(Late):
        def validation_step(self, batch, batch_idx):
            return self.loss(*batch) * torch.nan

    guarded(model := Scored(), "auto", validate=True, val_check_interval=1)
    assert is_finite(model)


@curing
@pytest.mark.parametrize("first", [2, 3])
def test_a_step_that_skips_its_own_nan_does_not_lose_its_batches(reaction, first):
    class Skips(Late):
        skipped = 0

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx + 3 - first)
            self.skipped += not loss.isfinite()
            return loss if loss.isfinite() else None

    [told] = guarded(model := Skips(), reaction)
    assert "in nan_if_rounded" in told
    assert model.skipped == (first == 3)  # Step 2 is checked before it is taken.


def test_odd_batches_and_buffers_do_no_harm():
    class Columns(list):
        def __getitem__(self, index):
            return super().__getitem__(int(index))

    class Odd(Late):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return Columns(batch)

    model = Odd()
    model.register_buffer("codes", torch.zeros(4, dtype=torch.float8_e4m3fn), persistent=False)
    assert len(guarded(model, "auto")) == 1
    assert is_finite(model)


def test_warn_keeps_the_run_as_it_is():
    guarded(model := Late(), "warn")
    assert not is_finite(model)


@pytest.mark.parametrize("make", [Late, Recomputed])
def test_only_that_batch_is_left_out(make):
    class Skipping(make):
        def training_step(self, batch, batch_idx):
            is_left_out = batch_idx == 3 and self.current_epoch == 0
            return super().training_step(batch, batch_idx) * (0 if is_left_out else 1)

    fit(expected := Skipping(), max_steps=4, accumulate_grad_batches=2)
    guarded(model := make(), "auto", steps=4, accumulate_grad_batches=2)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=2e-5)


@curing
def test_a_loss_that_is_nan_in_fp32_too_is_left_alone(reaction):
    class Broken(Normalised):
        def training_step(self, batch, batch_idx):
            return self.norm(self(batch[0]) * (torch.nan if batch_idx == 3 else 1)).square().mean()

    assert guarded(model := Broken(), reaction, steps=4) == []
    assert model.norm.running_mean.isnan().all()
    assert model.net[0].weight.isnan().all()


@pytest.mark.parametrize(("reaction", "stays_finite"), [("auto", False), ("pin", True), ("fallback", True)])
def test_a_nan_from_16_bits(reaction, stays_finite):
    assert guarded(model := Late(), reaction, precision="bf16-mixed")
    assert is_finite(model) == stays_finite


@curing
def test_a_step_that_cannot_be_replayed_loses_its_tf32(reaction):
    class Reads(Late):
        def on_train_start(self):
            self.numbers = (number for number in range(100))

        def training_step(self, batch, batch_idx):
            self.had_tf32 = loops.tf32_allowed()
            return super().training_step(batch, next(self.numbers))

    told = guarded(model := Reads(), reaction)
    assert (is_finite(model), model.had_tf32) == (True, False)
    assert sum("the loss at step 3 is not finite. Precision may be the cause" in text for text in told) == 1


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = loops.network()

    def forward(self, x, is_fragile):
        hidden = self.net(x)
        return hidden + nan_if_rounded(hidden, is_fragile)


@curing
@pytest.mark.parametrize("watched", ["loss", "scaled loss", "step", "nothing", "plain backward"])
def test_under_fabric(reaction, watched):
    def loss_of(x, y, is_fragile):
        return (model(x, is_fragile) - y).square().mean()

    def step(*inputs):
        optimizer.zero_grad()
        loss = guard.watch(loss_of)(*inputs) if "loss" in watched else loss_of(*inputs)
        if watched == "plain backward":
            loss.backward()
        else:
            fabric.backward(loss / 2 if watched == "scaled loss" else loss)
            fabric.clip_gradients(model, optimizer, max_norm=1)
        optimizer.step()
        return loss

    with guard_warnings() as told, PrecisionGuardPlugin(emulate=True, on_divergence=reaction) as guard:
        fabric = loops.make_fabric(guard)
        model, optimizer = loops.set_up(fabric, Network())
        take = guard.watch(step) if watched == "step" else step
        losses = [take(*batch(seed=number), number >= 3).item() for number in range(8)]
    assert [loss == loss for loss in losses] == [number != 3 for number in range(8)]
    assert is_finite(model)
    assert ["The batch is left out of the update." in str(warning) for warning in told] == [True]
