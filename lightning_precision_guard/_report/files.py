"""Reports on disk."""

import errno
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path

from .._records import Report
from .plain import from_plain, to_plain


def save(report: Report, path: str | os.PathLike[str]) -> None:
    """Write the report in the format that the suffix names."""
    render = _RENDERERS.get(Path(path).suffix.lower())
    if render is None:
        raise ValueError(f"cannot tell a format from {os.fspath(path)!r}: end it in one of {', '.join(_RENDERERS)}")
    write_atomically(path, render(report))


def load(path: str | os.PathLike[str]) -> Report:
    """Read a report that was saved as JSON. Raises ValueError for a foreign, newer or damaged file."""
    content = Path(path).expanduser().read_bytes()
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{os.fspath(path)}: damaged, or not a report in JSON ({error})") from None
    try:
        return from_plain(data)
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Write all of ``data`` or nothing, creating the folders. A failure leaves an earlier file as it was."""
    if "://" in os.fspath(path):
        raise OSError(errno.ENOTSUP, "Only local paths can be written", os.fspath(path))
    target = Path(os.path.realpath(os.path.expanduser(path)))
    # Not tempfile, whose files only their owner may read.
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with suppress(FileExistsError):  # A file in the folder's place: open() words that better.
            target.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _json(report: Report) -> bytes:
    return f"{json.dumps(to_plain(report, finite=True), indent=2, allow_nan=False)}\n".encode()


def _html(report: Report) -> bytes:
    from .page import as_page

    return as_page(report).encode(errors="replace")


def _png(report: Report) -> bytes:
    from .plot import as_png

    return as_png(report)


_RENDERERS = {".json": _json, ".html": _html, ".png": _png}
