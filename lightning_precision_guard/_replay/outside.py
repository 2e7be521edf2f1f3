"""Keeps a replay from the outside world: files go to a scratch folder, and the rest is dropped or refused."""

import builtins
import io
import logging
import os
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from traceback import walk_stack
from types import FrameType, ModuleType
from typing import Any

import torch

from .._utils.patching import assign
from .._utils.user_code import origin_of
from .current import refuse, thread
from .usage import usage_of

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_DROPPED = ("remove", "unlink", "rmdir", "link", "symlink", "chmod", "utime", "truncate", "putenv", "unsetenv")
# Built-in functions by name, for calls that pass the patches by, as after `from os import mkdir`.
_REFUSED = {
    **dict.fromkeys((*_DROPPED, "mkdir", "rename", "replace", "chdir", "write", "read"), ("posix", "nt")),
    **dict.fromkeys(("fork", "system", "posix_spawn", "execv", "kill", "_exit"), ("posix", "nt")),
    "fork_exec": ("_posixsubprocess",),
    "CreateProcess": ("_winapi",),
    "connect": ("_sqlite3",),
    "setprofile": ("sys",),
    "_enable_profiler": ("torch._C._autograd",),
}
_SOCKET_CALLS = ("connect", "connect_ex", "bind", "send", "sendall", "sendto", "recv", "recv_into", "recvfrom")
WATCHED_CALLS = frozenset((*_REFUSED, *_SOCKET_CALLS, "open", "writelines", "enable"))


class ScratchFiles:
    """The files and folders that one replay has made. It finds them again under their names, and nobody else does."""

    def __init__(self, undo: ExitStack) -> None:
        self.descriptors: set[int] = set()
        self._undo, self._folder, self._made = undo, "", 0
        self._places: dict[str, str] = {}

    def find(self, path: Any) -> Any:
        return path if isinstance(path, int) else self._places.get(os.path.abspath(os.fsdecode(path)), path)

    def make(self, path: Any) -> Any:
        if isinstance(path, int) or self.find(path) is not path:
            return self.find(path)
        if not self._folder:
            with ExitStack() as undo:
                assign(undo, thread, "isolating", False)
                self._folder = self._undo.enter_context(tempfile.TemporaryDirectory(prefix="precision-guard-"))
        self._made += 1
        return self._places.setdefault(os.path.abspath(os.fsdecode(path)), os.path.join(self._folder, str(self._made)))

    def move(self, source: Any, target: Any) -> None:
        self._places[os.path.abspath(os.fsdecode(target))] = self.find(source)


