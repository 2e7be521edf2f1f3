import io
import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lightning_precision_guard import Check, Limit, Report
from lightning_precision_guard._report.charts import draw
from lightning_precision_guard._report.records import Event

numbers = st.none() | st.floats()
checks = st.builds(
    Check,
    step=st.integers(0, 2**63 - 1),
    stage=st.sampled_from(["train", "validate"]),
    loss=numbers,
    loss_fp32=numbers,
    grad_error=numbers,
    grad_tolerance=numbers,
    suspicious=st.booleans(),
    limits=st.dictionaries(st.just("gradient"), st.builds(Limit, st.floats(), st.sampled_from(["", "noise"]))),
)


def lines(axes, label):
    """The points of each line that has the colour of this entry of the legend."""
    (color,) = [line.get_color() for line in axes.lines if line.get_label() == label]
    return [line.get_xydata().tolist() for line in axes.lines if line.get_color() == color and len(line.get_xdata())]


def ticks(axes):
    return {label.get_text(): label.get_position()[1] for label in axes.get_yticklabels()}


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@settings(deadline=None, max_examples=60)
@given(st.lists(checks, max_size=5))
@example([Check(0, "train", 1.7e308, -1.7e308, 1.7e308), Check(1, "train", 5e-324, 0.0, 5e-324)])
@example([Check(0, "train", 5e-324, 5e-324, 0.0)])
@example([Check(0, "train", 0.0, 0.0, 0.0)])
@example([Check(0, "train", math.nan, math.inf, math.inf)])
def test_any_numbers_land_inside_the_chart(checks):
    figure = draw(Report(checks=checks))
    figure.savefig(io.BytesIO(), format="svg")
    assert figure.axes or all(check.loss is None for check in checks)
    for axes in figure.axes:
        (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
        points = [point for line in axes.lines for point in line.get_xydata()]
        assert points
        assert len(ticks(axes)) == len(axes.get_yticks()) > 0
        assert all(left <= x <= right and bottom < y < top for x, y in points)


def test_a_huge_loss_does_not_hide_the_first_departure(report):
    axes = draw(report).axes[0]
    trained, strict = lines(axes, "under TF32")[0], lines(axes, "in FP32")[0]
    bottom, top = axes.get_ylim()
    assert axes.get_title("left") == "Loss (signed log scale)"
    assert strict[3][1] - trained[3][1] > 0.03 * (top - bottom)  # -2.61 and -41.7, beside -1e18
    assert ticks(axes)["-1e+20"] < trained[4][1] < ticks(axes)["-1e+16"]


def test_a_nan_breaks_the_curve_and_is_marked_in_a_row_of_its_own():
    losses = [1.0, 2.0, math.nan, 3.0]
    (axes,) = draw(Report(checks=[Check(step, "train", loss) for step, loss in enumerate(losses)])).axes
    assert lines(axes, "under TF32") == [[[0, 1], [1, 2]], [[3, 3]], [[2, ticks(axes)["NaN"]]]]
    assert ticks(axes)["NaN"] > 3


def test_errors_over_the_tolerance_lie_above_its_line_and_zero_lies_at_its_tick(report):
    axes = draw(report).axes[2]
    (alarms,), (tolerance,) = lines(axes, "over tolerance"), lines(axes, "tolerance")
    assert len(alarms) == 4
    assert all(y > tolerance[0][1] for _, y in alarms)
    assert lines(axes, "error")[0][0][1] == ticks(axes)["0"]


def test_excused_and_unconfirmed_errors_are_told_apart(located):
    located.diverged = False
    handles, labels = draw(located).axes[2].get_legend_handles_labels()
    steps = {label: list(handle.get_xdata()) for handle, label in zip(handles[2:], labels[2:], strict=True)}
    assert steps == {"raised limit": [8], "excused": [8, 16], "not confirmed": [32]}


def test_ranks_and_restarts_are_not_joined():
    checks = [Check(step, "train", 1.0, rank=rank) for step, rank in [(0, 0), (0, 1), (5, 0), (5, 1), (0, 0)]]
    assert [len(line) for line in lines(draw(Report(checks=checks)).axes[0], "under TF32")] == [2, 2, 1]


def test_a_full_history_is_one_line_without_dots():
    (axes,) = draw(Report(checks=[Check(step, "train", 1 / (1 + step)) for step in range(512)])).axes
    assert [len(line) for line in lines(axes, "under TF32")] == [512]
    assert {line.get_marker() for line in axes.lines} == {"None"}


def test_changes_are_numbered_and_close_ones_share_a_label(report):
    report.events.append(Event(500, "fallback", "after the last check"))
    axes = draw(report).axes[0]
    assert [text.get_text() for text in axes.texts] == ["1-3", "4"]
    assert [line[0][0] for line in axes.collections[0].get_segments()] == [44, 45, 60, 500]
    assert axes.get_xlim()[1] > 500
