"""A report's charts as SVG or PNG, drawn without pyplot, so that the user's backend and figures stay as they are."""

import io
import math
import re
import textwrap
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .._utils.user_code import short_path
from . import summary
from .precision_state import state_rows
from .records import Check, ReportData
from .summary import ListingLine

# Orange and blue stay apart under colour blindness. All of these show on a white and on a dark background.
_TRAINED = "#e69f00"
_REFERENCE = "#0a7cc1"
_ERROR = "#9467bd"
_ALARM = "#d1242f"
_GREY = "#888888"
_EXCUSED = "#2da44e"
_HIGHLIGHT = "#ffeb99"
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,  # Names and source text may hold dollar signs.
    "svg.fonttype": "none",  # Text stays text, which the page colours.
    "axes.edgecolor": _GREY,
    "legend.frameon": False,
}
_RC_LOCK = threading.RLock()
_MOST_DOTS = 120
# The limits on the notes under a PNG's charts.
_COLUMNS = 122
_ITEMS = 6
_SOURCE_LINES = 10

_Samples = list[tuple[Check, float]]
_Position = Callable[[float], float]


@contextmanager
def _own_style(**more: Any) -> Iterator[None]:
    """Apply the charts' style in place of the user's rcParams for the block.

    rcParams are global, so a lock keeps two threads from restoring each other's.
    """
    with _RC_LOCK, style.context(["default", _STYLE, more]):
        yield


def as_svg(report: ReportData, salt: str) -> str:
    """Render the charts as one element for inline use. Its ids depend on ``salt``."""
    buffer = io.StringIO()
    with _own_style(**{"svg.hashsalt": salt}):
        if not (figure := draw(report)).axes:
            return ""
        figure.savefig(buffer, format="svg", transparent=True)
    # The style sheet is removed, as it would apply to the whole page. So are the groups' ids, which are the same in
    # every figure.
    body = re.sub(r'<style.*?</style>|(?<=<g) id="\w[\w.]*"', "", buffer.getvalue().partition("</metadata>")[2])
    width, height = 72 * figure.get_size_inches()
    return f'<svg viewBox="0 0 {width:g} {height:g}" role="img" aria-label="Losses and errors, by step">{body}'


def as_png(report: ReportData) -> bytes:
    buffer = io.BytesIO()
    with _own_style():
        as_figure(report).savefig(buffer, format="png", dpi=130, bbox_inches="tight", pad_inches=0.2)
    return buffer.getvalue()


def as_figure(report: ReportData) -> Figure:
    """Draw the charts with text above and below the figure's edges, which a tight bounding box takes in."""
    figure = draw(report)
    title = textwrap.fill(summary.verdict(report), 85).encode(errors="replace").decode()
    subtitle = summary.EMULATED if report.emulated else ""
    subtitle_height = 0.25 / figure.get_figheight() if subtitle else 0.0
    figure.text(0.02, 1 + subtitle_height, title, size=12, weight="bold", va="bottom")
    figure.text(0.02, 1, subtitle, color="#555555", va="bottom")
    for row, line in enumerate(_notes(report), 1):
        text = f"{line.number:>6}  {line.text}" if line.number else line.text
        text = text[:_COLUMNS].encode(errors="replace").decode()
        box = {"facecolor": _HIGHLIGHT, "edgecolor": "none", "pad": 1.5} if line.at_fault else None
        figure.text(0.02, -row / 6 / figure.get_figheight(), text, family="monospace", size=8, bbox=box)
    return figure


def _notes(report: ReportData) -> list[ListingLine]:
    changes = [f"{mark}: step {event.step}, {event.text}" for mark, event in summary.numbered_events(report) if mark]
    lines = _listed("Excused:", summary.excuses(report)) + _listed("Change", changes)
    for site in report.sites[:_ITEMS]:
        lines += _wrapped(f"At fault: {summary.describe_site(site, short_path(site.file))}")
        lines += [
            ListingLine(str(site.line), text, True) for text in textwrap.wrap(site.source, _COLUMNS - 8, max_lines=4)
        ]
        if site.reason:
            lines += _wrapped(f"  {site.reason}")
    lines += _more(report.sites)
    lines += _wrapped(summary.describe_share(report))
    for culprit in report.culprits[:_ITEMS]:
        lines += _wrapped(f"Culprit: {culprit.name} ({PurePath(culprit.file).name}:{culprit.line})")
        listing = summary.source_lines(culprit, report.sites, _SOURCE_LINES)
        lines += [line._replace(number=line.number or " ") for line in listing]
    lines += _more(report.culprits)
    lines += _listed("Skipped:", report.skipped)
    lines += _listed("Not checked:", report.unchecked)
    if report.state:
        rows = [f"{name} {text}" for name, text in state_rows(report.state).items()]
        lines += _wrapped(f"State: {'; '.join(rows)}")
    return lines


