"""FSDP2 on two gloo processes, and the strategies that cannot be replayed. The scenes are in scenes_sharded.py."""

import pytest
import torch
from lightning.fabric.strategies import SingleDeviceStrategy as FabricSingleDevice
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
from tests.adapters.fabric.loops import Rows, healthy_loss, make_fabric, network, set_up, train
from tests.helpers import Healthy, fit, guard_warnings

needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.9", reason="FSDP2 trains on a CPU only in newer torch")


def both(test):
    return needs_fsdp2(pytest.mark.parametrize("road", ["sharded-trainer", "sharded-fabric"])(test))


@both
@pytest.mark.parametrize("format", ["tf32", "bf16-mixed", "bf16-true"])
def test_the_loss_is_shadowed_and_training_is_bit_identical(ranks, road, format):
    for run in ranks(f"{road}-{format}"):
        training = [check for check in run.report.checks if check.stage == "train"]
        assert run.is_unchanged
        assert [check.step for check in training[:4]] == [0, 1, 2, 3]
        assert all(0 < check.loss_error < 0.05 and check.grad_error is None for check in training)
        assert not run.told


@both
def test_the_policy_is_set_and_logged(ranks, road):
    first, second = ranks(f"{road}-tf32")
    assert (first.tf32, second.tf32) == (True, True)
    assert set(first.logger.values("tf32_active")) == {1}
    assert first.logger.values("loss_fp32")


@both
def test_training_is_bit_identical_after_a_replay_that_raised(ranks, road):
    for run in ranks(f"{road}-failing"):
        assert run.is_unchanged
        [reason] = run.report.skipped
        assert reason.startswith("on rank 1, a replay raised OSError: no replays here at scenes_sharded.py:")


@needs_fsdp2
def test_a_check_between_forward_and_backward_changes_nothing(ranks):
    for run in ranks("sharded-fabric-mid_step"):
        assert run.is_unchanged
        assert {check.stage for check in run.report.checks} == {"train", "validate"}


@both
def test_a_fault_on_one_rank_is_located(ranks, road):
    first, second = ranks(f"{road}-fault")
    assert len(first.told + second.told) == 1
    for run in (first, second):
        assert run.is_unchanged
        assert [culprit.name for culprit in run.report.culprits] == ["variance_by_moments"]


@both
@pytest.mark.parametrize("cure", ["pin", "marked"])
def test_a_strict_region_ends_the_fault(ranks, road, cure):
    for run in ranks(f"{road}-{cure}"):
        assert run.report.diverged == (cure == "pin")
        assert run.report.checks[-1].step > 0
        assert not any(check.suspicious for check in run.report.checks[1:])
        assert run.tf32


@needs_fsdp2
def test_a_replay_does_not_clear_accumulated_gradients(ranks):
    for run in ranks("sharded-fabric-accumulating"):
        assert (run.is_unchanged, run.report.skipped) == (True, [])


@needs_fsdp2
def test_pins_come_through_a_sharded_checkpoint(ranks):
    for saved, resumed in ranks("sharded-fabric-resumed"):
        assert resumed.report.culprits == saved.report.culprits != []
        assert len(resumed.report.checks) > len(saved.report.checks)
        assert not resumed.told
        assert not any(check.suspicious for check in resumed.report.checks[1:])


@needs_fsdp2
def test_weights_gathered_in_bf16_are_shadowed_and_survive_a_strict_region(ranks):
    for run in ranks("sharded-gathering_in_bf16"):
        assert run.is_unchanged
        assert [(check.format, 0 < check.loss_error < 0.05) for check in run.report.checks[:4]] == [("bf16", True)] * 4
        assert 0 < run.value < 0.05


def test_tensor_parallel_training_is_bit_identical(ranks):
    for run in ranks("sharded-tensor_parallel"):
        assert run.is_unchanged
        assert [0 < check.loss_error < 0.05 for check in run.report.checks] == [True] * 4


@pytest.mark.parametrize("road", ["trainer", "fabric"])
@pytest.mark.parametrize(("name", "word"), [("FSDPStrategy", "FSDP1"), ("DeepSpeedStrategy", "DeepSpeed")])
def test_fsdp1_and_deepspeed_get_the_policy_logging_and_a_clear_word(road, name, word):
    """Both need a GPU, so a strategy of the same name stands in."""
    logger = Rows()
    if road == "trainer":
        guard = PrecisionGuard(emulate=True)
        told = fit(Healthy(), guard, strategy=type(name, (SingleDeviceStrategy,), {})(), logger=logger)
    else:
        fabric = make_fabric(strategy=type(name, (FabricSingleDevice,), {})(), loggers=logger)
        with guard_warnings() as told, PrecisionGuardPlugin(emulate=True).attach(fabric) as guard:
            train(fabric, *set_up(fabric, network()), guard.watch(healthy_loss))
    assert logger.values("tf32_active") == [1]
    assert not guard.report.checks
    assert [word in reason and "only the policy and logging" in reason for reason in guard.report.skipped] == [True]
    assert word in str(told[0])
