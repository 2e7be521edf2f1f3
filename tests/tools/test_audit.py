import copy
import functools
import random

import pytest
import torch
from torch import nn

from lightning_precision_guard import PrecisionGuard, assert_precision_safe, audit, replay_failure, strict_fp32
from tests.helpers import (
    FragileFunction,
    FragileModule,
    Healthy,
    batch,
    fit,
    guard_warnings,
    import_monai,
    loader,
    make_trainer,
    variance_by_moments,
)


def test_mlp_passes():
    model = Healthy().net
    assert_precision_safe(model, batch()[0])
    (check,) = audit(model, batch()[0]).checks
    assert 0 < check.metric_errors["output"] < 0.01
    assert 0 < check.grad_error < 0.01


def test_monais_lncc_fails():
    monai, nibabel = import_monai(), pytest.importorskip("nibabel")
    from nibabel.testing import data_path

    volume = torch.tensor(nibabel.load(f"{data_path}/anatomical.nii").get_fdata(), dtype=torch.float32)[None, None]
    loss = monai.losses.LocalNormalizedCrossCorrelationLoss()
    with pytest.raises(AssertionError, match=r"(?s)differs from FP32.*cause: .*monai"):
        assert_precision_safe(loss, volume, volume.roll(1, 2))
    assert_precision_safe(strict_fp32(loss), volume, volume.roll(1, 2))


def test_report_names_the_culprit_in_terminal_and_notebook():
    report = audit(FragileModule().loss, *batch())
    assert report.diverged
    assert [culprit.name for culprit in report.culprits] == ["variance"]
    assert "variance" in str(report)
    assert "variance" in report._repr_html_()


def test_audited_function_can_be_its_own_culprit():
    report = audit(variance_by_moments, x=batch()[0])
    assert [culprit.name for culprit in report.culprits] == ["variance_by_moments"]


@pytest.mark.parametrize("autocast", [torch.bfloat16, "BF16", True])
def test_autocast_can_be_tested_instead(autocast):
    def shifted(x):
        return (x + 40) @ torch.eye(8) - 40

    assert not audit(shifted, batch()[0]).diverged
    assert audit(shifted, batch()[0], autocast=autocast).diverged
    with torch.autocast("cpu"):
        assert audit(shifted, batch()[0]).diverged


def test_nothing_is_changed():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    x = batch()[0]
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state())), random.getstate()
    assert audit(functools.partial(model), x).checks
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before[0], rtol=0, atol=0)
    assert random.getstate() == before[1]
    assert all(weight.grad is None for weight in model.parameters())


def test_call_that_raises_only_under_tf32_is_a_finding():
    report = audit(lambda x: torch.linalg.cholesky(torch.diag(variance_by_moments(x)[:, 0])), batch()[0])
    assert "precision is the cause" in report.message


def test_callers_own_error_propagates():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        audit(nn.Linear(3, 3), batch()[0])


def test_call_that_cannot_be_compared_does_not_pass():
    with pytest.raises(AssertionError, match="no tensor"):
        assert_precision_safe(lambda: None)


def test_bad_input_names_the_choices():
    with pytest.raises(ValueError, match=r"'int8'.*bfloat16"):
        audit(torch.abs, batch()[0], autocast="int8")
    with pytest.raises(TypeError, match="function or a module"):
        audit(3)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_saved_failure_replays_exactly(precision):
    class WithDropout(FragileFunction):
        def forward(self, x):
            return nn.functional.dropout(self.net(x), training=self.training)

    guard = PrecisionGuard(emulate=precision == "32-true", save_failure=True)
    (warning,) = fit(WithDropout(), guard, precision=precision)
    assert "precision_failure.pt" in str(warning)
    model = WithDropout()
    nn.init.zeros_(model.net[0].weight)
    report = replay_failure("precision_failure.pt", model)
    assert (report.checks[0].loss, report.culprits) == (guard.report.checks[0].loss, guard.report.culprits)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_a_failure_that_was_saved_in_any_stage_replays(stage):
    class Predicting(FragileFunction):
        def predict_step(self, batch, batch_idx):
            return variance_by_moments(self(batch[0]))

    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn", save_failure=True)
    with guard_warnings():
        getattr(make_trainer(guard), stage)(Predicting(), loader())
    report = replay_failure("precision_failure.pt", Predicting())
    assert (report.diverged, report.checks[0].stage) == (True, stage)
    assert [culprit.name for culprit in report.culprits] == ["variance_by_moments"]


@pytest.mark.parametrize(
    ("contents", "words"),
    [(b"junk", "damaged"), ({"a": 1}, "not a file"), ({"format": "lightning-precision-guard failure"}, "Upgrade")],
)
def test_foreign_failure_file_gets_a_clear_error(tmp_path, contents, words):
    path = tmp_path / "file.pt"
    path.write_bytes(contents) if isinstance(contents, bytes) else torch.save(contents, path)
    with pytest.raises(ValueError, match=words):
        replay_failure(path, Healthy())
