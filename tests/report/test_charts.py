import math

from hypothesis import example, given
from hypothesis import strategies as st

from lightning_precision_guard import Check, Report
from lightning_precision_guard._records import Event
from lightning_precision_guard._report.charts import charts

numbers = st.none() | st.floats()
checks = st.builds(
    Check,
    step=st.integers(0, 10**12),
    stage=st.sampled_from(["train", "validate"]),
    loss=numbers,
    loss_fp32=numbers,
    grad_error=numbers,
    grad_tolerance=numbers,
    suspicious=st.booleans(),
)


@given(st.lists(checks, max_size=5))
@example([Check(0, "train", 1.7e308, -1.7e308, 1.7e308), Check(1, "train", 5e-324, 0.0, 5e-324)])
@example([Check(0, "train", 5e-324, 5e-324, 0.0)])
@example([Check(0, "train", 0.0, 0.0, 0.0)])
def test_any_numbers_land_inside_the_chart(checks):
    for chart in charts(Report(checks=checks)):
        points = [point for curve in chart.curves for path in (*curve.paths, curve.non_finite) for point in path]
        places = [place for point in points + chart.alarms for place in point]
        assert points
        assert chart.x_ticks
        assert chart.y_ticks
        assert all(0 <= place <= 1 for place in places + [place for place, _ in chart.x_ticks + chart.y_ticks])


def test_a_huge_loss_does_not_hide_the_first_departure(report):
    loss = charts(report)[0]
    trained, strict = (curve.paths[0] for curve in loss.curves)
    assert loss.title == "Loss (signed log scale)"
    assert strict[3][1] - trained[3][1] > 0.03  # -2.61 and -41.7, beside -1e18
    assert loss.y_ticks[-2][1] == "-1"


def test_a_nan_breaks_the_curve_and_is_marked_in_a_row_of_its_own():
    losses = [1.0, 2.0, math.nan, 3.0]
    (chart,) = charts(Report(checks=[Check(step, "train", loss) for step, loss in enumerate(losses)]))
    curve = chart.curves[0]
    assert [len(path) for path in curve.paths] == [2, 1]
    assert chart.y_ticks[-1] == (curve.non_finite[0][1], "NaN")


def test_errors_over_the_tolerance_lie_above_its_line_and_zero_lies_at_its_tick(report):
    chart = charts(report)[2]
    error, tolerance = chart.curves
    assert len(chart.alarms) == 4
    assert all(y > tolerance.paths[0][0][1] for _, y in chart.alarms)
    assert chart.y_ticks[0] == (error.paths[0][0][1], "0")


def test_ranks_and_restarts_are_not_joined():
    checks = [Check(step, "train", 1.0, rank=rank) for step, rank in [(0, 0), (0, 1), (5, 0), (5, 1), (0, 0)]]
    assert [len(path) for path in charts(Report(checks=checks))[0].curves[0].paths] == [2, 2, 1]


def test_changes_are_numbered_and_close_ones_share_a_label(report):
    report.events.append(Event(500, "fallback", "after the last check"))
    changes = charts(report)[0].changes
    assert [label for _, label in changes] == ["1-3", "", "", "4"]
    assert changes[-1][0] < 1
