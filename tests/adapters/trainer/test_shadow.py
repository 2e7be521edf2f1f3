import math
import time
import warnings

import fsspec
import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_precision_guard import (
    PrecisionDivergenceError,
    PrecisionDivergenceWarning,
    Report,
    in_shadow,
)
from tests.helpers import (
    FragileFunction,
    Healthy,
    fit,
    guard_warnings,
    hidden_factor,
    loader,
    make_trainer,
    tf32_guard,
    variance_by_moments,
)


def steps(guard, stage="train"):
    return [check.step for check in guard.report.checks if check.stage == stage]


def test_default_schedule_doubles_and_then_thins_out():
    guard = tf32_guard(emulate=True)
    fit(Healthy(), guard, max_steps=513)
    assert steps(guard) == [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 500]


def test_interval_counts_optimizer_steps_under_accumulation():
    guard = tf32_guard(emulate=True, check_every_n_steps=3)
    fit(Healthy(), guard, max_steps=7, accumulate_grad_batches=2)
    assert steps(guard) == [0, 3, 6]


def test_check_measures_the_real_loss_against_fp32():
    model, guard = Healthy(), tf32_guard(emulate=True)
    exact, real = model.loss(*next(iter(loader()))).item(), []
    model.on_before_backward = lambda loss: real.append(loss.item())
    fit(model, guard, max_steps=1)
    (check,) = guard.report.checks
    assert (check.loss, check.loss_fp32, check.metric_errors) == (real[0], exact, None)
    assert check.loss_error == pytest.approx(abs(real[0] - exact) / exact)
    assert 1e-5 < check.grad_error < 1e-2


@pytest.mark.parametrize(("emulate", "precision"), [(True, "32-true"), (False, "bf16-mixed"), (False, "bf16-true")])
def test_fault_warns_once_and_health_never(emulate, precision):
    guard = tf32_guard(emulate=emulate)
    (warning,) = fit(FragileFunction(), guard, validate=True, max_epochs=2, precision=precision)
    assert isinstance(warning, PrecisionDivergenceWarning)
    assert "differs from FP32 at step 0" in str(warning)
    assert guard.report.diverged
    assert fit(Healthy(), guard, validate=True, max_epochs=2, precision=precision) == []
    assert not guard.report.diverged


def test_raise_stops_before_the_step_is_taken():
    model = FragileFunction()
    with pytest.raises(PrecisionDivergenceError, match="variance_by_moments"):
        fit(model, tf32_guard(emulate=True, on_divergence="raise"))
    assert torch.equal(model.net[0].weight, FragileFunction().net[0].weight)


class SlightlyOff(Healthy):
    """At the given steps, its loss is 30% off under TF32."""

    def __init__(self, bad_steps):
        super().__init__()
        self.bad_steps = bad_steps

    def loss(self, x, y):
        lost = 1 - ((torch.full((1, 1), 1 + 2**-12) @ torch.ones(1, 1)).sum() - 1) * 2**12
        return super().loss(x, y) * (1 + 0.3 * lost * (self.global_step in self.bad_steps))


@pytest.mark.parametrize(
    ("bad_steps", "checked", "warns"), [({8}, [8, 9, 10], False), (range(8, 99), [8, 9, 10], True)]
)
def test_moderate_reading_is_followed_up_before_a_warning(bad_steps, checked, warns):
    guard = tf32_guard(emulate=True)
    told = fit(SlightlyOff(bad_steps), guard, max_steps=14)
    assert steps(guard)[4:] == checked
    assert ["at step 10" in str(warning) for warning in told] == [True] * warns


@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_verdict_does_not_depend_on_the_units_of_the_loss(scale):
    for base, warns in ((Healthy, False), (FragileFunction, True)):

        class Scaled(base):
            def loss(self, x, y):
                return scale * super().loss(x, y)

        guard = tf32_guard(emulate=True)
        fit(Scaled(), guard, validate=True)
        assert guard.report.diverged == warns
        assert (guard.report.checks[0].loss_error > 0.1) == warns


def test_tolerances_can_be_loosened():
    guard = tf32_guard(emulate=True, loss_tolerance=0.5, grad_tolerance=0.5)
    assert fit(SlightlyOff(range(99)), guard) == []
    assert guard.report.checks[0].loss_error == pytest.approx(0.3, abs=0.01)


class MeanVariance(torchmetrics.MeanMetric):
    def update(self, x):
        super().update(variance_by_moments(x).abs().mean())


