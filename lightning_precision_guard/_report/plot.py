"""A report as a PNG. It avoids pyplot, so it opens no window and leaves the user's backend and figures alone."""

import io
import textwrap
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from .._records import Report
from . import charts, summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# In inches.
_WIDTH, _LEFT, _RIGHT, _LINE, _GAP = 9.0, 0.85, 0.25, 0.165, 0.62
_COLUMNS, _ITEMS, _SOURCE_LINES = 122, 6, 8


def as_png(report: Report) -> bytes:
    matplotlib = require_matplotlib()
    # Names and source text may hold dollar signs, and the user's settings must not hide dark text on a dark ground.
    settings = {key: value for key, value in matplotlib.rcParamsDefault.items() if not key.startswith("backend")}
    buffer = io.BytesIO()
    with matplotlib.rc_context({**settings, "text.parse_math": False, "font.size": 9}):
        as_figure(report).savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def require_matplotlib() -> Any:
    try:
        import matplotlib
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "A PNG needs matplotlib, from the extra 'plot'. In a clone of lightning-precision-guard, run: "
            'pip install ".[plot]". An .html page needs no extra.',
            name="matplotlib",
        ) from error
    return matplotlib


def as_figure(report: Report) -> "Figure":
    from matplotlib.figure import Figure

    drawn, notes = charts.charts(report), _notes(report)
    title = textwrap.wrap(summary.verdict(report), 85)
    heights = [2.2 if chart.tall else 1.15 for chart in drawn]
    head = 0.15 + 0.24 * len(title) + 0.2 * report.emulated
    body = sum(heights) + _GAP * len(drawn) + (0.4 if drawn else 0)
    total = head + body + _LINE * len(notes) + 0.25

    figure = Figure(figsize=(_WIDTH, total))
    margin = 0.2 / _WIDTH
    figure.text(margin, 1 - 0.15 / total, "\n".join(title), size=12, weight="bold", va="top")
    if report.emulated:
        figure.text(margin, 1 - head / total, summary.EMULATED, color="#555555")
    depth = head
    for chart, height in zip(drawn, heights, strict=True):
        depth += _GAP + height
        _draw(
            figure.add_axes((_LEFT / _WIDTH, 1 - depth / total, 1 - (_LEFT + _RIGHT) / _WIDTH, height / total)), chart
        )
    if drawn:
        figure.axes[-1].set_xlabel("step")
    for index, line in enumerate(notes, start=1):
        figure.text(margin, 1 - (head + body + 0.1 + index * _LINE) / total, line, family="monospace", size=8)
    return figure


def _draw(axes: "Axes", chart: charts.Chart) -> None:
    for curve in chart.curves:
        style: dict[str, Any] = {"color": curve.color, "linewidth": curve.weight, "ls": "--" if curve.dashed else "-"}
        axes.plot([], [], label=curve.label, **style)
        for path in curve.paths:
            axes.plot(*_columns(path), **style)
        axes.plot(*_columns(curve.dots), "o", color=curve.color, markersize=1.5 * curve.weight + 1)
        axes.plot(*_columns(curve.non_finite), "x", color=curve.color, markersize=7, markeredgewidth=curve.weight)
    if chart.alarms:
        axes.plot(*_columns(chart.alarms), "o", color=charts.ALARM, markersize=4.5, label="over tolerance")
    for place, mark in chart.changes:
        axes.axvline(place, color="black", linestyle=":", linewidth=1)
        axes.annotate(mark, (place, 1), (0, 2), textcoords="offset points", ha="center", size=8, weight="bold")
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.set_xticks(*_columns(chart.x_ticks))
    axes.set_yticks(*_columns(chart.y_ticks))
    axes.grid(axis="y", alpha=0.3)
    axes.set_title(chart.title, loc="left", size=10, weight="bold", pad=14)
    above = 1 + 0.15 / (axes.bbox.height / axes.figure.dpi)
    axes.legend(loc="lower right", bbox_to_anchor=(1, above), ncols=3, frameon=False, borderaxespad=0, borderpad=0)


def _columns(pairs: list[Any]) -> tuple[list[Any], list[Any]]:
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _notes(report: Report) -> list[str]:
    changes = [f"{mark}: step {event.step}, {event.text}" for mark, event in charts.numbered_events(report) if mark]
    lines = _listed("Change", changes)
    for culprit in report.culprits[:_ITEMS]:
        lines += _wrapped(f"Culprit: {culprit.name} ({PurePath(culprit.file).name}:{culprit.line})")
        lines += [f"{number:>6}  {text}"[:_COLUMNS] for number, text in summary.source_lines(culprit, _SOURCE_LINES)]
    if len(report.culprits) > _ITEMS:
        lines.append(f"... and {len(report.culprits) - _ITEMS} more")
    lines += _listed("Skipped:", report.skipped) + _listed("Not checked:", report.unchecked)
    if report.state:
        lines += _wrapped("State: " + "; ".join(map(" ".join, summary.state_rows(report.state).items())))
    return [line.encode(errors="replace").decode() for line in lines]


def _listed(label: str, items: list[str]) -> list[str]:
    lines = [line for item in items[:_ITEMS] for line in _wrapped(f"{label} {item}")]
    return lines if len(items) <= _ITEMS else [*lines, f"... and {len(items) - _ITEMS} more"]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _COLUMNS, subsequent_indent="  ", max_lines=4, placeholder=" ...")
