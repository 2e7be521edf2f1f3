"""A hook that rounds is checked from its recording, or else named with its line. Any other hook is left alone."""

import copy
import pickle
import re

import lightning as L
import pytest
import torch

from lightning_precision_guard import PrecisionGuard, precision_state
from tests.helpers import (
    Healthy,
    batch,
    fit,
    guard_warnings,
    hidden_factor,
    loader,
    make_trainer,
    tf32_guard,
    variance_by_moments,
)

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")


class Forecasts(Healthy):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        return 4 * self(batch[0])

    test_step = validation_step


class Writer(L.Callback):
    def __init__(self, level):
        self.level, self.written = level, []

    def on_validation_batch_end(self, trainer, module, outputs, *args):
        kelvin = outputs * 12 + self.level
        self.written.append(kelvin.float().numpy())


def hook_checks(guard):
    return [check for check in guard.report.checks if check.stage == "hook"]


def test_a_writer_that_loses_the_signal_is_warned_of_with_its_line():
    guard, writer = PrecisionGuard(), Writer(285)
    [told] = fit(Forecasts(), guard, writer, precision="bf16-mixed", validate=True)
    assert re.match(
        r"PrecisionGuard: Writer.on_validation_batch_end \(test_hooks.py:\d+\) under bf16 differs", str(told)
    )
    assert [site.source for site in guard.report.sites] == ["kelvin = outputs * 12 + self.level"]
    assert len(writer.written) == 2


def test_a_writer_that_keeps_it_is_checked_in_silence_and_writes_the_same():
    guard, writer, plain = PrecisionGuard(), Writer(0), Writer(0)
    assert fit(Forecasts(), guard, writer, precision="bf16-mixed", validate=True) == []
    fit(Forecasts(), plain, precision="bf16-mixed", validate=True)
    assert (len(hook_checks(guard)), guard.report.unchecked) == (1, [])
    assert [part.tolist() for part in writer.written] == [part.tolist() for part in plain.written]


class RollsOut(Healthy):
    def __init__(self, autocasts):
        super().__init__()
        self.autocasts, self.variances = autocasts, []

    def on_train_batch_start(self, batch, batch_idx):
        with torch.no_grad(), torch.autocast("cpu", enabled=self.autocasts):
            self.variances.append(variance_by_moments(self(batch[0]).float() + torch.randn(16, 8)))


@pytest.mark.parametrize(("autocasts", "policy"), [(True, "auto"), (False, "tf32")])
def test_a_rollout_is_cured_for_its_later_calls(autocasts, policy):
    guard = PrecisionGuard(policy, emulate=True, on_divergence="pin")
    [told] = fit(model := RollsOut(autocasts), guard)
    assert "on_train_batch_start" in str(told)
    assert [culprit.name for culprit in guard.report.culprits] == ["variance_by_moments"]
    assert [bool(((variance > 0) & (variance < 5)).all()) for variance in model.variances] == [False, True, True, True]


def test_a_rollout_in_fp32_is_neither_checked_nor_named():
    guard = PrecisionGuard(emulate=True)
    assert fit(RollsOut(autocasts=False), guard) == []
    assert (hook_checks(guard), guard.report.unchecked) == ([], [])


def test_hooks_are_checked_on_the_steps_that_are():
    class Samples(Healthy):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.sample = self(batch[0]).detach()

    fit(Samples(), guard := tf32_guard(emulate=True), max_steps=20)
    assert [check.step for check in hook_checks(guard)] == [0, 1, 2, 4, 8, 16]


def test_a_hook_that_only_moves_16_bit_values_is_left_alone():
    class Collects(Forecasts):
        def on_validation_batch_end(self, outputs, *args):
            self.rows = torch.cat([outputs.detach().cpu(), outputs[:2]]).max(1).values
            self.log("best", self.rows.float().mean())

    fit(Collects(), guard := PrecisionGuard(), precision="bf16-mixed", validate=True)
    assert (hook_checks(guard), guard.report.unchecked) == ([], [])


def test_a_hook_that_cannot_be_replayed_is_named_with_its_line():
    numbers = iter(range(100))

    class Opaque(Healthy):
        def on_train_epoch_end(self):
            scores = self(batch()[0]).detach()
            scores.numpy()[...] *= float(hidden_factor(numbers))
            self.score = scores.sum()

    guard = tf32_guard(emulate=True)
    assert fit(Opaque(), guard) == []
    [text] = guard.report.unchecked
    assert re.fullmatch(r"on_train_epoch_end \(helpers.py:\d+\)", text)


def test_a_hook_that_runs_once_is_confirmed_at_once():
    class Scores(Forecasts):
        def on_test_epoch_end(self):
            self.log("variance", variance_by_moments(batch()[0] / 3).abs().mean())

    with guard_warnings() as told:
        make_trainer(tf32_guard(emulate=True)).test(Scores(), loader())
    assert ["on_test_epoch_end" in str(warning) for warning in told] == [True]


def test_a_copy_that_a_hook_makes_has_nothing_of_the_guard():
    class Copies(Healthy):
        def on_train_epoch_end(self):
            copies.append(copy.deepcopy(self.trainer.callbacks[0]))

    copies, writer = [], Writer(0)
    fit(Copies(), writer, PrecisionGuard())
    del copies[0].log, copies[0].log_dict  # Lightning has added these, which lead to the module.
    assert b"precision_guard" not in pickle.dumps(copies)
    assert "on_validation_batch_end" not in vars(writer)


def test_a_hook_that_asks_for_the_precision_state_is_not_checked():
    class Asks(Healthy):
        def on_train_batch_start(self, batch, batch_idx):
            assert precision_state().measured["matmul"]

    guard = PrecisionGuard("tf32", emulate=True)
    assert fit(Asks(), guard) == []
    assert ({check.stage for check in guard.report.checks}, guard.report.unchecked) == ({"train"}, [])
