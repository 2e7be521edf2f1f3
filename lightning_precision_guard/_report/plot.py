"""A report as a PNG: the verdict, the charts, and notes under them."""

import io
import textwrap
from pathlib import PurePath

from matplotlib.figure import Figure

from .._records import Report
from . import charts, summary

_COLUMNS, _ITEMS, _SOURCE_LINES = 122, 6, 8


def as_png(report: Report) -> bytes:
    buffer = io.BytesIO()
    with charts.own_style():
        as_figure(report).savefig(buffer, format="png", dpi=130, bbox_inches="tight", pad_inches=0.2)
    return buffer.getvalue()


def as_figure(report: Report) -> Figure:
    """Draw the charts with text above and below the figure's edges, which a tight bounding box takes in."""
    figure = charts.draw(report)
    title = textwrap.fill(summary.verdict(report), 85).encode(errors="replace").decode()
    figure.text(0.02, 1 + 0.25 * report.emulated / figure.get_figheight(), title, size=12, weight="bold", va="bottom")
    figure.text(0.02, 1, summary.EMULATED * report.emulated, color="#555555", va="bottom")
    figure.text(0.02, 0, "\n".join(_notes(report)), family="monospace", size=8, va="top", linespacing=1.5)
    return figure


def _notes(report: Report) -> list[str]:
    changes = [f"{mark}: step {event.step}, {event.text}" for mark, event in summary.numbered_events(report) if mark]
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
