"""The words and figures that the text, the page and the plot share."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

import yaml

from .._utils import wording
from .._utils.user_code import is_installed
from .records import Check, Culprit, Event, Limit, ReportData, Site

ERRORS = ("loss error", "gradient error", "metric error")
EMULATED = "TF32 was emulated, so these figures approximate what a GPU computes."
# The entries of `report.unchecked` that mean that training itself was not compared.
UNCHECKED_LOSS = "the training loss"
UNWATCHED_LOSS = "the loop's training loss, which no function under guard.watch returns"
UNCHECKED_LATE_LOSS = "the training loss of the later steps, whose checks were skipped"
UNEXPLAINED_LOSS = "a training loss that was not finite"
_LOSS_GAPS = {UNCHECKED_LOSS, UNWATCHED_LOSS, UNCHECKED_LATE_LOSS, UNEXPLAINED_LOSS}
UNCHECKED_LOSS_AT = "a training loss whose backward pass is at"  # The line follows.

UNCHECKED_FP8 = "the FP8 of Transformer Engine"
IN_REFERENCE_TOO = "in the FP32 reference"
"""The ending of an entry of ``report.unchecked`` for a kernel that may round in both replays."""

_NOTHING = "-"
_HARMLESS = "harmless rounding"  # Version 1 recorded no reasons.


class ErrorEntry(NamedTuple):
    """One error of a check, and what it was held to."""

    check: Check
    name: str
    error: float
    tolerance: float | None
    """The tolerance, or None if it is unknown: a metric may have its own, and a raised limit is recorded instead."""
    limit: Limit

    @property
    def is_over(self) -> bool:
        return _size(self.error) > self.limit.value

    @property
    def severity(self) -> tuple[float, float]:
        """A sort key: the error as a multiple of its limit, and then the error itself, for those that have no limit."""
        ratio = 0.0 if self.limit.value == math.inf else _size(self.error / (self.limit.value or 1))
        return ratio, _size(self.error)

    @property
    def excuse(self) -> str:
        """The reason why the error passed, or an empty string if it failed or is within its tolerance."""
        if self.is_over:
            return "" if self.check.suspicious else _HARMLESS
        is_within_tolerance = self.tolerance is not None and _size(self.error) <= self.tolerance
        return "" if is_within_tolerance else self.limit.reason


class ListingLine(NamedTuple):
    """A line of a listing. One that stands for lines left out has no number."""

    number: str
    text: str
    at_fault: bool = False


def lacks_loss_check(report: ReportData) -> bool:
    """Return whether some training ran in reduced precision, and its loss was never compared with FP32."""
    return any(gap in _LOSS_GAPS or gap.startswith(UNCHECKED_LOSS_AT) for gap in report.unchecked)


def _has_unchecked_kernel(report: ReportData) -> bool:
    return any(gap.endswith(IN_REFERENCE_TOO) for gap in report.unchecked)


def passes(report: ReportData) -> bool:
    """Return whether the report shows that the run agrees with FP32, as ``--check`` demands."""
    return bool(report.checks) and not report.diverged and not lacks_loss_check(report)


def verdict(report: ReportData) -> str:
    """Return the sentence that sums up a report."""
    total = len(report.checks)
    suspicious = sum(check.suspicious for check in report.checks)
    formats = dict.fromkeys(check.format for check in report.checks if check.suspicious or not suspicious)
    under = f" under {' and '.join(formats)}" if formats else ""
    if report.diverged:
        return f"The result{under} differs from FP32."
    if not total:
        return "Nothing was checked, so this report says nothing about safety."
    if lacks_loss_check(report):
        return "A training loss was never compared with FP32, so this report does not show that training is safe."
    if suspicious:
        over = f"{suspicious} of {count(total, 'check')} went over tolerance"
        return f"No divergence was confirmed{under}: {over}, and further batches did not confirm it."
    if _has_unchecked_kernel(report):
        return f"A kernel was not checked. The code around it agrees with FP32 in {count(total, 'check')}."
    return f"No divergence in {count(total, 'check')} of {' and '.join(formats)} against FP32."


def closing_line(report: ReportData, checks: Mapping[str, int], skips: int, time_share: float) -> str:
    """Say what a run has covered. ``checks`` counts its own by stage, of which the report may keep only a part."""
    if report.diverged:
        found = "the run differed from FP32"
    elif not checks:
        found = "nothing was compared"
    elif lacks_loss_check(report):
        found = "but a training loss was never compared with FP32"
    elif _has_unchecked_kernel(report):
        found = "a kernel was not checked, and the code around it agrees with FP32"
    else:
        found = "no divergence"
    parts = [f"done, {found}"]
    if checks:
        stages = ", ".join(f"{amount} {stage}" for stage, amount in checks.items())
        parts.append(f"{count(sum(checks.values()), 'check')} ({stages}) took {percent(time_share)} of the time")
    if report.unchecked:
        parts.append(f"unchecked: {'; '.join(report.unchecked)}")
    line = "; ".join(parts) + "."
    return f"{line} Skipped: {count(skips, 'check')}." if skips else line


def tone(report: ReportData) -> Literal["bad", "unsure", "good"]:
    """Return how a report is to be shown: as "bad", "unsure" or "good"."""
    if report.diverged:
        return "bad"
    return "good" if passes(report) and not any(check.suspicious for check in report.checks) else "unsure"


def count(amount: int, noun: str) -> str:
    return f"{amount} {noun}{'' if amount == 1 else 's'}"


def number(value: float | None) -> str:
    if value is None:
        return _NOTHING
    return "NaN" if math.isnan(value) else f"{value:.4g}"


def percent(share: float) -> str:
    return wording.percent(share) if math.isfinite(100 * share) else number(100 * share)


def errors(check: Check) -> dict[str, ErrorEntry]:
    """Return an entry for each kind of error that the check has.

    Among the metrics it takes the one that is furthest over its limit, or nearest to it.
    """

    def read(name: str, error: float, tolerance: float | None) -> ErrorEntry:
        limit = check.limits.get(name)
        if limit is None:
            return ErrorEntry(check, name, error, tolerance, Limit(math.inf if tolerance is None else tolerance))
        if limit.reason:
            return ErrorEntry(check, name, error, tolerance if name in own else None, limit)
        return ErrorEntry(check, name, error, limit.value, limit)

    own = {"loss": (check.loss_error, check.loss_tolerance), "gradient": (check.grad_error, check.grad_tolerance)}
    found = {
        f"{name} error": read(name, error, tolerance) for name, (error, tolerance) in own.items() if error is not None
    }
    keys = {f"logged {name}" if name in own else name: error for name, error in (check.metric_errors or {}).items()}
    if metrics := [read(key, error, check.metric_tolerance) for key, error in keys.items()]:
        found["metric error"] = max(metrics, key=lambda metric: metric.severity)
    return found


def excuses(report: ReportData) -> list[str]:
    """Say why each error that the charts mark as excused passed, the largest first."""
    excused = [entry for check in report.checks for entry in errors(check).values() if entry.excuse]
    excused.sort(key=lambda entry: _size(entry.error), reverse=True)
    return [f"step {entry.check.step}, {entry.name} error {percent(entry.error)}: {entry.excuse}" for entry in excused]


def alarm(report: ReportData) -> str:
    """Return the label for a suspicious check."""
    return "over tolerance" if report.diverged else "over tolerance, not confirmed by further batches"


def notable(checks: list[Check], limit: int) -> list[Check]:
    """Return at most ``limit`` checks, in their order: the first suspicious one, the worst ones and the latest."""
    indices = range(len(checks))
    first = [index for index in indices if checks[index].suspicious][:1]
    worst = sorted(indices, key=lambda index: _severity(checks[index]), reverse=True)[: limit // 3]
    chosen = list(dict.fromkeys([*first, *worst, *reversed(indices)]))[:limit]
    return [checks[index] for index in sorted(chosen)]


def table(report: ReportData, checks: list[Check]) -> tuple[list[str], list[list[str]]]:
    """Return the heading and one row for each check, without the columns that no check fills."""
    rows = [_row(check, alarm(report)) for check in checks]
    heading = [name for name in (rows[0] if rows else ()) if any(row[name] not in ("", _NOTHING) for row in rows)]
    return heading, [[row[name] for name in heading] for row in rows]


def table_title(shown: int, total: int) -> str:
    which = "" if shown == total else f", the worst and the latest {shown} of {total}"
    return f"Checks{which} (tolerances in brackets)"


def numbered_events(report: ReportData) -> list[tuple[str, Event]]:
    """Return each event with the number that marks it on the charts. A start event has none."""
    marks = iter(range(1, len(report.events) + 1))
    return [("" if event.kind == "start" else str(next(marks)), event) for event in report.events]


def suggested_fix(culprits: list[Culprit], existing: Mapping[str, Sequence[str]] = {}) -> str:
    """Say how to keep the culprits in FP32. ``existing`` has the user's entries for the two ``strict_*`` options."""
    settings = {}
    for kind, option in (("module", "strict_modules"), ("function", "strict_functions")):
        if targets := [culprit.target for culprit in culprits if culprit.kind == kind and culprit.target]:
            settings[option] = [*existing.get(option, ()), *targets]
    in_python = ", ".join(f"{key}={json.dumps(names, ensure_ascii=False)}" for key, names in settings.items())
    start = " " if len(settings) == 1 else "\n    "
    in_yaml = "".join(f"{start}{key}: {_as_yaml(names)}" for key, names in settings.items())
    code = f"pass {in_python}\n  in a config file:{in_yaml}"
    if unreachable := [culprit.name for culprit in culprits if not culprit.target]:
        decorate = f"decorate {wording.listed(unreachable)} with @strict_fp32"
        return f"{decorate}, and {code}" if settings else decorate
    if all(culprit.kind == "function" and not is_installed(culprit.file) for culprit in culprits):
        return f"decorate {wording.listed([culprit.name for culprit in culprits])} with @strict_fp32, or {code}"
    return code


