"""A report for a terminal or an AssertionError."""

from .._records import Report
from . import summary

_ROWS = 8


def as_text(report: Report) -> str:
    head = [summary.verdict(report), *([summary.EMULATED] if report.emulated else [])]
    changes = [event for event in report.events if event.kind != "start"]
    sections = [
        "\n".join(head),
        report.message.strip(),
        _checks(report),
        _section("Culprits", [f"{culprit.name} ({culprit.file}:{culprit.line})" for culprit in report.culprits]),
        _section("Latest changes of precision", [f"step {event.step}: {event.text}" for event in changes[-_ROWS:]]),
        _section("Skipped", report.skipped),
        _section("Not checked", report.unchecked),
    ]
    return "\n\n".join(filter(None, sections))


def _checks(report: Report) -> str:
    heading, rows = summary.table(summary.notable(report.checks, _ROWS))
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (heading, *rows)]
    return _section(summary.table_title(len(rows), len(report.checks)), lines)


def _section(title: str, lines: list[str]) -> str:
    return "\n  ".join([f"{title}:", *lines]) if lines else ""
