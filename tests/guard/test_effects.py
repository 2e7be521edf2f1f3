"""A warning tells harmed training from a value that is only logged wrongly."""

import pytest

from tests.helpers import FragileFunction, Healthy, fit, tf32_guard, variance_by_moments
from tests.zoo.running import load, train


class WrongScore(Healthy):
    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_spread": variance_by_moments(self(batch[0])).abs().mean(), "val_loss": self.loss(*batch)})


class WrongLoss(Healthy):
    def loss(self, x, y):
        return super().loss(x, y) + variance_by_moments(y).square().mean()


class HarmedLater(WrongScore):
    def loss(self, x, y):
        return FragileFunction.loss(self, x, y) if self.global_step >= 20 else super().loss(x, y)


def effects(model, max_epochs=2, **options):
    guard = tf32_guard(emulate=True, **options)
    told = fit(model, guard, validate=True, max_epochs=max_epochs)
    return [str(warning).partition("effect: ")[2].partition("\n")[0] for warning in told], guard.report


@pytest.mark.parametrize(
    ("model", "effect"),
    [
        (FragileFunction, "training is harmed"),
        (WrongLoss, "only the logged loss is wrong"),
        (WrongScore, "only logged values are wrong"),
    ],
)
def test_the_effect_is_named(model, effect):
    (told,), _ = effects(model())
    assert told.startswith(effect)


def test_harm_to_training_is_told_even_after_a_warning_about_logged_values():
    (first, second), report = effects(HarmedLater(), max_epochs=7)
    assert (first.startswith("only logged"), second.startswith("training is harmed")) == (True, True)
    assert "training under TF32 (emulated) differs from FP32 at step 20." in report.message


@pytest.mark.parametrize(
    ("tolerance", "warns"),
    [({"val_spread": "off"}, False), ({"val_s*": 1e9}, False), ({"val_loss": "off"}, True), ("off", False)],
)
def test_a_metric_has_its_own_tolerance(tolerance, warns):
    told, report = effects(WrongScore(), metric_tolerance=tolerance)
    assert (bool(told), report.diverged) == (warns, warns)


def test_a_whole_fp32_run_shows_that_the_distillation_is_logged_wrongly():
    case = load("distillation_logged")
    half, full = train(case, "bf16-mixed"), train(case, "fp32")
    assert half.metric < 0 < full.metric  # No KL divergence is negative.
    assert half.report.diverged
    assert "training is harmed" not in half.report.message
