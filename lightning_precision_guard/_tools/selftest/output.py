"""The selftest's results as a Markdown table, or as JSON."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from .records import Row, System

_FORMAT_VERSION = 1
_STATUS_WIDTH = len("inconclusive")


def heading(system: System, width: int) -> str:
    """Describe the system, and open a table whose first column has the given width."""
    versions = ", ".join(f"{name} {version or 'none'}" for name, version in system.versions.items())
    variables = ", ".join(f"{name}={value}" for name, value in system.environment.items())
    tf32 = f"from the emulator, since {system.why_emulated}; no timings" if system.emulated else "the device's own"
    lines = [
        "precision-guard selftest",
        "",
        f"- Versions: {versions}",
        f"- Device: {system.device} ({system.device_name}) on {system.platform}",
        f"- TF32: {tf32}",
        f"- Environment: {variables or 'no relevant variable is set'}",
        "",
        _cells("test", "result", "detail", width),
        _cells("-" * width, "-" * _STATUS_WIDTH, "------", width),
    ]
    return "\n".join(lines)


def line(row: Row, width: int) -> str:
    return _cells(row.name, "FAIL" if row.status == "fail" else row.status, row.detail.replace("|", "\\|"), width)


def closing(rows: Sequence[Row]) -> str:
    """List each warning once, and count the results."""
    first_seen: dict[str, str] = {}
    for row in rows:
        for text in row.warnings:
            first_seen.setdefault(text, row.name)
    lines = [f'- Warning, first in "{name}": {text}' for text, name in first_seen.items()]
    counts = Counter(row.status for row in rows)
    tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    verdict = f"{'FAILED' if counts['fail'] else 'No failure'}: {tally}, in {sum(row.seconds for row in rows):.0f} s."
    return "\n".join(["", *lines, "", verdict] if lines else ["", verdict])


def as_json(system: System, rows: Sequence[Row]) -> str:
    entries = [
        asdict(row) | {"figures": {name: x if math.isfinite(x) else None for name, x in row.figures.items()}}
        for row in rows
    ]
    failed = any(row.status == "fail" for row in rows)
    return json.dumps({"version": _FORMAT_VERSION, "failed": failed, **asdict(system), "rows": entries}, indent=2)


def _cells(name: str, status: str, detail: str, width: int) -> str:
    return f"| {name:{width}} | {status:{_STATUS_WIDTH}} | {detail} |"