def describe_site(site: Site, file: str) -> str:
    operation = "a call that leads to the library's line below" if site.operation == "call" else site.operation
    return f"{file}:{site.line}" + (f", {operation}" if operation else "")


def describe_share(report: ReportData) -> str:
    if report.fast_share is None:
        return ""
    share = wording.share_of_work(report.fast_share)
    return f"With the fix in, {share} of the matmul and convolution work stays in reduced precision."


def source_lines(culprit: Culprit, sites: list[Site], limit: int) -> list[ListingLine]:
    """List the culprit's first line, its lines at fault and those nearest to them, ``limit`` in all where they fit."""
    lines = culprit.source.rstrip().expandtabs(4).split("\n") if culprit.source.strip() else []
    texts = dict(enumerate(lines, culprit.line))
    faults = {site.line for site in sites if site.file == culprit.file and site.line in texts}
    nearest = sorted(texts, key=lambda line: min(abs(line - fault) for fault in faults or [culprit.line]))
    shown = {culprit.line, *faults, *[line for line in nearest if line != culprit.line][: limit - 1]}
    listing = []
    for is_shown, group in groupby(texts, shown.__contains__):
        run = [ListingLine(str(line), texts[line], line in faults) for line in group]
        listing += run if is_shown or len(run) == 1 else [ListingLine("", f"... {len(run)} more lines")]
    return listing


