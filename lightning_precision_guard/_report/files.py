"""The formats in which a report can be saved."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from .plain import to_plain
from .records import ReportData

REPORT_FILE = "precision_report.json"


def renderer_for(path: str | os.PathLike[str]) -> Callable[[ReportData], bytes]:
    """Return the function that renders a report in the format that the suffix names."""
    if render := _RENDERERS.get(Path(path).suffix.lower()):
        return render
    raise ValueError(f"cannot tell a format from {os.fspath(path)!r}: end it in one of {', '.join(_RENDERERS)}")


def _json(report: ReportData) -> bytes:
    return f"{json.dumps(to_plain(report, finite=True), indent=2, allow_nan=False)}\n".encode()


def _html(report: ReportData) -> bytes:
    from .page import as_page  # Jinja is slow to import, and most runs never need it.

    return as_page(report).encode(errors="replace")


def _png(report: ReportData) -> bytes:
    from .charts import as_png  # matplotlib is slow to import, and most runs never need it.

    return as_png(report)


_RENDERERS = {".json": _json, ".html": _html, ".png": _png}
