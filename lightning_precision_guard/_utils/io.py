"""Reading and writing files, at local paths and at the URLs that fsspec knows."""

import errno
import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any


def is_url(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def is_folder(path: str | os.PathLike[str]) -> bool:
    with _located(path) as (remote, name):
        return remote.isdir(name) if remote else os.path.isdir(name)


def exists(path: str | os.PathLike[str]) -> bool:
    with _located(path) as (remote, name):
        return remote.exists(name) if remote else os.path.exists(name)


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    with _located(path) as (remote, name):
        return remote.cat_file(name) if remote else Path(name).read_bytes()


def open_binary(path: str | os.PathLike[str]) -> IO[bytes]:
    with _located(path) as (remote, name):
        return remote.open(name, "rb") if remote else open(name, "rb")


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Write all of ``data`` or nothing, creating the folders. A failure leaves an earlier file as it was.

    A remote file is sent in one upload, which is atomic on object stores and need not be elsewhere.
    """
    with _located(path) as (remote, name):
        if remote:
            with suppress(PermissionError):  # A user may write to a bucket without the right to create one.
                remote.makedirs(posixpath.dirname(name), exist_ok=True)
            remote.pipe_file(name, data)
        else:
            _replace(Path(os.path.realpath(name)), data)


def _replace(target: Path, data: bytes) -> None:
    # tempfile is not used, as only their owner may read its files.
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with suppress(FileExistsError):  # If a file is in the folder's place, open() gives the clearer error.
            target.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "xb") as file:
            with suppress(OSError):
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def _located(path: str | os.PathLike[str]) -> Iterator[tuple[Any, str]]:
    """Yield the remote file system, or None, and the name on it. Any failure becomes an OSError that names ``path``."""
    try:
        if is_url(path):
            from fsspec.core import url_to_fs
            from fsspec.implementations.local import LocalFileSystem

            system, name = url_to_fs(os.fspath(path))
            yield None if isinstance(system, LocalFileSystem) else system, name
        else:
            yield None, os.path.expanduser(path)
    except Exception as error:  # A missing backend raises ImportError, and each backend has errors of its own.
        if isinstance(error, OSError) and error.errno is not None:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path)) from error
        raise OSError(f"{os.fspath(path)}: {type(error).__name__}: {error}") from error