def _size(error: float) -> float:
    """Return an error in a form that can be compared, in which NaN counts as infinite."""
    return math.inf if math.isnan(error) else error


def _as_yaml(names: list[str]) -> str:
    """Format names as a YAML list on one line.

    JSON will not do: YAML refuses or folds some characters that JSON leaves as they are.
    """
    style: dict[str, Any] = {"default_style": '"', "default_flow_style": True, "allow_unicode": True, "width": math.inf}
    text: str = yaml.safe_dump(list(map(str, names)), **style)
    return text.strip()


def _severity(check: Check) -> tuple[bool, tuple[float, float]]:
    return check.suspicious, max((entry.severity for entry in errors(check).values()), default=(0.0, 0.0))


def _cell(entry: ErrorEntry) -> str:
    """Return an error, with its tolerance or else its limit in brackets."""
    error = percent(entry.error)
    if entry.tolerance == math.inf:
        return f"{error} (off)"
    if entry.tolerance is not None:
        return f"{error} ({percent(entry.tolerance)})"
    if entry.limit.value < math.inf:
        return f"{error} (limit {percent(entry.limit.value)})"
    return error


def _row(check: Check, alarm: str) -> dict[str, str]:
    row = {"step": str(check.step), "stage": check.stage, "loss": number(check.loss), "FP32": number(check.loss_fp32)}
    entries = errors(check)
    row |= {name: _cell(entries[name]) if name in entries else _NOTHING for name in ERRORS}
    row["worst metric"] = entries["metric error"].name if "metric error" in entries else _NOTHING
    notes = {
        alarm: check.suspicious,
        f"rank {check.rank}": check.rank != 0,
        f"{percent(check.batch_share)} of the batch": check.batch_share < 1,
    }
    passed = [f"{entry.name} passed: {entry.excuse}" for entry in entries.values() if entry.excuse]
    remarks = ", ".join(note for note, applies in notes.items() if applies)
    row["note"] = "; ".join(filter(None, [remarks, *passed]))
    return row
