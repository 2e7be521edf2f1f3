"""A report for a terminal or an AssertionError."""

from . import summary
from .records import ReportData, Site

_ROWS = 8


def as_text(report: ReportData) -> str:
    """Render a report as plain text, without the sections that would be empty."""
    head = [summary.verdict(report)]
    if report.emulated:
        head.append(summary.EMULATED)
    changes = [event for event in report.events if event.kind != "start"]
    sections = [
        "\n".join(head),
        report.message.strip(),
        _checks(report),
        _section("Lines at fault", [line for site in report.sites for line in _site(site)]),
        _section("Culprits", [f"{culprit.name} ({culprit.file}:{culprit.line})" for culprit in report.culprits]),
        summary.describe_share(report),
        _section("Latest changes of precision", [f"step {event.step}: {event.text}" for event in changes[-_ROWS:]]),
        _section("Skipped", report.skipped),
        _section("Not checked", report.unchecked),
    ]
    return "\n\n".join(filter(None, sections))


def _checks(report: ReportData) -> str:
    heading, rows = summary.table(report, summary.notable(report.checks, _ROWS))
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (heading, *rows)]
    return _section(summary.table_title(len(rows), len(report.checks)), lines)


def _site(site: Site) -> list[str]:
    lines = [summary.describe_site(site, site.file)]
    lines += [f"    {line}" for line in site.source.splitlines()]
    if site.reason:
        lines.append(f"  {site.reason}")
    return lines


def _section(title: str, lines: list[str]) -> str:
    return "\n  ".join([f"{title}:", *lines]) if lines else ""