def _listed(label: str, items: list[str]) -> list[ListingLine]:
    return [line for item in items[:_ITEMS] for line in _wrapped(f"{label} {item}")] + _more(items)


def _more(items: list[Any]) -> list[ListingLine]:
    return _wrapped(f"... and {len(items) - _ITEMS} more") if len(items) > _ITEMS else []


def _wrapped(text: str) -> list[ListingLine]:
    lines = textwrap.wrap(text, _COLUMNS, subsequent_indent="  ", max_lines=4, placeholder=" ...")
    return [ListingLine("", line) for line in lines]


def draw(report: ReportData) -> Figure:
    """Draw the losses, then each kind of error that was measured."""
    losses = [check for check in report.checks if check.loss is not None or check.loss_fp32 is not None]
    names = [name for name in summary.ERRORS if any(name in summary.errors(check) for check in report.checks)]
    charted = ["loss", *names] if losses else names
    heights = [2.2 if name == "loss" else 1.15 for name in charted]
    figure = Figure(figsize=(9, sum(heights) + 0.65 * len(heights) + 0.25))
    if not heights:
        return figure
    inch = 1 / figure.get_figheight()
    grid = {"left": 0.095, "right": 0.98, "top": 1 - 0.45 * inch, "bottom": 0.45 * inch}
    grid["hspace"] = 0.65 * len(heights) / sum(heights)
    column = figure.subplots(len(heights), squeeze=False, height_ratios=heights, gridspec_kw=grid)[:, 0]
    changes = sorted((event.step, int(mark)) for mark, event in summary.numbered_events(report) if mark)
    steps = [check.step for check in report.checks] + [step for step, _ in changes]
    margin = max(0.5, 0.025 * (max(steps) - min(steps)), 1e-9 * abs(steps[0]))
    for axes, name in zip(column, charted, strict=True):
        axes.set_xlim(min(steps) - margin, max(steps) + margin)
        axes.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.tick_params(color=_GREY)
        axes.grid(axis="y", color=_GREY, alpha=0.25)
        if name == "loss":
            _draw_losses(axes, [check for check in losses if check.stage == "train"] or losses)
        else:
            _draw_errors(axes, report, name)
        _draw_changes(axes, changes)
        axes.legend(
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=5,
            borderaxespad=1.3,
            borderpad=0,
            columnspacing=1.2,
            handletextpad=0.4,
        )
    column[-1].set_xlabel("step")
    return figure


