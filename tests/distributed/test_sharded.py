"""FSDP2, FSDP1 and DeepSpeed on two gloo processes. The scenes are in scenes_sharded.py."""

import math
from functools import partial

import pytest

from tests.distributed.strategies import FSDP

ZERO_1_AND_2 = ("zero1", "zero2")
WHOLE = (*FSDP, *ZERO_1_AND_2)


def under(kinds, roads=("trainer", "fabric")):
    cases = [(kind, road) for kind in kinds for road in roads]
    return pytest.mark.parametrize("play", cases, ids="-".join, indirect=True)


@pytest.fixture
def play(request, sharded_ranks):
    """A function from a scene's name to its result on each rank."""
    return partial(sharded_ranks, *request.param)


def training_checks(run):
    return [check for check in run.report.checks if check.stage == "train"]


def assert_checked_in_silence(run):
    checks = training_checks(run)
    assert run.is_unchanged
    assert len(checks) >= 3
    assert all(0 < check.loss_error < 0.05 and 0 < check.grad_error < 0.05 for check in checks)
    assert (run.told, run.report.skipped, run.report.unchecked) == ([], [], [])


@under(WHOLE)
@pytest.mark.parametrize("scene", ["tf32", "bf16-mixed", "bf16-true", "accumulation", "checkpointing"])
def test_a_healthy_model_is_checked_in_silence_and_keeps_its_bits(play, scene):
    for run in play(scene):
        assert_checked_in_silence(run)


@under(FSDP)
def test_so_is_one_with_a_mixed_precision_policy(play):
    for run in play("policy"):
        assert_checked_in_silence(run)
        assert {check.format for check in run.report.checks} == {"bf16"}


@under(FSDP)
def test_so_is_one_with_frozen_and_tied_weights(play):
    for run in play("frozen_and_tied"):
        assert_checked_in_silence(run)


@under(ZERO_1_AND_2)
@pytest.mark.parametrize("scene", ["fp16", "offload"])
def test_so_is_one_with_deepspeeds_scaler_or_offloading(play, scene):
    for run in play(scene):
        assert_checked_in_silence(run)


@under(ZERO_1_AND_2, ["fabric"])
def test_a_recorded_loss_is_compared_without_deepspeeds_scale(play):
    for recorded, watched in zip(play("recorded_fp16"), play("fp16"), strict=True):
        assert_checked_in_silence(recorded)
        assert recorded.report.checks[0].loss == pytest.approx(watched.report.checks[0].loss, rel=0.3)


@under(FSDP, ["fabric"])
def test_a_replay_leaves_accumulated_gradients_alone(play):
    for run in play("by_hand"):
        assert_checked_in_silence(run)


@under(WHOLE, ["fabric"])
def test_a_check_between_forward_and_backward_changes_nothing(play):
    for run in play("mid_step"):
        assert run.is_unchanged
        assert {check.stage for check in run.report.checks} == {"train", "validate"}


@under(["fsdp2"], ["fabric"])
def test_a_replay_runs_no_optimizer_in_backward(play):
    for run in play("hooks"):
        assert_checked_in_silence(run)
        assert run.value == 4 * 6


@under(["fsdp2"], ["fabric"])
def test_the_gradient_of_a_penalty_on_kept_weights_is_compared(play):
    for run in play("penalty"):
        assert [culprit.name for culprit in run.report.culprits] == ["variance_by_moments"]


@under(["fsdp2"], ["fabric"])
def test_a_sharded_teacher_that_the_guard_was_not_given_is_left_as_it_was(play):
    for watched, recorded in zip(play("distilling"), play("distilling_in_a_loop"), strict=True):
        assert_checked_in_silence(watched)
        assert recorded.is_unchanged
        assert recorded.report.checks or recorded.report.skipped


@under(FSDP)
def test_the_reference_uses_the_float32_shards_unrounded(play):
    for in_float32, gathering_in_bf16 in play("unrounded"):
        assert gathering_in_bf16.loss_fp32 == pytest.approx(in_float32.loss_fp32, rel=1e-6)
        assert gathering_in_bf16.loss_error > 1e-5


@under([*WHOLE, "zero3"])
def test_the_policy_is_set_and_logged(play):
    first, second = play("tf32")
    assert (first.tf32, second.tf32) == (True, True)
    assert set(first.logger.values("tf32_active")) == {1}
    assert first.logger.values("loss_fp32")


