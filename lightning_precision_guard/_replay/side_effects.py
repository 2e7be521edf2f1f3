"""Ends a replay before it changes a file, or deals with a thread, a process or an unknown extension.

What it prints or logs is dropped. The profile hook finds nearly all of these calls. Only those that are dropped, or
whose arguments matter, need a patch.
"""

import builtins
import io
import logging
import os
import sys
import threading
import tokenize
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .._utils.user_code import origin_of_globals
from .known_code import is_known_function
from .thread_state import refuse, thread, unless_kept

# A replay may call the other built-ins of these functions' modules.
_REFUSED_BUILTINS = {
    **dict.fromkeys(("input", "breakpoint"), "builtins"),
    **dict.fromkeys(("setprofile", "settrace", "addaudithook"), "sys"),
    **dict.fromkeys(("start_new_thread", "start_joinable_thread", "interrupt_main"), "_thread"),
    "_enable_profiler": "torch._C._autograd",
}
_FILE_WRITES = ("write", "writelines", "truncate")
_LOCK_CALLS = ("acquire", "release")
WATCHED_CALLS = frozenset((*_REFUSED_BUILTINS, *_FILE_WRITES, *_LOCK_CALLS, "open"))
"""The names of the built-ins that :func:`screen_builtin` has to see even if their module is known."""

_REFUSED_PACKAGES = (
    "threading",
    "queue",
    "concurrent",
    "asyncio",
    "multiprocessing",
    "subprocess",
    "ctypes",
    "pdb",
    "bdb",
)
_HARMLESS_FUNCTIONS = (
    *("current_thread", "main_thread", "active_count", "enumerate", "RLock", "is_set", "is_alive", "__repr__"),
    *("current_process", "parent_process", "cpu_count", "current_task", "name", "ident", "daemon", "pid"),
)
_LOGGER_SETTERS = (logging.Logger.addHandler, logging.Logger.removeHandler, logging.Logger.setLevel)
_LOCK = type(threading.Lock())


def is_refused_function(frame: FrameType) -> bool:
    """Return whether a frame runs one of the standard library's Python functions that a replay must not call."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in _REFUSED_PACKAGES:
        return frame.f_code.co_name not in _HARMLESS_FUNCTIONS
    return any(frame.f_code is getattr(setter, "__code__", None) for setter in _LOGGER_SETTERS)


def refuse_function(frame: FrameType) -> None:
    """End the replay at the start of a function, unless it runs in a ``keep_writes`` block."""
    if not thread.keeps_writes:
        _refuse_call(f"{frame.f_globals['__name__']}.{frame.f_code.co_name}")


def screen_builtin(function: Any, frame: FrameType) -> None:
    """End the replay before a call of a built-in, unless that is known to leave no trace."""
    if not thread.keeps_writes and origin_of_globals(frame.f_globals) != "guard" and _may_leave_trace(function, frame):
        _refuse_call(function.__qualname__)


def _may_leave_trace(function: Any, frame: FrameType) -> bool:
    name = function.__name__
    owner = function.__self__
    if name == "open" and function.__module__ in ("io", "_io"):
        # The caller took `open` before it was patched, as tarfile does. The hook is not shown a call's arguments.
        return frame.f_globals is not vars(tokenize) and not _is_read_mode(frame.f_locals.get("mode"))
    if isinstance(owner, io.IOBase):
        return name in _FILE_WRITES and not (is_standard_stream(owner) or _is_in_memory(owner))
    if type(owner) is _LOCK:  # Outside a `with` statement, a lock may be a signal to another thread.
        return name in _LOCK_CALLS and origin_of_globals(frame.f_globals) == "user"
    if name in _REFUSED_BUILTINS and function.__module__ == _REFUSED_BUILTINS[name]:
        return True
    return not is_known_function(function)


def is_standard_stream(file: object) -> bool:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return any(file is stream or file is getattr(stream, "buffer", stream) for stream in streams)


def _is_in_memory(file: io.IOBase) -> bool:
    try:
        file.fileno()
    except (OSError, ValueError):
        return True
    return False


def _is_read_mode(mode: object) -> bool:
    return isinstance(mode, str) and set(mode) <= set("rbt")


def _refuse_call(name: str) -> None:
    refuse(f"calls {name}, which a replay could not undo")


def _open(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if isinstance(file, int) or not _is_read_mode(mode):
        _refuse_call("open")
    return original(file, mode, *args, **kwargs)


def _save(original: Callable[..., Any], file: Any, *args: Any) -> Any:
    if isinstance(file, (str, os.PathLike)):
        _refuse_call("torch.save")
    return original(file, *args)


def _remove(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    _refuse_call(original.__name__)


def _drop(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    pass


def _print(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    file = kwargs.get("file")
    if file is not None and not is_standard_stream(file):
        original(*args, **kwargs)


def _refuse_graph(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    refuse("uses a CUDA graph, whose kernels a replay can neither isolate nor run in FP32", "Call the code without it")


_STUBS: list[tuple[Any, str, Callable[..., Any]]] = [
    *((module, "open", _open) for module in (builtins, io)),
    (torch.serialization, "_open_zipfile_writer", _save),  # `torch.save` opens a path in C++.
    *((os, name, _remove) for name in ("remove", "unlink")),  # The hook does not see `map(os.remove, paths)`.
    (builtins, "print", _print),
    (logging.Logger, "handle", _drop),
]
PATCHES: list[tuple[Any, str, Callable[..., Any]]] = [
    *((owner, name, unless_kept(stub)) for owner, name, stub in _STUBS),
    *((torch.cuda.CUDAGraph, name, _refuse_graph) for name in ("capture_begin", "replay")),
]
