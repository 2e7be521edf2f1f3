"""DDP from a script, on two gloo processes. The scenes are in scenes_ddp.py."""

import pytest

both = pytest.mark.parametrize("road", ["trainer", "fabric"])


def steps(run, stage="train"):
    return [check.step for check in run.report.checks if check.stage == stage]


def names(run):
    return [culprit.name for culprit in run.report.culprits]


@pytest.mark.parametrize(
    "scene",
    [
        "trainer-healthy_loss",
        "fabric-healthy_loss",
        "trainer-contrastive",
        "fabric-contrastive",
        "trainer-gathers_objects",
    ],
)
def test_every_step_is_checked_and_training_is_bit_identical(ranks, scene):
    for run in ranks(scene):
        assert run.is_unchanged
        assert steps(run) == [0, 1, 2, 3]
        assert all(0 < check.grad_error < 0.1 for check in run.report.checks)
        assert not run.told


@both
def test_only_rank_0_logs(ranks, road):
    first, second = ranks(f"{road}-healthy_loss")
    assert first.tf32
    assert second.tf32
    assert first.logger.values("tf32_active")[0] == 1
    assert len(first.logger.values("loss_fp32")) == 4
    assert not second.logger.rows


def test_the_plugin_alone_checks_a_loss_that_gathers_from_all_ranks(ranks):
    for run in ranks("fabric-recorded"):
        assert run.is_unchanged
        assert [check.grad_error > 0 for check in run.report.checks] == [True] * 4


def test_the_plugin_alone_pins_a_fault_of_one_rank_on_all(ranks):
    for run in ranks("fabric-recorded-pin"):
        assert names(run) == ["variance_by_moments"]
        assert [check.suspicious for check in run.report.checks] == [True, False, False]


def test_sync_dist_all_gather_and_torchmetrics_are_checked_and_unchanged(ranks):
    first, second = ranks("trainer-synchronising")
    assert first.logger.users_rows
    for run in (first, second):
        assert run.is_unchanged
        assert steps(run) == [0, 1]
        assert set(run.report.checks[-1].metric_errors) == {"val_error", "val_loss"}
        assert not run.told


@both
def test_a_fault_on_one_rank_gives_one_warning_and_one_verdict(ranks, road):
    first, second = ranks(f"{road}-warn")
    (warning,) = first.told + second.told
    assert "at step 0 on rank 1" in warning
    assert first.report.diverged
    assert names(first) == ["variance_by_moments"]
    for field in ("diverged", "checks", "culprits", "message"):
        assert getattr(first.report, field) == getattr(second.report, field)


def test_the_search_works_in_a_step_that_communicates(ranks):
    for run in ranks("trainer-fragile_contrastive"):
        assert run.is_unchanged
        assert names(run) == ["variance_by_moments"]


@both
def test_raise_raises_on_every_rank(ranks, road):
    first, second = ranks(f"{road}-raise")
    assert "on rank 1" in first.error
    assert first.error == second.error


@both
@pytest.mark.parametrize("reaction", ["pin", "fallback"])
def test_a_cure_is_the_same_on_every_rank(ranks, road, reaction):
    first, second = ranks(f"{road}-{reaction}")
    assert len(first.told + second.told) == 1
    for run in (first, second):
        assert [(event.step, event.kind) for event in run.report.events] == [(0, "start"), (0, reaction)]
        assert run.tf32 == (reaction == "pin")
        assert not any(check.suspicious for check in run.report.checks[1:])


def test_the_optimizer_and_an_epochs_metrics_are_checked_by_all_ranks(ranks):
    first, second = ranks("trainer-whole_run")
    assert ["the optimizer's update" in told for told in first.told + second.told] == [True]
    assert (first.is_unchanged, second.is_unchanged, first.report.checks) == (True, True, second.report.checks)
    assert steps(first, "validate") == [3, 3]


def test_lost_updates_are_told_once_and_known_on_every_rank(ranks):
    first, second = ranks("trainer-half_weights")
    assert ["round away" in told for told in first.told + second.told] == [True]
    assert second.report.diverged


@both
def test_a_line_is_pinned_on_every_rank(ranks, road):
    first, second = ranks(f"{road}-line_pin")
    assert first.report.sites == second.report.sites
    assert [site.source.partition(" =")[0] for site in first.report.sites] == ["mean"]
    assert (first.tf32, second.tf32) == (True, True)
    assert not first.report.checks[-1].suspicious


@both
def test_a_pin_is_kept_on_every_rank_after_a_resume(ranks, road):
    for run in ranks(f"{road}_resume"):
        assert names(run) == ["variance_by_moments"]
        assert (run.report.checks[-1].step, run.report.checks[-1].suspicious) == (4, False)
        assert not run.told


@both
def test_strict_functions_hold_on_every_rank(ranks, road):
    for run in ranks(f"{road}-strict_functions"):
        assert steps(run) == [0, 1, 2]
        assert not run.report.diverged


def test_a_region_undoes_fabrics_casts(ranks):
    assert [run.value for run in ranks("fabric_region")] == [True, True]


def test_the_schedule_changes_every_rank(ranks):
    assert [run.value for run in ranks("fabric_schedule")] == [[True, False]] * 2


@pytest.mark.parametrize(
    "scene", ["fabric-fails_on_rank_1", "trainer-fails_on_rank_1", "trainer-talks_out_of_turn", "trainer-sends"]
)
def test_a_step_that_cannot_be_run_again_on_one_rank_is_recorded_by_all(ranks, scene):
    for run in ranks(scene):
        assert run.is_unchanged
        assert (run.told, run.report.skipped, len(run.report.checks)) == ([], [], 4)