def _is_on_purpose() -> bool:
    """Whether the nearest line of the user's runs only in replays, so that its effect is wanted."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()) if origin_of(frame.f_code.co_filename) == "user")
    frame = next(frames, None)
    if frame is None:
        return False
    offsets = usage_of(frame.f_code).shadow_offsets
    return any(frame.f_lasti - cache in offsets for cache in range(0, 10, 2))  # It may point into a call's cache.


def _open(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if not set(mode) & set("wax+") or _is_on_purpose():
        return original(thread.files.find(file), mode, *args, **kwargs)
    if "r" in mode and thread.files.find(file) is file and not isinstance(file, int):
        refuse(f"changes the file {os.path.basename(file)} in place")
    opened = original(thread.files.make(file), mode, *args, **kwargs)
    if not isinstance(file, int):
        thread.files.descriptors.add(opened.fileno())
    return opened


def _open_descriptor(original: Callable[..., int], path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    if not flags & _WRITE_FLAGS or _is_on_purpose():
        return original(thread.files.find(path), flags, *args, **kwargs)
    thread.files.descriptors.add(descriptor := original(thread.files.make(path), flags | os.O_CREAT, *args, **kwargs))
    return descriptor


def _make_folder(original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    original(path if os.path.exists(path) or _is_on_purpose() else thread.files.make(path), *args, **kwargs)


def _look_up(original: Callable[..., Any], path: Any = ".", *args: Any, **kwargs: Any) -> Any:
    return original(thread.files.find(path), *args, **kwargs)


def _save(original: Callable[..., Any], name: Any, *args: Any) -> Any:
    is_path = isinstance(name, (str, os.PathLike)) and not _is_on_purpose()
    return original(thread.files.make(name) if is_path else name, *args)


def _drop(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if _is_on_purpose() else None


def _print(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if kwargs.get("file") not in (None, sys.stdout, sys.stderr) or _is_on_purpose():
        original(*args, **kwargs)


def _write(original: Callable[..., int], descriptor: int, data: Any) -> int:
    thread.has_discarded = True
    return original(descriptor, data) if descriptor in thread.files.descriptors or _is_on_purpose() else len(data)


def _start_thread(original: Callable[..., None], new: threading.Thread) -> None:
    original(new) if _is_on_purpose() else refuse("starts a thread, whose work a replay cannot watch")


def _wait(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    if thread.has_discarded and not _is_on_purpose():
        refuse("waits for another thread, which a replay sends nothing")
    return original(*args, **kwargs)


class _Deferred(Future[Any]):
    """An executor's task that runs on the replay's own thread, and only if its result is asked for."""

    def __init__(self, task: Callable[[], Any]) -> None:
        super().__init__()
        self.set_result(None)
        self._task, self._results, thread.has_discarded = task, list[Any](), True

    def result(self, timeout: float | None = None) -> Any:
        self._results = self._results or [self._task()]
        return self._results[0]

    def add_done_callback(self, fn: object) -> None:
        pass


def _submit(original: Any, executor: object, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Deferred:
    return _Deferred(partial(task, *args, **kwargs))


PATCHES: list[tuple[Any, str, Callable[..., Any]]] = [
    *((module, "open", _open) for module in (builtins, io)),
    *((os, name, _look_up) for name in ("stat", "listdir")),
    *((os, name, lambda _, source, target, **__: thread.files.move(source, target)) for name in ("rename", "replace")),
    *((os, name, _drop) for name in _DROPPED),
    *((executor, "submit", _submit) for executor in (ThreadPoolExecutor, ProcessPoolExecutor)),
    (os, "open", _open_descriptor),
    (os, "mkdir", _make_folder),
    (os, "write", _write),
    (shutil, "rmtree", _drop),
    (torch.serialization, "_open_zipfile_writer", _save),  # `torch.save` opens a path in C++.
    (builtins, "print", _print),
    (logging.Logger, "handle", _drop),
    (threading.Thread, "start", _start_thread),
    (threading.Condition, "wait", _wait),
]


def screen_call(function: Any, frame: FrameType) -> None:
    """Refuse a call of a built-in, one of :data:`WATCHED_CALLS`, that would reach outside past the patches."""
    name, owner = function.__name__, function.__self__
    if origin_of(frame.f_code.co_filename) == "guard":
        return
    if name == "open" and isinstance(owner, ModuleType):
        is_harmful = isinstance(mode := frame.f_locals.get("mode"), str) and bool(set(mode) & set("wax+"))
    elif isinstance(owner, io.IOBase):
        is_harmful = name.startswith("write") and _descriptor_of(owner) not in (None, *thread.files.descriptors)
    elif isinstance(owner, socket.socket):
        is_harmful = True
    else:
        is_harmful = function.__module__ in _REFUSED.get(name, ()) or type(owner).__module__ == "cProfile"
    if is_harmful and not _is_on_purpose():
        what = "starts a process" if name in ("fork", "fork_exec", "system", "posix_spawn") else None
        refuse(f"{what or f'calls {function.__qualname__}'}, which a replay could not undo")


def _descriptor_of(file: io.IOBase) -> int | None:
    """None for a file in memory and for the terminal."""
    try:
        return None if file in (sys.stdout, sys.stderr) or file.fileno() <= 2 else file.fileno()
    except (OSError, ValueError):
        return None
