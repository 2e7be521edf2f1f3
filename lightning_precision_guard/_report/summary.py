"""The words and figures that the text, the page and the plot share."""

import json
import math
from collections.abc import Mapping, Sequence

from .._records import Check, Culprit, Event, PrecisionState, Report
from .._utils import wording
from .._utils.user_code import is_installed

OPERATIONS = {"matmul": "matmul", "conv": "convolution", "rnn": "RNN"}
_MEASURED = {True: "rounds", False: "exact", None: "could not run"}
ERRORS = ("loss error", "gradient error", "metric error")
EMULATED = "TF32 was emulated, so these figures approximate what a GPU computes."

_NOTHING = "-"


def verdict(report: Report) -> str:
    total, suspicious = len(report.checks), sum(check.suspicious for check in report.checks)
    formats = dict.fromkeys(check.format for check in report.checks if check.suspicious or not suspicious)
    under = f" under {' and '.join(formats)}" if formats else ""
    if report.diverged:
        return f"The result{under} differs from FP32."
    if not total:
        return "Nothing was checked, so this report says nothing about safety."
    if suspicious:
        return f"No divergence was confirmed{under}, but {suspicious} of {count(total, 'check')} went over tolerance."
    return f"No divergence in {count(total, 'check')} of {' and '.join(formats)} against FP32."


def tone(report: Report) -> str:
    """One of "bad", "unsure" and "good"."""
    if report.diverged:
        return "bad"
    return "unsure" if not report.checks or any(check.suspicious for check in report.checks) else "good"


def count(amount: int, noun: str) -> str:
    return f"{amount} {noun}{'' if amount == 1 else 's'}"


def number(value: float | None) -> str:
    if value is None:
        return _NOTHING
    return "NaN" if math.isnan(value) else f"{value:.4g}"


def percent(share: float) -> str:
    return wording.percent(share) if math.isfinite(100 * share) else number(100 * share)


def worst_metric(check: Check) -> tuple[str, float] | None:
    return max((check.metric_errors or {}).items(), key=lambda item: _size(item[1]), default=None)


def errors(check: Check) -> dict[str, tuple[float | None, float | None]]:
    """Each kind of error, with its tolerance."""
    metric = worst_metric(check)
    values = check.loss_error, check.grad_error, metric[1] if metric else None
    tolerances = check.loss_tolerance, check.grad_tolerance, check.metric_tolerance
    return dict(zip(ERRORS, zip(values, tolerances, strict=True), strict=True))


def notable(checks: list[Check], limit: int) -> list[Check]:
    """At most ``limit`` checks, in their order: the first suspicious one, the worst ones and the latest."""
    indices = range(len(checks))
    first = [index for index in indices if checks[index].suspicious][:1]
    worst = sorted(indices, key=lambda index: _severity(checks[index]), reverse=True)[: limit // 3]
    chosen = list(dict.fromkeys([*first, *worst, *reversed(indices)]))[:limit]
    return [checks[index] for index in sorted(chosen)]


def table(checks: list[Check]) -> tuple[list[str], list[list[str]]]:
    """The heading and one row for each check, without the columns that no check fills."""
    rows = [_row(check) for check in checks]
    heading = [name for name in (rows[0] if rows else ()) if any(row[name] not in ("", _NOTHING) for row in rows)]
    return heading, [[row[name] for name in heading] for row in rows]


def table_title(shown: int, total: int) -> str:
    which = "" if shown == total else f", the worst and the latest {shown} of {total}"
    return f"Checks{which} (tolerances in brackets)"


def numbered_events(report: Report) -> list[tuple[str, Event]]:
    """Each event with its mark on the charts. A start has none."""
    marks = iter(range(1, len(report.events) + 1))
    return [("" if event.kind == "start" else str(next(marks)), event) for event in report.events]


def suggested_fix(culprits: list[Culprit], existing: Mapping[str, Sequence[str]] = {}) -> str:
    """Say how to keep the culprits in FP32. ``existing`` has the user's entries for the two ``strict_*`` options."""
    settings = {}
    for kind, option in (("module", "strict_modules"), ("function", "strict_functions")):
        if targets := [culprit.target for culprit in culprits if culprit.kind == kind and culprit.target]:
            settings[option] = json.dumps([*existing.get(option, ()), *targets], ensure_ascii=False)
    code = "pass " + ", ".join(f"{option}={names}" for option, names in settings.items())
    code += "\n  in a config file: " + "  ".join(f"{option}: {names}" for option, names in settings.items())
    if unreachable := [culprit.name for culprit in culprits if not culprit.target]:
        return f"decorate {wording.listed(unreachable)} with @strict_fp32" + (f", and {code}" if settings else "")
    if all(culprit.kind == "function" and not is_installed(culprit.file) for culprit in culprits):
        return f"decorate {'it' if len(culprits) == 1 else 'them'} with @strict_fp32, or {code}"
    return code


def source_lines(culprit: Culprit, limit: int) -> list[tuple[str, str]]:
    """Each line's number and text, with a last one that counts those left out."""
    lines = culprit.source.rstrip().expandtabs(4).split("\n") if culprit.source.strip() else []
    shown = [(str(culprit.line + offset), text) for offset, text in enumerate(lines[:limit])]
    return shown if len(lines) <= limit else [*shown, ("", f"... {count(len(lines) - limit, 'more line')}")]


def probe_results(state: PrecisionState) -> dict[str, str]:
    return {OPERATIONS.get(name, name): _MEASURED[seen] for name, seen in state.measured.items()}


def state_rows(state: PrecisionState) -> dict[str, str]:
    return {
        "device": f"{state.device} ({state.device_name}), {'has' if state.has_tf32 else 'no'} TF32 hardware",
        "torch": state.torch_version,
        "policy": state.policy,
        "flags": ", ".join(f"{name}={value}" for name, value in state.flags.items()),
        "environment": ", ".join(f"{name}={value}" for name, value in state.environment.items()) or "nothing set",
        "probe": ", ".join(map(" ".join, probe_results(state).items())) or "not run",
    }


def describe_state(state: PrecisionState) -> str:
    rows = state_rows(state) | {"probe": describe_measurement(state)}
    return "\n".join(map(": ".join, rows.items()))


def describe_measurement(state: PrecisionState) -> str:
    rounded = [name for name, measured in state.measured.items() if measured]
    if not rounded:
        return "TF32 not measured"
    kind = "TF32 or bfloat16 rounding" if state.policy == "medium" and state.device == "cpu" else "TF32"
    return f"{kind} measured in {wording.listed(rounded)}"


def _size(error: float) -> float:
    return math.inf if math.isnan(error) else error


def _severity(check: Check) -> tuple[bool, float]:
    ratios = [_size(error / (tolerance or 1)) for error, tolerance in errors(check).values() if error is not None]
    return check.suspicious, max(ratios, default=0.0)


def _row(check: Check) -> dict[str, str]:
    row = {"step": str(check.step), "stage": check.stage, "loss": number(check.loss), "FP32": number(check.loss_fp32)}
    for name, (error, tolerance) in errors(check).items():
        bound = "" if tolerance is None else f" ({percent(tolerance)})"
        row[name] = _NOTHING if error is None else percent(error) + bound
    metric = worst_metric(check)
    row["worst metric"] = metric[0] if metric else _NOTHING
    notes = {
        "over tolerance": check.suspicious,
        f"rank {check.rank}": check.rank != 0,
        f"{percent(check.batch_share)} of the batch": check.batch_share < 1,
    }
    row["note"] = ", ".join(note for note, applies in notes.items() if applies)
    return row