@both
def test_all_ranks_halve_the_batch_when_one_runs_out_of_memory(ranks, road):
    for run in ranks(f"{road}-runs_out_of_memory_on_rank_1"):
        assert run.is_unchanged
        assert [check.batch_share for check in run.report.checks] == [0.5] * 4


@both
def test_nothing_is_communicated_between_checks(ranks, road):
    def growth(counts):
        return [(counts[step][0] - counts[step - 1][0], counts[step][1] - counts[step - 1][1]) for step in range(1, 8)]

    for guarded, plain in ranks(f"{road}_quiet"):
        differs = [ours != theirs for ours, theirs in zip(growth(guarded), growth(plain), strict=True)]
        assert differs == [step == 4 for step in range(1, 8)]


@both
def test_ranks_whose_tf32_state_differs_are_reported(ranks, road):
    first, second = ranks(f"{road}-mixed_cluster")
    assert sum("the TF32 state differs between ranks" in warning for warning in first.told + second.told) == 1
    assert first.report.diverged
    assert second.report.diverged


def test_a_fault_in_a_validation_on_rank_0_is_pinned_by_all_at_the_next_check(ranks):
    first, second = ranks("fabric-rank_0_validates")
    assert len(first.told + second.told) == 1
    for run in (first, second):
        assert names(run) == ["variance_by_moments"]
        assert (run.report.events[-1].step, run.report.events[-1].kind) == (2, "pin")


def test_a_last_validation_on_rank_0_reaches_its_report(ranks):
    first, _ = ranks("fabric-rank_0_validates_last")
    assert first.report.diverged
    assert [text.partition("\n  report: ")[0] for text in first.told] == [first.report.message]


def test_a_call_with_gradients_on_rank_0_does_not_hang(ranks):
    first, second = ranks("fabric-rank_0_validates_with_gradients")
    assert len(first.told + second.told) == 1
    assert names(first) == names(second) == ["variance_by_moments"]


def test_a_rank_without_validation_batches_does_not_hang(ranks):
    first, second = ranks("trainer-empty_validation")
    assert len(first.told + second.told) == 1
    assert names(first) == names(second) == ["variance_by_moments"]


@both
def test_validation_with_uneven_batches_gives_one_verdict(ranks, road):
    first, second = ranks(f"{road}-uneven_validation")
    assert len(first.told + second.told) == 1
    assert names(first) == names(second) == ["variance_by_moments"]


def test_a_lightning_modules_step_is_replayed_under_fabrics_autocast(ranks):
    assert [names(run) for run in ranks("fabric_lightning_module")] == [["variance"]] * 2


def test_guarding_collectives_changes_no_result(ranks):
    for run in ranks("replay_matches_the_real_call"):
        assert [check.loss for check in run.report.checks] == [run.value]


def test_a_nan_on_one_rank_leaves_the_ranks_with_the_same_checks_to_come(ranks):
    first, second = ranks("trainer-nan_after_a_suspicion")
    for run in (first, second):
        assert {check.step for check in run.report.checks} == {0, 1, 2, 3, 4}
    assert "not finite" in "".join(second.told)


def test_a_watched_function_may_suspend_the_gradient_sync(ranks):
    for run in ranks("fabric_unsynced_backward"):
        assert (len(run.report.checks), run.report.skipped) == (1, [])


@both
@pytest.mark.parametrize("reaction", ["auto", "pin", "fallback"])
@pytest.mark.parametrize("where", ["one", "all"])
def test_a_step_that_raises_is_taken_again_and_no_rank_waits(ranks, road, reaction, where):
    first, second = ranks(f"{road}-{reaction}-raises_on_{where}")
    assert all(a.equal(b) for a, b in zip(first.value, second.value, strict=True))
    assert len(first.told + second.told) == 1
    for run in (first, second):
        assert names(run) == ["covariance"]
        assert [event.kind for event in run.report.events] == ["start", "pin" if reaction == "pin" else "fallback"]


@both
def test_a_bare_guard_withdraws_tf32_on_every_rank(ranks, road):
    first, second = ranks(f"{road}-auto")
    assert len(first.told + second.told) == 1
    for run in (first, second):
        assert [(event.step, event.text) for event in run.report.events] == [(0, "policy tf32"), (0, "TF32 withdrawn")]
        assert run.report.state.policy == "fp32"


@both
@pytest.mark.parametrize("reaction", ["auto", "pin", "fallback"])
@pytest.mark.parametrize("where", ["one", "all"])
def test_no_rank_trains_on_a_loss_that_precision_made_nan(ranks, road, reaction, where):
    first, second = ranks(f"{road}-{reaction}-nan_on_{where}")
    assert all(a.equal(b) and a.isfinite().all() for a, b in zip(first.value, second.value, strict=True))
    assert ["The batch is left out of the update." in text for text in first.told + second.told] == [True]
    for run in (first, second):
        assert names(run) == ["nan_if_rounded"]
        assert [event.kind for event in run.report.events] == ["start", "pin" if reaction == "pin" else "fallback"]


def test_all_ranks_follow_one_whose_nan_no_replay_explains(ranks):
    first, second = ranks("trainer-nan_that_one_rank_cannot_replay")
    assert all(a.equal(b) and a.isfinite().all() for a, b in zip(first.value, second.value, strict=True))
    assert ["the loss at step 3 on rank 1 is not finite" in text for text in first.told + second.told] == [True]
    assert [run.report.events[-1].text for run in (first, second)] == ["TF32 withdrawn"] * 2


def test_tensor_parallel_training_is_bit_identical(ranks):
    for run in ranks("tensor_parallel"):
        assert run.is_unchanged
        assert [0 < check.loss_error < 0.05 for check in run.report.checks] == [True] * 4
