"""The geometry of a report's charts, in a unit square, for the page and the plot to draw alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .._records import Check, Event, Report
from . import scales, summary

# Orange and blue stay apart under colour blindness.
_TRAINED, _REFERENCE, _ERROR, _TOLERANCE = "#e69f00", "#0072b2", "#7b52ab", "#777777"
ALARM = "#d1242f"
_MOST_DOTS = 120

Point = tuple[float, float]
_Sample = tuple[Check, float]


@dataclass
class Curve:
    label: str
    color: str
    dashed: bool = False
    weight: float = 1.5
    paths: list[list[Point]] = field(default_factory=list)
    dots: list[Point] = field(default_factory=list)
    non_finite: list[Point] = field(default_factory=list)
    """Where a NaN or an infinity is marked, in a row above the finite values."""


class Chart(NamedTuple):
    title: str
    tall: bool
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    alarms: list[Point]
    """The errors that made a check suspicious."""
    changes: list[tuple[float, str]]
    """The place and the numbers of the changes of precision."""


def numbered_events(report: Report) -> list[tuple[str, Event]]:
    """Each event with its mark on the charts. A start has none."""
    marks = iter(range(1, len(report.events) + 1))
    return [("" if event.kind == "start" else str(next(marks)), event) for event in report.events]


def charts(report: Report) -> list[Chart]:
    """The losses, then each kind of error that was measured."""
    if not report.checks:
        return []
    events = [(mark, event) for mark, event in numbered_events(report) if mark]
    steps = scales.for_steps([check.step for check in report.checks] + [event.step for _, event in events])
    changes = _change_marks([(steps.place(event.step), mark) for mark, event in events])
    found = [_loss_chart(report.checks, steps)]
    found += [_error_chart(report.checks, name, steps) for name in summary.errors(report.checks[0])]
    return [chart._replace(changes=changes) for chart in found if chart]


def _change_marks(changes: list[tuple[float, str]]) -> list[tuple[float, str]]:
    """Every change keeps its line. Labels that would overlap merge into a range, on the first of them."""
    groups: list[list[tuple[float, str]]] = []
    for place, mark in sorted(changes, key=lambda change: change[0]):
        if not groups or place - groups[-1][0][0] > 0.05:
            groups.append([])
        groups[-1].append((place, mark))
    marks = []
    for (place, first), *rest in groups:
        marks += [(place, f"{first}-{rest[-1][1]}" if rest else first), *((other, "") for other, _ in rest)]
    return marks


def _loss_chart(checks: list[Check], steps: scales.Scale) -> Chart | None:
    checks = [check for check in checks if check.loss is not None or check.loss_fp32 is not None]
    checks = [check for check in checks if check.stage == "train"] or checks
    if not checks:
        return None
    trained = [(check, check.loss) for check in checks if check.loss is not None]
    strict = [(check, check.loss_fp32) for check in checks if check.loss_fp32 is not None]
    scale = _scale(scales.for_losses, trained + strict)
    formats = " or ".join(dict.fromkeys(check.format for check in checks))
    curves = [
        _trace(Curve(f"under {formats}", _TRAINED, weight=3.5), trained, steps, scale),
        _trace(Curve("in FP32", _REFERENCE), strict, steps, scale),
    ]
    return Chart(_title("loss", scale), True, curves, steps.ticks, scale.ticks, [], [])


def _error_chart(checks: list[Check], name: str, steps: scales.Scale) -> Chart | None:
    errors: list[_Sample] = []
    bounds: list[_Sample] = []
    over: list[_Sample] = []
    for check in checks:
        error, tolerance = summary.errors(check)[name]
        if error is None:
            continue
        errors.append((check, error))
        if tolerance is not None and math.isfinite(tolerance):
            bounds.append((check, tolerance))
            if check.suspicious and not error <= tolerance:
                over.append((check, error))
    if not errors:
        return None
    scale = _scale(scales.for_errors, errors + bounds)
    curves = [_trace(Curve("error", _ERROR), errors, steps, scale)]
    if bounds:
        stairs = _stairs([(steps.place(check.step), scale.place(value)) for check, value in bounds])
        curves.append(Curve("tolerance", _TOLERANCE, dashed=True, paths=[stairs]))
    alarms = [(steps.place(check.step), scale.place(value)) for check, value in over]
    return Chart(_title(name, scale), False, curves, steps.ticks, scale.ticks, alarms, [])


def _title(name: str, scale: scales.Scale) -> str:
    return name.capitalize() + (f" ({scale.kind})" if scale.kind else "")


def _scale(make: Callable[[list[float]], scales.Scale], samples: list[_Sample]) -> scales.Scale:
    """A scale for the finite values, under a row for the others if there are any."""
    finite = [value for _, value in samples if math.isfinite(value)]
    scale = make(finite)
    if len(finite) == len(samples):
        return scale
    label = ", ".join(sorted({summary.number(abs(value)) for _, value in samples if not math.isfinite(value)}))
    ticks = [(0.8 * place, text) for place, text in scale.ticks if finite]
    return scales.Scale(
        lambda value: 0.8 * scale.place(value) if math.isfinite(value) else 0.92, [*ticks, (0.92, label)], scale.kind
    )


def _trace(curve: Curve, samples: list[_Sample], steps: scales.Scale, scale: scales.Scale) -> Curve:
    """Join the samples of each stage and rank. A path ends at a non-finite value and where the steps start again."""
    open_paths: dict[tuple[str, int], list[Point]] = {}
    for check, value in samples:
        key, point = (check.stage, check.rank), (steps.place(check.step), scale.place(value))
        if not math.isfinite(value):
            curve.non_finite.append(point)
            open_paths.pop(key, None)
        elif key in open_paths and open_paths[key][-1][0] <= point[0]:
            open_paths[key].append(point)
        else:
            open_paths[key] = [point]
            curve.paths.append(open_paths[key])
    curve.dots = [point for path in curve.paths for point in path if len(path) == 1 or len(samples) <= _MOST_DOTS]
    return curve


def _stairs(points: list[Point]) -> list[Point]:
    """A line across the whole chart, which steps where the value changes."""
    points = sorted(points, key=lambda point: point[0])
    path = [(0.0, points[0][1])]
    for x, y in points:
        if y != path[-1][1]:
            path += [(x, path[-1][1]), (x, y)]
    return [*path, (1.0, path[-1][1])]
