"""DDP by spawn and by fork. The scenes are in launchers.py."""

import pytest

roads = pytest.mark.parametrize("road", ["trainer", "fabric"])
methods = pytest.mark.parametrize("method", ["spawn", "fork"])


@roads
@methods
def test_the_parent_has_the_report_and_training_is_bit_identical(parent, road, method):
    run = parent(f"{road}-{method}")
    assert run.value == parent(f"{road}-fork-unchecked").value
    assert [(check.step, check.rank) for check in run.report.checks] == [(0, 1), (1, 1), (2, 1)]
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
