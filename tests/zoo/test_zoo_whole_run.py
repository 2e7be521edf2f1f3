"""The zoo's faults outside the training step and in 16-bit state, and their healthy twins."""

import pytest
import torch

from tests import zoo
from tests.zoo.running import is_as_good, load, train
from tests.zoo.test_zoo import each_seed


@each_seed
@pytest.mark.parametrize("name", zoo.WHOLE_RUN_FAULTS)
def test_fault_warns_and_the_fix_in_the_warning_ends_it(name, seed):
    case = load(name)
    report = train(case, case.FORMAT, seed=seed).report
    assert report.diverged
    assert all(value in report.message for value in case.FIX.values() if isinstance(value, str) and "." not in value)
    fixed, fp32 = train(case, **{"format": case.FORMAT, **case.FIX}, seed=seed), train(case, "fp32", seed=seed)
    assert is_as_good(case, fixed.metric, fp32.metric)
    assert fixed.metric == pytest.approx(fp32.metric, rel=0.15) or name != "metric_state"  # It errs on the good side.


@each_seed
@pytest.mark.parametrize("name", zoo.HEALTHY_TWINS)
def test_healthy_twin_is_silent_and_unchanged(name, seed):
    case = load(name)
    on, off = train(case, case.FORMAT, seed=seed), train(case, case.FORMAT, seed=seed, shadow=False)
    assert (on.warnings, on.report.unchecked, bool(on.report.checks), on.metric) == ([], [], True, off.metric)
    assert all(map(torch.equal, on.model.state_dict().values(), off.model.state_dict().values()))


@each_seed
@pytest.mark.parametrize(
    "name",
    ["cancelling_product", "cdist_self_distance", "matcher_refuses", "optimizer_tf32", "phonons", "transfer_hook"],
)
def test_tf32_for_training_alone_needs_no_detection(name, seed):
    case = load(name)
    run = train(case, "tf32", seed=seed, policy="tf32-train")
    assert run.warnings == []
    assert is_as_good(case, run.metric, train(case, "fp32", seed=seed).metric)
