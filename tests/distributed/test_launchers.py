"""DDP by spawn and by fork. The scenes are in launchers.py."""

import pytest

roads = pytest.mark.parametrize("road", ["trainer", "fabric"])
methods = pytest.mark.parametrize("method", ["spawn", "fork"])


@roads
@methods
def test_a_pinned_run_has_the_bits_of_a_marked_one_without_the_shadow(parent, road, method):
    assert parent(f"{road}-{method}").value == parent(f"{road}-fork-unchecked").value


@roads
@methods
def test_the_policy_is_set_in_the_children_and_logged(parent, road, method):
    rows = parent(f"{road}-{method}").rows
    assert {float(row["precision/tf32_active"]) for row in rows} == {1}
    assert float(rows[-1]["precision/pinned"]) == 1


@roads
@methods
def test_the_parent_has_the_report(parent, road, method):
    run = parent(f"{road}-{method}")
    assert [(check.step, check.suspicious) for check in run.report.checks] == [(0, True), (1, False), (2, False)]
    assert [culprit.name for culprit in run.report.culprits] == ["variance_by_moments"]
    assert not run.tf32


@roads
@methods
def test_the_parent_has_the_report_after_raise(parent, road, method):
    run = parent(f"{road}-{method}-raise")
    assert "PrecisionDivergenceError" in run.error
    assert run.report.diverged
    assert run.report.message in run.error
    assert not run.tf32


def test_a_second_launch_adds_to_the_report(parent):
    assert [check.stage for check in parent("trainer-fork-twice").report.checks] == ["train"] * 3 + ["validate"]
