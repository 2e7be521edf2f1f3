"""Drops or refuses what a replay sends to logs, debuggers, CUDA graphs, processes and sockets."""

import bdb
import builtins
import io
import logging
import os
import pdb
import socket
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch

from .._utils.user_code import origin_of
from .thread_state import refuse, thread, unless_kept

_DROPPED = ("link", "symlink", "chmod", "utime", "truncate", "putenv", "unsetenv")
# The modules of each refused built-in, by its name. This catches calls that bypass the patches, as after `from os
# import mkdir`.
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
    if descriptor in thread.files.descriptors:
        return original(descriptor, data)
    if descriptor > 2:  # The descriptor may be a pipe to another thread or process.
        thread.hand_offs.drop()
    return len(data)


def _refuse_graph(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    refuse("uses a CUDA graph, whose kernels a replay can neither isolate nor run in FP32", "Call the code without it")


_STUBS: list[tuple[Any, str, Callable[..., Any]]] = [
    *((os, name, _drop) for name in _DROPPED),
    (os, "write", _write),
    (builtins, "print", _print),
    *((logging.Logger, name, _drop) for name in ("handle", "addHandler", "removeHandler", "setLevel")),
]
PATCHES: list[tuple[Any, str, Callable[..., Any]]] = [
    *((owner, name, unless_kept(stub)) for owner, name, stub in _STUBS),
    (sys, "breakpointhook", _drop),
    *((owner, "set_trace", _drop) for owner in (pdb, bdb.Bdb)),
    *((torch.cuda.CUDAGraph, name, _refuse_graph) for name in ("capture_begin", "replay")),
]


def screen_call(function: Any, frame: FrameType) -> None:
    """Refuse a call of a built-in, one of :data:`WATCHED_CALLS`, that would reach outside past the patches."""
    name = function.__name__
    owner = function.__self__
    if thread.keeps_writes or origin_of(frame.f_code.co_filename) == "guard":
        return
    if name == "open" and isinstance(owner, ModuleType):
        mode = frame.f_locals.get("mode")
        is_harmful = isinstance(mode, str) and bool(set(mode) & set("wax+"))
    elif isinstance(owner, io.IOBase):
        is_harmful = name.startswith("write") and _descriptor_of(owner) not in (None, *thread.files.descriptors)
    elif isinstance(owner, socket.socket):
        is_harmful = True
    else:
        is_harmful = function.__module__ in _REFUSED.get(name, ()) or type(owner).__module__ == "cProfile"
    if is_harmful:
        starts_process = name in ("fork", "fork_exec", "system", "posix_spawn")
        action = "starts a process" if starts_process else f"calls {function.__qualname__}"
        refuse(f"{action}, which a replay could not undo")


def _descriptor_of(file: io.IOBase) -> int | None:
    """Return a file's descriptor, or None for a file in memory and for the standard streams."""
    try:
        return None if file in (sys.stdout, sys.stderr) or file.fileno() <= 2 else file.fileno()
    except (OSError, ValueError):
        return None
