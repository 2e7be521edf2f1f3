"""Keeps a replay from logs, threads, processes and sockets: what it sends there is dropped or refused."""

import builtins
import io
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from .._utils.user_code import origin_of
from .current import discard, refuse, thread, unless_kept
from .stubs import MESSAGE

_DROPPED = ("link", "symlink", "chmod", "utime", "truncate", "putenv", "unsetenv")
# Built-in functions by name, for calls that pass the patches by, as after `from os import mkdir`.
_REFUSED = {
    **dict.fromkeys((*_DROPPED, "remove", "unlink", "rmdir", "mkdir", "rename", "replace"), ("posix", "nt")),
    **dict.fromkeys(
        ("chdir", "write", "read", "fork", "system", "posix_spawn", "execv", "kill", "_exit"), ("posix", "nt")
    ),
    "fork_exec": ("_posixsubprocess",),
    "CreateProcess": ("_winapi",),
    "connect": ("_sqlite3",),
    "setprofile": ("sys",),
    "_enable_profiler": ("torch._C._autograd",),
}
_SOCKET_CALLS = ("connect", "connect_ex", "bind", "send", "sendall", "sendto", "recv", "recv_into", "recvfrom")
WATCHED_CALLS = frozenset((*_REFUSED, *_SOCKET_CALLS, "open", "writelines", "enable"))


def _drop(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    pass


def _print(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if kwargs.get("file") not in (None, sys.stdout, sys.stderr):
        original(*args, **kwargs)


def _write(original: Callable[..., int], descriptor: int, data: Any) -> int:
    discard(MESSAGE)
    return original(descriptor, data) if descriptor in thread.files.descriptors else len(data)


def _signal(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    discard(MESSAGE)
    return True


def _start_thread(original: Callable[..., None], new: threading.Thread) -> None:
    refuse("starts a thread, whose work a replay cannot watch")


def _wait(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    if thread.discarded[MESSAGE]:
        refuse("waits for another thread, which a replay sends nothing")
    return original(*args, **kwargs)


class _Deferred(Future[Any]):
    """An executor's task that runs on the replay's own thread, and only if its result is asked for."""

    def __init__(self, task: Callable[[], Any]) -> None:
        super().__init__()
        self.set_result(None)
        self._task, self._results = task, list[Any]()
        discard(MESSAGE)

    def result(self, timeout: float | None = None) -> Any:
        self._results = self._results or [self._task()]
        return self._results[0]

    def add_done_callback(self, fn: object) -> None:
        pass


def _submit(original: Any, executor: object, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Deferred:
    return _Deferred(partial(task, *args, **kwargs))


_STUBS: list[tuple[Any, str, Callable[..., Any]]] = [
    *((os, name, _drop) for name in _DROPPED),
    *((executor, "submit", _submit) for executor in (ThreadPoolExecutor, ProcessPoolExecutor)),
    (os, "write", _write),
    (builtins, "print", _print),
    *((logging.Logger, name, _drop) for name in ("handle", "addHandler", "removeHandler", "setLevel")),
    *((threading.Event, name, _signal) for name in ("set", "clear")),
    *((threading.Semaphore, name, _signal) for name in ("acquire", "__enter__", "release")),
    (threading.BoundedSemaphore, "release", _signal),
    (threading.Thread, "start", _start_thread),
    (threading.Condition, "wait", _wait),
]
PATCHES = [(owner, name, unless_kept(stub)) for owner, name, stub in _STUBS]


def screen_call(function: Any, frame: FrameType) -> None:
    """Refuse a call of a built-in, one of :data:`WATCHED_CALLS`, that would reach outside past the patches."""
    name, owner = function.__name__, function.__self__
    if thread.keeps_writes or origin_of(frame.f_code.co_filename) == "guard":
        return
    if name == "open" and isinstance(owner, ModuleType):
        is_harmful = isinstance(mode := frame.f_locals.get("mode"), str) and bool(set(mode) & set("wax+"))
    elif isinstance(owner, io.IOBase):
        is_harmful = name.startswith("write") and _descriptor_of(owner) not in (None, *thread.files.descriptors)
    elif isinstance(owner, socket.socket):
        is_harmful = True
    else:
        is_harmful = function.__module__ in _REFUSED.get(name, ()) or type(owner).__module__ == "cProfile"
    if is_harmful:
        what = "starts a process" if name in ("fork", "fork_exec", "system", "posix_spawn") else None
        refuse(f"{what or f'calls {function.__qualname__}'}, which a replay could not undo")


def _descriptor_of(file: io.IOBase) -> int | None:
    """None for a file in memory and for the terminal."""
    try:
        return None if file in (sys.stdout, sys.stderr) or file.fileno() <= 2 else file.fileno()
    except (OSError, ValueError):
        return None
