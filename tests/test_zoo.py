"""Reproductions of public faults, and healthy controls. Set ZOO_SEEDS=0,1,2 for more than one seed."""

import ast
import importlib.util
import os
import re

import pytest

from lightning_precision_guard import PrecisionDivergenceWarning, PrecisionGuard
from tests.conftest import SHARED
from tests.helpers import guard_warnings, make_trainer

NAMES = sorted(path.stem for path in (SHARED / "zoo").glob("*.py"))
ABSENT = [pytest.param(None, marks=pytest.mark.skip(reason="../shared/zoo is absent"))]
FAULTS = [name for name in NAMES if not name.startswith("ok_")] or ABSENT
HEALTHY = [name for name in NAMES if name.startswith("ok_")] or ABSENT

pytestmark = pytest.mark.parametrize("seed", [int(seed) for seed in os.environ.get("ZOO_SEEDS", "0").split(",")])


def load(name, seed):
    spec = importlib.util.spec_from_file_location(name, SHARED / "zoo" / f"{name}.py")
    case = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    case.SEED = seed
    return case


def train(case, format, **options):
    guard = PrecisionGuard("fp32" if format == "fp32" else "tf32", emulate=format == "tf32", **options)
    trainer = make_trainer(
        guard,
        max_steps=getattr(case, "STEPS", 300),
        val_check_interval=50,
        check_val_every_n_epoch=None,
        precision=format if "16" in format else "32-true",
    )
    with guard_warnings() as told:
        trainer.fit(*case.build())
    return guard.report, told, float(trainer.callback_metrics.get(case.VAL_METRIC, "nan"))


@pytest.mark.parametrize("format", ["tf32", "bf16-mixed"])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_run_is_silent(name, format, seed):
    report, told, _ = train(load(name, seed), format)
    assert (told, report.skipped) == ([], [])
    assert report.checks


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_named_and_cured(name, seed):
    case = load(name, seed)
    report, told, pinned = train(case, case.FORMAT, on_divergence="pin")
    assert [type(warning) for warning in told] == [PrecisionDivergenceWarning]
    assert [culprit.name for culprit in report.culprits] == [case.CULPRIT]

    fix = {option: ast.literal_eval(names) for option, names in re.findall(r"(strict_\w+)=(\[.*?\])", str(told[0]))}
    assert train(case, case.FORMAT, **fix)[1] == []

    if seed:  # On some seeds two healthy runs end further apart than these margins.
        return
    exact = train(case, "fp32")[2]
    # L-BFGS is chaotic, so CPUs differ: from weights 2 ulp away, FP32 itself ends 0.5 to 1.9 times as far off.
    margin = 1.9 if name == "pinn_lbfgs" else 1.15
    assert pinned >= 0.97 * exact if case.HIGHER_IS_BETTER else pinned <= margin * exact