class FragileValidation(Healthy):
    def __init__(self, way):
        super().__init__()
        self.way, self.metric = way, MeanVariance()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if self.way == "value":
            self.log_dict({"spread": variance_by_moments(self(batch[0])).abs().mean().item()})
        else:
            self.metric.update(self(batch[0]))
        if self.way == "object":
            self.log("spread", self.metric)

    test_step = validation_step


@pytest.mark.parametrize(("way", "name"), [("value", "spread"), ("object", "spread"), ("only updated", "metric")])
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_fault_in_a_logged_value_warns(way, name, stage):
    guard = tf32_guard(emulate=True)
    with guard_warnings() as told:
        getattr(make_trainer(guard), stage)(FragileValidation(way), loader(1), verbose=False)
    (check,) = guard.report.checks
    assert (check.stage, check.grad_error, list(check.metric_errors)) == (stage, None, [name])
    assert [name in str(warning) for warning in told] == [True]


def test_each_validation_loader_is_checked():
    guard = tf32_guard(emulate=True)
    make_trainer(guard, max_epochs=2).fit(Healthy(), loader(), [loader(2), loader(3)])
    assert steps(guard, "validate") == [3, 3, 7, 7]


def test_near_tie_in_an_accuracy_is_no_alarm():
    class Tied(Healthy):
        def validation_step(self, batch, batch_idx):
            scores = torch.tensor([[1.0, 1.0003]] + [[0.0, 1.0]] + [[1.0, 0.0]] * 14)
            hits = (scores @ torch.eye(2)).argmax(1)
            self.log_dict(
                {"share": hits.float().mean(), "percent": 100 * hits.float().mean(), "hits": hits.sum() * 1.0}
            )

    guard = tf32_guard(emulate=True)
    assert fit(Tied(), guard, validate=True, max_epochs=4) == []
    assert guard.report.checks[-1].metric_errors == {"share": 0.5, "percent": 0.5, "hits": 0.5}


def test_count_that_many_samples_change_is_an_alarm():
    class Codes(Healthy):
        def validation_step(self, batch, batch_idx):
            self.log("usage", (torch.arange(8001.0, 8062.0)[:, None] @ torch.ones(1, 1)).unique().numel() / 1000)

    (warning,) = fit(Codes(), tf32_guard(emulate=True), validate=True)
    assert "usage 0.016, FP32 0.061" in str(warning)


def test_value_that_no_seed_fixes_is_no_alarm():
    class Timed(Healthy):
        def validation_step(self, batch, batch_idx):
            slow = torch.backends.cuda.matmul.allow_tf32
            start = time.perf_counter()
            time.sleep(0.02 if slow else 0.001)
            self.log("seconds", time.perf_counter() - start)

    guard = tf32_guard(emulate=True)
    assert fit(Timed(), guard, validate=True, max_epochs=3) == []
    assert "seconds" in guard.report.checks[-1].metric_errors


def test_noise_drawn_in_16_bits_is_no_alarm():
    class Noisy(Healthy):
        def loss(self, x, y):
            hidden = self(x)
            return ((hidden + 3 * torch.randn_like(hidden)) * torch.rand_like(hidden) - y).square().mean()

    guard = tf32_guard(check_every_n_steps=1)
    assert fit(Noisy(), guard, precision="bf16-mixed", max_epochs=2) == []
    assert len(guard.report.checks) == 8


def test_gradient_that_any_rounding_moves_is_no_alarm():
    model, guard = Healthy(), tf32_guard()
    model.net = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()) for _ in range(16)))
    assert fit(model, guard, precision="bf16-mixed") == []
    assert max(check.grad_error for check in guard.report.checks) > 0.3


class RefusesReplays(Healthy):
    def loss(self, x, y):
        if in_shadow():
            raise KeyError("not here")
        return super().loss(x, y)


class ReadsTheLoader(Healthy):
    def training_step(self, dataloader_iter):
        return self.loss(*next(dataloader_iter)[0])


@pytest.mark.parametrize("model", [RefusesReplays, ReadsTheLoader])
def test_a_step_that_cannot_run_again_is_checked_all_the_same(model):
    guard = tf32_guard(emulate=True)
    assert not fit(model(), guard)
    assert steps(guard) == [0, 1, 2]
    assert not guard.report.skipped


def test_a_check_that_cannot_be_made_is_a_skip_and_an_unchecked_run_says_so():
    class Hidden(RefusesReplays):
        def loss(self, x, y):
            return super().loss(x, y) * hidden_factor(iter([0]))

    guard = tf32_guard(emulate=True)
    skipped, unchecked = fit(Hidden(), guard)
    (reason,) = guard.report.skipped
    assert reason.startswith("the recording of the step does not give the step's result")
    assert reason in str(skipped)
    assert "no check could be made" in str(unchecked)


