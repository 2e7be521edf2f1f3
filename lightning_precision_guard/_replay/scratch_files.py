"""Lays a scratch folder over the file system. A replay sees its own changes to files, and nobody else does."""

import builtins
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .thread_state import refuse, thread, unwatched

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_LARGEST_COPY = 2**24


class ScratchFiles:
    """A scratch folder that mirrors each path which one replay makes, changes or deletes, with all that is below it."""

    def __init__(self, undo: ExitStack) -> None:
        self.descriptors: set[int] = set()
        self.changed: set[Path] = set()
        self._undo = undo
        self._folder = ""

    def folder(self) -> Path:
        self._folder = self._folder or self._undo.enter_context(tempfile.TemporaryDirectory(prefix="precision-guard-"))
        return Path(self._folder)

    def find(self, path: Any) -> Any:
        """Return where the replay finds ``path``: in the mirror if it was changed, and else at ``path`` itself."""
        if not self.changed or not isinstance(path, (str, bytes, os.PathLike)):
            return path
        full = _absolute(path)
        return path if self.changed.isdisjoint((full, *full.parents)) else self._mirror(full)

    def make(self, path: Any, keeps_content: bool = False) -> str:
        """Mark ``path`` as changed, and return the mirror to which the replay is to write.

        Until the mirror exists, the path seems to be deleted. ``keeps_content`` copies a file there, unless it is
        large.
        """
        if (full := _absolute(path)).is_relative_to(self.folder()):
            return str(full)
        if self.find(path) is path:
            os.makedirs(os.path.dirname(self._mirror(full)), exist_ok=True)
            if keeps_content and full.is_file() and full.stat().st_size <= _LARGEST_COPY:
                shutil.copyfile(full, self._mirror(full))
            self.changed.add(full)
        return self._mirror(full)

    def _mirror(self, full: Path) -> str:
        return str(self.folder().joinpath(*full.parts[1:]))


def _absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.fsdecode(path)))


def _open(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if isinstance(file, int) or not set(mode) & set("wax+"):
        return original(thread.files.find(file), mode, *args, **kwargs)
    if "r" in mode and thread.files.find(file) is file:
        refuse(f"changes the file {os.path.basename(file)} in place")
    opened = original(_destination(file, keeps_content="w" not in mode), mode, *args, **kwargs)
    thread.files.descriptors.add(opened.fileno())
    return opened


def _open_descriptor(original: Callable[..., int], path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    if not flags & _WRITE_FLAGS:
        return original(thread.files.find(path), flags, *args, **kwargs)
    if os.path.exists(found := thread.files.find(path)) and not os.path.isdir(found):
        flags |= os.O_CREAT  # A device or a large file is not copied, so its mirror has to be created.
    descriptor = original(_destination(path, keeps_content=not flags & os.O_TRUNC), flags, *args, **kwargs)
    thread.files.descriptors.add(descriptor)
    return descriptor


def _destination(path: Any, keeps_content: bool) -> str:
    if os.path.isdir(thread.files.find(path)):  # `tempfile` opens a folder to make a file without a name in it.
        return str(thread.files.folder())
    mirror: str = thread.files.make(path, keeps_content)
    return mirror


def _save(original: Callable[..., Any], name: Any, *args: Any) -> Any:
    return original(thread.files.make(name) if isinstance(name, (str, os.PathLike)) else name, *args)


def _make_folder(original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    if os.path.exists(found := thread.files.find(path)):
        original(found)  # This raises FileExistsError, as the real call would.
    os.makedirs(thread.files.make(path), exist_ok=True)


def _delete(original: Callable[..., None], path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("dir_fd") is None:  # Otherwise `path` does not tell which file is meant.
        if not ignore_errors:
            os.lstat(thread.files.find(path))
        if os.path.isdir(mirror := thread.files.make(path)):
            shutil.rmtree(mirror)
        Path(mirror).unlink(missing_ok=True)


def _move(original: Callable[..., None], source: Any, target: Any, **kwargs: Any) -> None:
    os.lstat(thread.files.find(source))
    if os.path.exists(mirror := thread.files.make(source, keeps_content=True)):
        original(mirror, thread.files.make(target))
    else:
        refuse(f"moves {os.path.basename(source)}, which is too large to copy")


def _look_up(original: Callable[..., Any], path: Any = ".", *args: Any, **kwargs: Any) -> Any:
    return original(thread.files.find(path), *args, **kwargs)


def _list(original: Callable[..., list[Any]], path: Any = ".") -> list[Any]:
    """List a folder as the replay sees it, with the entries that it made and without those that it deleted."""
    names = original(thread.files.find(path))
    if not isinstance(path, (str, os.PathLike)):
        return names
    changed = {full.name: full for full in thread.files.changed if full.parent == _absolute(path)}
    made = [name for name, full in sorted(changed.items()) if os.path.lexists(thread.files.find(full))]
    return [name for name in names if name not in changed] + made


def _run(stub: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a stub with isolation off, or the original function inside a ``keep_writes`` block."""
    if kwargs.get("opener"):  # The opener chooses the file, and comes back here through `os.open`.
        return original(*args, **kwargs)
    with unwatched():
        return original(*args, **kwargs) if thread.keeps_writes else stub(original, *args, **kwargs)


_STUBS: list[tuple[Any, str, Callable[..., Any]]] = [
    *((module, "open", _open) for module in (builtins, io)),
    *((os, name, _look_up) for name in ("stat", "lstat", "scandir", "listxattr") if hasattr(os, name)),
    *((os, name, _move) for name in ("rename", "replace")),
    *((os, name, _delete) for name in ("remove", "unlink", "rmdir")),
    (shutil, "rmtree", _delete),
    (os, "listdir", _list),
    (os, "open", _open_descriptor),
    (os, "mkdir", _make_folder),
    (torch.serialization, "_open_zipfile_writer", _save),  # `torch.save` opens a path in C++.
]
PATCHES: list[tuple[Any, str, Callable[..., Any]]] = [
    (owner, name, partial(_run, stub)) for owner, name, stub in _STUBS
]
