"""Writing files."""

import errno
import os
import uuid
from contextlib import suppress
from pathlib import Path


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