def _draw_losses(axes: Axes, checks: list[Check]) -> None:
    trained = [(check, check.loss) for check in checks if check.loss is not None]
    strict = [(check, check.loss_fp32) for check in checks if check.loss_fp32 is not None]
    values = [value for _, value in trained + strict]
    sizes = sorted(abs(value) for value in values if value and math.isfinite(value)) or [1.0]
    small = sizes[len(sizes) // 10]
    is_wide = sizes[-1] > 1e3 * small or not 1e-100 < sizes[-1] < 1e100
    position = _set_y_axis(axes, "Loss", values, "{:.5g}".format, small if is_wide else None, rows=5)
    formats = " or ".join(dict.fromkeys(check.format for check in checks)).encode(errors="replace").decode()
    _draw_curve(axes, trained, position, f"under {formats}", _TRAINED, width=3.5)
    _draw_curve(axes, strict, position, "in FP32", _REFERENCE)


def _draw_errors(axes: Axes, report: ReportData, name: str) -> None:
    entries = [found[name] for found in map(summary.errors, report.checks) if name in found]
    tolerances = []
    raised = []
    for entry in entries:
        if entry.tolerance is not None and math.isfinite(entry.tolerance):
            tolerances.append((entry.check.step, entry.tolerance))
        if entry.limit.reason and math.isfinite(entry.limit.value):
            raised.append((entry.check.step, entry.limit.value))
    values = [entry.error for entry in entries] + [value for _, value in tolerances + raised]
    smallest = min((abs(value) for value in values if value and math.isfinite(value)), default=1.0)
    position = _set_y_axis(axes, name.capitalize(), values, summary.percent, smallest, rows=3)
    _draw_curve(axes, [(entry.check, entry.error) for entry in entries], position, "error", _ERROR)
    if tolerances:
        steps, limits = zip(*sorted((step, position(value)) for step, value in tolerances), strict=True)
        left, right = axes.get_xlim()
        axes.step([left, *steps[1:], right], [*limits, limits[-1]], "--", where="post", color=_GREY, label="tolerance")

    def mark(points: list[tuple[int, float]], marker: str, label: str, **look: Any) -> None:
        if points:
            axes.plot([step for step, _ in points], [position(y) for _, y in points], marker, label=label, **look)

    excused = [(entry.check.step, entry.error) for entry in entries if entry.excuse]
    over = [(entry.check.step, entry.error) for entry in entries if entry.is_over and entry.check.suspicious]
    mark(raised, "_", "raised limit", color=_EXCUSED, markersize=9, markeredgewidth=1.5)
    mark(excused, "o", "excused", color=_EXCUSED, markersize=7, fillstyle="none")
    mark(over, "o", "over tolerance" if report.diverged else "not confirmed", color=_ALARM, markersize=4.5)


def _set_y_axis(
    axes: Axes, title: str, values: list[float], label: Callable[[float], str], log_from: float | None, rows: int
) -> _Position:
    """Label the y axis, with a row at the top for NaN and infinity, and return the map from a value to its y."""
    finite = [value for value in values if math.isfinite(value)]
    low = min(finite, default=0.0)
    high = max(finite, default=0.0)
    position: _Position = float
    if log_from is None:
        # Curves that agree to float32's last digits would otherwise be pulled apart over the whole height.
        slack = max(0.0, 0.01 * (max(-low, high) or 100.0) - (high - low)) / 2
        ticks = {y: y for y in MaxNLocator(rows, steps=[1, 2, 5, 10]).tick_values(low - slack, high + slack)}
    else:
        position, ticks = _symlog(low, high, log_from, rows)
        title += " (signed log scale)" if low < 0 else " (log scale)"
    labels = {y: label(value) if value else "0" for y, value in ticks.items() if finite and abs(value) < 1e306}
    bottom = min(ticks)
    top = max(ticks)
    if others := {summary.number(abs(value)) for value in values if not math.isfinite(value)}:
        top += (top - bottom) / rows
        labels[top] = ", ".join(sorted(others))
    axes.set_yticks(list(labels), list(labels.values()))
    axes.set_ylim(bottom - 0.08 * (top - bottom), top + 0.08 * (top - bottom))
    axes.set_title(title, loc="left", size=10, weight="bold", pad=14)
    return lambda value: position(value) if math.isfinite(value) else top


def _symlog(low: float, high: float, small: float, rows: int) -> tuple[_Position, dict[float, float]]:
    """Return a map that is logarithmic beyond the decade of ``small``, and the value at each tick.

    matplotlib's own "symlog" scale overflows near the ends of float64's range.
    """
    first = max(-300, math.floor(math.log10(small)))
    decades = sum(math.log10(end) - first for end in (-low, high) if end > small)
    per_row = max(1, math.ceil(decades / rows))

    def position(value: float) -> float:
        beyond = math.log10(abs(value)) - first if value else -math.inf
        return math.copysign(1 + beyond / per_row if beyond > 0 else 10**beyond, value)

    def value_at(y: int) -> float:
        exponent = first + (abs(y) - 1) * per_row
        return math.copysign(float(f"1e{exponent}"), y) if y else 0

    start = math.floor(position(low))
    end = max(math.ceil(position(high)), start + 1)
    return position, {y: value_at(y) for y in range(start, end + 1)}


def _draw_curve(axes: Axes, samples: _Samples, position: _Position, label: str, color: str, width: float = 1.5) -> None:
    """Join the samples of each stage and rank. A line ends at a non-finite value and where the steps start again."""
    lines: list[list[tuple[int, float]]] = []
    latest: dict[tuple[str, int], list[tuple[int, float]]] = {}
    for check, value in samples:
        key = check.stage, check.rank
        line = latest.pop(key, [])
        if math.isfinite(value):
            if line:
                last_step, _ = line[-1]
                if check.step < last_step:
                    line = []
            if not line:
                lines.append(line)
            line.append((check.step, position(value)))
            latest[key] = line
    axes.plot([], [], color=color, linewidth=width, label=label)
    for line in lines:
        marker = "o-" if len(line) == 1 or len(samples) <= _MOST_DOTS else "-"
        axes.plot(*zip(*line, strict=True), marker, color=color, linewidth=width, markersize=1.5 * width + 1)
    if crosses := [(check.step, position(value)) for check, value in samples if not math.isfinite(value)]:
        axes.plot(*zip(*crosses, strict=True), "x", color=color, markersize=7, markeredgewidth=width)


def _draw_changes(axes: Axes, changes: list[tuple[int, int]]) -> None:
    """Draw a numbered line for each change of precision. Numbers that would overlap merge into a range."""
    left, right = axes.get_xlim()
    groups: dict[int, list[int]] = {}
    for step, mark in changes:
        start = max(groups, default=step)
        groups.setdefault(start if step - start <= 0.05 * (right - left) else step, []).append(mark)
    across = axes.get_xaxis_transform()
    axes.vlines([step for step, _ in changes], 0, 1, transform=across, color=_GREY, linestyle=":", linewidth=1.2)
    for step, (first, *rest) in groups.items():
        text = f"{first}-{rest[-1]}" if rest else str(first)
        axes.text(step, 1.01, text, transform=across, ha="center", va="bottom", size=8, weight="bold")
