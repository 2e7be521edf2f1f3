"""The closing line says "no divergence" only of what was compared."""

import re

import pytest
import torch

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
from tests.adapters.fabric import loops
from tests.helpers import Healthy, batch, fit, guard_warnings, hidden_factor

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
UNWATCHED = "the loop's training loss, which no function under guard.watch returns"


@pytest.fixture
def closing_line(caplog):
    caplog.set_level("INFO")
    return lambda: [line for line in caplog.messages if line.startswith("PrecisionGuard: done")][-1]


class Reads(Healthy):
    """It can be neither run again nor recorded in ``stage``, before the batch with the index ``until``."""

    def __init__(self, stage, until=100):
        super().__init__()
        self.stage, self.until, self.numbers = stage, until, (number for number in range(100))

    def training_step(self, batch, batch_idx):
        is_hidden = self.stage == "train" and batch_idx < self.until
        return self.loss(*batch) * (hidden_factor(self.numbers) if is_hidden else 1)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch) * (hidden_factor(self.numbers) if self.stage == "validate" else 1))


def test_a_check_of_validation_does_not_vouch_for_training(closing_line):
    fit(Reads("train"), guard := PrecisionGuard("tf32", emulate=True), validate=True)
    assert guard.report.unchecked == ["the training loss"]
    assert "no divergence" not in (closing_line() + repr(guard.report)).lower()
    assert closing_line().endswith("unchecked: the training loss. Skipped: 3 checks.")


def test_a_stage_whose_checks_were_all_skipped_is_named(closing_line):
    fit(Reads("validate"), PrecisionGuard("tf32", emulate=True), validate=True)
    assert "unchecked: the validate step, whose checks were skipped" in closing_line()


def test_a_later_check_closes_the_gap(closing_line):
    fit(Reads("train", until=1), guard := PrecisionGuard(emulate=True))
    assert guard.report.unchecked == []
    assert "no divergence; 2 checks" in closing_line()
    assert closing_line().endswith("Skipped: 1 check.")


def test_an_early_check_does_not_vouch_for_the_rest(closing_line):
    class Later(Reads):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch_idx else self.loss(*batch)

    fit(Later("train"), PrecisionGuard(emulate=True))
    assert "no divergence" not in closing_line()
    assert "unchecked: the training loss of the later steps" in closing_line()


@pytest.mark.parametrize(("emulate", "unchecked"), [(True, ["the training loss"]), (False, [])])
def test_without_the_shadow_only_training_that_rounds_is_unchecked(emulate, unchecked):
    fit(Healthy(), guard := PrecisionGuard(emulate=emulate, shadow=False))
    assert guard.report.unchecked == unchecked


@pytest.mark.parametrize("options", [{}, {"emulate": False, "precision": "bf16-mixed"}])
def test_a_loops_loss_that_no_recording_holds_is_named(options, closing_line):
    numbers = iter(range(100))
    with guard_warnings():
        guard, _ = loops.run(lambda *args: loops.healthy_loss(*args) * hidden_factor(numbers), watch=False, **options)
    assert guard.report.unchecked == [UNWATCHED]
    assert "no divergence" not in closing_line()


def watched_and_scaled(guard, fabric, model):
    fabric.backward((guard.watch(loops.healthy_loss)(model, *batch()) + 1) / 4)


def only_the_criterion_watched(guard, fabric, model):
    fabric.backward(guard.watch(torch.nn.functional.mse_loss)(model(batch()[0]), batch()[1]))


def one_of_two_watched(guard, fabric, model):
    watched_and_scaled(guard, fabric, model)
    fabric.backward(loops.healthy_loss(model, *batch()))


def one_term_watched(guard, fabric, model):
    fabric.backward(guard.watch(loops.healthy_loss)(model, *batch()) + loops.healthy_loss(model, *batch()))


def past_fabric(guard, fabric, model):
    loops.healthy_loss(model, *batch()).backward()


def past_the_wrapper(guard, fabric, model):
    fabric.backward(loops.healthy_loss(model.module, *batch()))


@pytest.mark.parametrize(
    ("step", "unchecked"),
    [
        (watched_and_scaled, []),
        (only_the_criterion_watched, []),
        (one_of_two_watched, []),
        (one_term_watched, ["what is computed for test_coverage.py where a recording cannot see it"]),
        (past_fabric, []),
        (past_the_wrapper, [UNWATCHED]),
    ],
)
def test_each_loss_of_a_fabric_loop_counts(step, unchecked):
    with guard_warnings(), PrecisionGuardPlugin(emulate=True) as guard:
        fabric = loops.make_fabric(guard)
        step(guard, fabric, fabric.setup(loops.network()))
    assert [re.sub(r":\d+", "", text) for text in guard.report.unchecked] == unchecked
