"""One report and one summary for all the runs of a program."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from ..._options import Options
from ..._report import summary
from ..._report.records import WHOLE_MODEL, portable
from ..._report.report import Report
from ..._report.run_result import RunResult
from ..._utils.user_code import is_installed, short_path
from ..._utils.wording import listed
from .. import VARIABLE

_T = TypeVar("_T")
_RUNS = {
    "train": "fit",
    "validate": "validation",
    "test": "test",
    "predict": "prediction",
    "loop": "Fabric loop",
    "watched loop": "loop",
}


def merge(records: list[RunResult]) -> Report:
    """Merge the reports of all runs into one. Where several kinds of model ran, each pin names the one it is for."""
    counted = _counted(records)
    reports = [record.report for record in counted]
    faulty = [record.report for record in records if record.report.diverged]
    is_one_model = len({record.model for record in records} - {None}) <= 1
    pins = [
        pin if is_one_model else replace(pin, model=record.model) for record in records for pin in record.report.pins
    ]
    shares = [report.fast_share for report in faulty if report.fast_share is not None]
    return Report(
        diverged=bool(faulty),
        checks=[check for report in reports for check in report.checks],
        skipped=_each_once(report.skipped for report in reports),
        culprits=_each_once(report.culprits for report in faulty),
        message="\n".join(dict.fromkeys(filter(None, (report.message for report in faulty)))),
        events=[event for report in reports for event in report.events],
        state=reports[0].state if reports else None,
        emulated=any(report.emulated for report in reports),
        unchecked=_each_once(report.unchecked for report in reports),
        sites=list({(site.file, site.line): site for report in faulty for site in report.sites}.values()),
        fast_share=min(shares, default=None),
        pins=portable(pins),
    )


def _counted(records: list[RunResult]) -> list[RunResult]:
    """Return the records of the lowest rank, and those of any other that has found a divergence alone.

    Ranks make their checks together, so one stands for all.
    """
    first = min((record.rank for record in records), default=0)
    own = [record for record in records if record.rank == first]
    if any(record.report.diverged for record in own):
        return own
    return own + [record for record in records if record.report.diverged]


def _each_once(lists: Iterable[list[_T]]) -> list[_T]:
    return list(dict.fromkeys(item for items in lists for item in items))


def describe(records: list[RunResult], report: Report, options: Options, path: str | None, has_watch: bool) -> str:
    """Return the summary of the ``report`` that :func:`merge` gave and that is saved at ``path``."""
    if has_watch:  # A result does not say whether its loop had a Fabric.
        records = [replace(record, kind="watched loop") if record.kind == "loop" else record for record in records]
    pins_file = path if path and report.pins and path.lower().endswith(".json") else None
    counted = _counted(records)
    runs = Counter(record.kind for record in counted if record.rank == counted[0].rank)
    checks = sum((Counter(record.counts) for record in counted), Counter[str]())
    stages = ", ".join(f"{amount} {stage}" for stage, amount in checks.items())
    lines = {
        "runs": listed([summary.count(runs[kind], name) for kind, name in _RUNS.items() if runs[kind]] or ["none"]),
        "checks": f"{checks.total()} ({stages})"
        if checks
        else f"none, as {_why_no_checks(records, report, has_watch)}",
        "diverged": _which_runs(records, lambda record: record.report.diverged),
        "loss unchecked": _which_runs(records, lambda record: summary.lacks_loss_check(record.report)),
        "TF32 withdrawn": _withdrawals(records),
        "kept in FP32": ", ".join(_each_once(record.in_force for record in records)),
        "skipped": "; ".join(report.skipped),
        "unchecked": "; ".join(report.unchecked),
        "not tried": _untried(report, options),
        "cause": _cause(report),
        "fix": _fix(records, report, options, pins_file),
        "report": path,
        "at inference": pins_file and f"apply_pins(model, {json.dumps(pins_file, ensure_ascii=False)})",
    }
    told = (f"{name}: {text}" for name, text in lines.items() if text)
    return "\n  ".join([f"precision-guard: {summary.verdict(report)}", *told])


def _which_runs(records: list[RunResult], is_meant: Callable[[RunResult], bool]) -> str:
    """Count and name some runs, as in "2 of 5 fits: fit 1 (Net), fit 4 (Net)". A lone run needs no name."""
    totals = Counter[tuple[int, str]]()
    found: dict[str, dict[int, RunResult]] = {}
    for record in sorted(records, key=lambda record: record.rank):
        totals[record.rank, record.kind] += 1
        if is_meant(record):
            found.setdefault(record.kind, {}).setdefault(totals[record.rank, record.kind], record)
    if len(records) == len({record.rank for record in records}):
        return ""
    parts = []
    for kind, by_number in found.items():
        total = max(amount for (_, counted_kind), amount in totals.items() if counted_kind == kind)
        names = (_name_of(by_number[number], number) for number in sorted(by_number))
        parts.append(f"{len(by_number)} of {summary.count(total, _RUNS[kind])}: {', '.join(names)}")
    return "; ".join(parts)


def _name_of(record: RunResult, number: int) -> str:
    details = ", ".join(filter(None, (record.model, record.report_path)))
    return f"{_RUNS[record.kind]} {number} ({details})" if details else f"{_RUNS[record.kind]} {number}"


def _withdrawals(records: list[RunResult]) -> str:
    if not any(record.withdrew_tf32 for record in records):
        return ""
    return _which_runs(records, lambda record: record.withdrew_tf32) or "for the rest of the run"


def _why_no_checks(records: list[RunResult], report: Report, has_watch: bool) -> str:
    if not records and has_watch:
        return "the guard saw no call of a watched function"
    if not records:
        return "no Trainer or Fabric ran with a guard"
    if all(WHOLE_MODEL.name in record.in_force for record in records):
        return "everything ran in FP32"
    if report.state and not (report.state.has_tf32 or report.emulated or report.skipped):
        return "this device has no TF32. --policy tf32 --emulate shows what a GPU would do"
    return "no step was replayed in reduced precision"


def _untried(report: Report, options: Options) -> str:
    """Return a note if the program left TF32 off for matmuls.

    That is torch's default, so a clean result may say little about turning TF32 on.
    """
    state = report.state
    could_use_tf32 = state is not None and (state.has_tf32 or report.emulated)
    leaves_it_off = state is not None and not state.tf32_matmul
    if options.policy.matmul == "inherit" and could_use_tf32 and leaves_it_off:
        return "TF32 in matmuls, which the program leaves off. --policy tf32 tries it"
    return ""


def _cause(report: Report) -> str:
    places = (f"{summary.describe_site(site, short_path(site.file))}\n      {site.source}" for site in report.sites)
    return "\n    and ".join(place.rstrip() for place in places)


def _fix(records: list[RunResult], report: Report, options: Options, pins_file: str | None) -> str:
    """Describe the fix: marks for everything that pins cure, and each warning's own advice for the rest."""
    faulty = [record.report for record in records if record.report.diverged]
    beyond_pins = [one for one in faulty if not one.pins or WHOLE_MODEL in one.pins]
    advice = [fix for one in beyond_pins for fix in re.findall(r"^  fix: (.*)", one.message, re.M)]
    parts = list(dict.fromkeys(advice))
    if len(beyond_pins) < len(faulty):
        by_pins = [f"set {VARIABLE}=pins={pins_file}"] if pins_file else []
        alternatives = [*_marks(report, "".join(one.message for one in faulty), options), *by_pins] or [
            "pass --on-divergence pin"
        ]
        parts.insert(0, "\n  or: ".join(alternatives))
    return "\n  and: ".join(parts)


def _marks(report: Report, warnings: str, options: Options) -> list[str]:
    """Return the edit and the marks for the whole program, as far as the warnings have found that they cure."""
    advice = []
    own_files = {short_path(site.file) for site in report.sites if not is_installed(site.file)}
    are_whole_lines = all(pin.statement and pin.scope.file in own_files and not pin.spared_calls for pin in report.pins)
    if report.pins and are_whole_lines and "under `with strict_fp32():`" in warnings:
        advice.append(f"put {listed([*dict.fromkeys(pin.name for pin in report.pins)])} under `with strict_fp32():`")
    offers = [f'"{culprit.target}"' if culprit.target else "with @strict_fp32" for culprit in report.culprits]
    if offers and all(offer in warnings for offer in offers):
        advice.append(summary.suggested_fix(report.culprits, vars(options)))
    return advice