def assert_recorded_or_skipped(run, reason):
    """A step that cannot run again is recorded, unless the weights that the recording would read are freed."""
    if not training_checks(run):
        assert run.report.skipped[0].startswith(reason)
    assert not any(check.suspicious for check in run.report.checks)


@under([*WHOLE, "zero3"])
def test_a_replay_that_raises_on_one_rank_leaves_no_other_waiting(play):
    for run in play("failing"):
        assert run.is_unchanged
        assert_recorded_or_skipped(run, "on rank 1, a replay raised OSError: no replays here at scenes_sharded.py:")


@under(WHOLE)
def test_nor_does_one_that_raises_in_backward(play):
    for run in play("failing_backward"):
        assert run.is_unchanged
        assert_recorded_or_skipped(run, "on rank 1, a replay raised ZeroDivisionError")


@under(WHOLE)
def test_all_ranks_halve_the_batch_if_one_runs_out_of_memory(play):
    for run in play("out_of_memory"):
        assert_checked_in_silence(run)
        assert {check.batch_share for check in run.report.checks} == {0.5}


@under([*WHOLE, "zero3"])
def test_a_fault_on_one_rank_is_located(play):
    first, second = play("fault")
    assert len(first.told + second.told) == 1
    for run in (first, second):
        assert run.is_unchanged
        assert [culprit.name for culprit in run.report.culprits] == ["variance_by_moments"]


def assert_gradient_is_healed(first, second):
    [warning] = first.told + second.told
    assert "return (shifted * shifted) @ average - (shifted @ average) ** 2" in warning
    for run in (first, second):
        before, *after = [check for check in training_checks(run) if check.grad_error]
        assert before.loss_error < 1e-3
        assert before.grad_error > 1
        assert [check.grad_error < 0.02 for check in after] == [True] * 3
        assert run.tf32


@under(WHOLE)
def test_a_fault_that_shows_only_in_the_gradient_is_named_and_healed(play):
    assert_gradient_is_healed(*play("gradient"))


@under(WHOLE, ["fabric"])
@pytest.mark.parametrize("scene", ["recorded", "plain_loop"])
def test_also_in_a_loop_without_a_watched_function(play, scene):
    assert_gradient_is_healed(*play(scene))


@under([*WHOLE, "zero3"])
def test_a_mark_ends_the_fault(play):
    for run in play("marked"):
        assert training_checks(run)
        assert not any(check.suspicious for check in run.report.checks)


@under(WHOLE)
@pytest.mark.parametrize("scene", ["nan", "raises"])
def test_a_failure_between_checks_is_cured(play, scene):
    for run in play(scene):
        assert run.report.diverged
        assert math.isfinite(run.norm)
        assert not run.tf32


@under(WHOLE)
def test_pins_come_through_a_sharded_checkpoint(play):
    for saved, resumed in play("resumed"):
        assert resumed.report.culprits == saved.report.culprits != []
        assert len(resumed.report.checks) > len(saved.report.checks)
        assert not resumed.told
        assert not any(check.suspicious for check in resumed.report.checks[len(saved.report.checks) :])


@under(FSDP, ["fabric"])
def test_the_policys_cast_of_the_inputs_is_named(play):
    [warning] = play("cast_inputs")[0].told
    assert "cause: FSDP's cast of the inputs of the sharded modules to bf16" in warning
    assert "use torch.autocast in place of FSDP's mixed-precision policy" in warning


@under(ZERO_1_AND_2)
def test_deepspeeds_cast_of_a_buffer_is_named(play):
    [warning] = play("cast_buffer")[0].told
    assert "cause: DeepSpeed's cast of the buffer" in warning
    assert "frequencies to bf16" in warning


@under(["zero3"])
@pytest.mark.parametrize("scene", ["tf32", "bf16-mixed", "accumulation"])
def test_zero3_has_its_loss_compared_and_its_gradient_named_as_unchecked(play, scene):
    for run in play(scene):
        assert run.is_unchanged
        assert [(check.loss_error > 0, check.grad_error) for check in training_checks(run)[:3]] == [(True, None)] * 3
        assert (run.told, run.report.unchecked) == ([], ["the gradient under ZeRO-3"])


@under(["zero3"], ["trainer"])
def test_the_gathers_of_zero3_get_no_blame(play):
    for run in play("half_fault"):
        assert [check.suspicious for check in training_checks(run)[:3]] == [True, False, False]
        assert [culprit.name for culprit in run.report.culprits] == ["variance_by_moments"]