def factorise(x):
    return torch.linalg.cholesky(torch.diag(variance_by_moments(x)[:, 0]))


def root(x):
    return variance_by_moments(x).sqrt()


class BreaksLate(Healthy):
    def __init__(self, fragile):
        super().__init__()
        self.fragile = fragile

    def loss(self, x, y):
        return super().loss(x, y) + (self.fragile(self(x) - y).mean() if self.global_step == 3 else 0)


@pytest.mark.parametrize("reaction", ["warn", "raise"])
@pytest.mark.parametrize("every", [1, 100])
def test_exception_caused_by_precision_is_explained_and_still_raised(reaction, every):
    guard = tf32_guard(emulate=True, check_every_n_steps=every, on_divergence=reaction)
    with guard_warnings() as told, pytest.raises(torch.linalg.LinAlgError):
        make_trainer(guard).fit(BreaksLate(factorise), loader())
    assert "precision is the cause" in str(told[-1])
    assert [culprit.name for culprit in guard.report.culprits] == ["variance_by_moments"]


def test_explanation_does_not_replace_the_exception_when_warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error", PrecisionDivergenceWarning)
        with pytest.raises(torch.linalg.LinAlgError):
            make_trainer(tf32_guard(emulate=True)).fit(BreaksLate(factorise), loader())


def test_nan_caused_by_precision_is_explained_between_checks():
    guard = tf32_guard(emulate=True, check_every_n_steps=100)
    (warning,) = fit(BreaksLate(root), guard)
    assert "at step 3" in str(warning)
    assert "precision is the cause" in str(warning)
    assert math.isnan(guard.report.checks[-1].loss)


def test_failure_that_fp32_shares_is_not_blamed_on_precision():
    guard = tf32_guard(emulate=True, check_every_n_steps=100)
    assert fit(BreaksLate(lambda x: x * math.nan), guard) == []
    with guard_warnings() as told, pytest.raises(IndexError):
        make_trainer(guard).fit(BreaksLate(lambda x: x[99]), loader())
    assert (told, guard.report.diverged) == ([], False)


def test_divergence_saves_the_report_in_the_loggers_folder(tmp_path):
    guard, logger = tf32_guard(emulate=True), CSVLogger(tmp_path)
    (warning,) = fit(FragileFunction(), guard, logger=logger)
    path = tmp_path / "lightning_logs" / "version_0" / "precision_report.json"
    assert str(path) in str(warning)
    assert Report.load(path) == guard.report
    assert not list(tmp_path.rglob("*.pt"))


def test_failed_write_does_not_stop_training(tmp_path):
    logger = CSVLogger(tmp_path, version=0)
    (tmp_path / "lightning_logs" / "version_0" / "precision_report.json").mkdir(parents=True)
    (warning,) = fit(FragileFunction(), tf32_guard(emulate=True), logger=logger)
    assert "could not be written" in str(warning)


def test_transformer_engine_is_not_replayed():
    from lightning.pytorch.plugins import Precision

    guard = tf32_guard(emulate=True)
    fit(Healthy(), guard, plugins=[type("TransformerEnginePrecision", (Precision,), {})()])
    assert guard.report.checks == []
    assert ["FP8" in reason for reason in guard.report.skipped] == [True]


def test_a_remote_log_folder_gets_the_report():
    logger = CSVLogger("memory://runs", version=0)
    try:
        [warning] = fit(FragileFunction(), guard := tf32_guard(emulate=True), logger=logger)
        path = "memory://runs/lightning_logs/version_0/precision_report.json"
        assert path in str(warning)
        assert Report.load(path).culprits == guard.report.culprits != []
    finally:
        fsspec.filesystem("memory").rm("/runs", recursive=True)


def test_a_view_of_a_weight_that_validation_has_cached_costs_no_check():
    class Caches(Healthy):
        def validation_step(self, batch, batch_idx):
            self.cache = self.net[0].bias.expand(2, -1)

        def loss(self, x, y):
            return super().loss(x, y) * len(self.cache)

    guard = tf32_guard(emulate=True, check_every_n_steps=1)
    fit(Caches(), guard, validate=True, max_epochs=2, num_sanity_val_steps=1)
    assert [check.step for check in guard.report.checks if check.stage == "train"] == list(range(8))
