"""The zoo's TF32 cases with a bare guard, beside the run that torch's own defaults give on a GPU."""

import pytest

from tests import zoo
from tests.zoo.running import load, train
from tests.zoo.test_zoo import each_seed

BARE = {"policy": "auto", "on_divergence": "auto", "check_every_n_steps": "auto"}
NO_GUARD = {"policy": "inherit", "shadow": False}
NAMED_IN_LIMITS = ["chamfer_distance", "pinn_lbfgs", "rollout", "unscaled_two_layer"]


def on_tf32(names):
    return [name for name in names if getattr(load(name), "FORMAT", "tf32") == "tf32"]


@each_seed
@pytest.mark.parametrize("name", on_tf32(zoo.FAULTS + zoo.LINE_FAULTS + zoo.WHOLE_RUN_FAULTS + zoo.UNSEEN_FAULTS))
def test_a_fault_ends_within_15_percent_of_the_run_with_no_guard(name, seed):
    case = load(name)
    guarded, plain = (train(case, "tf32", seed=seed, **options) for options in (BARE, NO_GUARD))
    worse_by = plain.metric - guarded.metric if case.HIGHER_IS_BETTER else guarded.metric - plain.metric
    is_within = worse_by <= 0.15 * abs(plain.metric)
    if name in NAMED_IN_LIMITS and not is_within:
        assert guarded.report.diverged or name == "rollout"
        pytest.xfail(f"{guarded.metric:.3g} for {plain.metric:.3g}; docs/limits.md says why")
    assert is_within


@each_seed
@pytest.mark.parametrize("name", on_tf32(zoo.HEALTHY + zoo.HEALTHY_WITH_NOISE + zoo.HEALTHY_TWINS))
def test_a_healthy_case_keeps_tf32_for_its_training_step(name, seed):
    run = train(load(name), "tf32", seed=seed, **BARE)
    assert (run.warnings, [event.kind for event in run.report.events]) == ([], ["start"])
    assert run.report.state.tf32_active
    assert any(check.grad_error for check in run.report.checks)
