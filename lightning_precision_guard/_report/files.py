"""Saving and loading reports."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from .._records import Report
from .._utils.io import read_bytes, write_atomically
from .plain import from_plain, to_plain

REPORT_FILE = "precision_report.json"


def save(report: Report, path: str | os.PathLike[str]) -> None:
    """Write the report in the format that the suffix names."""
    write_atomically(path, renderer_for(path)(report))


def renderer_for(path: str | os.PathLike[str]) -> Callable[[Report], bytes]:
    if render := _RENDERERS.get(Path(path).suffix.lower()):
        return render
    raise ValueError(f"cannot tell a format from {os.fspath(path)!r}: end it in one of {', '.join(_RENDERERS)}")


def load(path: str | os.PathLike[str]) -> Report:
    """Read a report that was saved as JSON. Raises ValueError for a foreign, newer or damaged file."""
    content = read_bytes(path)
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{os.fspath(path)}: damaged, or not a report in JSON ({error})") from None
    try:
        return from_plain(data)
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def _json(report: Report) -> bytes:
    return f"{json.dumps(to_plain(report, finite=True), indent=2, allow_nan=False)}\n".encode()


def _html(report: Report) -> bytes:
    from .page import as_page

    return as_page(report).encode(errors="replace")


def _png(report: Report) -> bytes:
    from .charts import as_png

    return as_png(report)


_RENDERERS = {".json": _json, ".html": _html, ".png": _png}
