"""Shows a recorder the calls that this thread makes, without putting the real step under a dispatch mode."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .._replay.thread_state import thread
from .._strict import float8
from .._utils.patching import SharedContext, override_method
from .._utils.torch_private import (
    compiled_module_class,
    insert_outermost_function_mode,
    remove_function_mode,
)
from . import custom_functions
from .listener import Listener

# In evaluation these layers take a fused path that a function mode would turn off, which changes their bits.
_FUSED_LAYERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class _ThreadState(threading.local):
    """The interception that this thread has started last, and the state of its mode."""

    interception: "Interception | None" = None
    mode: TorchFunctionMode | None = None
    """The mode, from when it is put on torch's stack until it is taken off."""
    is_in_listener = False


_current = _ThreadState()


def _listener() -> Listener | None:
    """Return who is to get this call. Nobody does while dynamo traces it, in a replay, or in a forked process."""
    if torch.compiler.is_compiling() or thread.replaying or _current.is_in_listener:
        return None
    interception = _current.interception
    return interception.listener if interception and interception.is_on and interception.is_here else None


class _ListeningMode(TorchFunctionMode):
    """The function mode that hands each of torch's functions to the listener."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        listener = _listener()
        if listener is None:
            return func(*args, **(kwargs or {}))
        _current.is_in_listener = True
        try:
            return listener.call_function(func, args, kwargs or {})
        finally:
            _current.is_in_listener = False


class Interception:
    """Hands one thread's calls to a listener between :meth:`start` and :meth:`stop`, which need not nest."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.is_on = False
        self._home = (os.getpid(), threading.get_ident())

    @property
    def is_here(self) -> bool:
        """Whether this is the thread and the process whose calls are intercepted."""
        return self._home == (os.getpid(), threading.get_ident())

    def start(self) -> None:
        if self.is_on or not self.is_here:
            return
        self.is_on = True
        _whole_calls.__enter__()
        _current.interception = self
        if _current.mode is None:
            _current.mode = _ListeningMode()
            insert_outermost_function_mode(_current.mode)

    def stop(self) -> None:
        if self.is_on:
            self.is_on = False
            _whole_calls.__exit__()
        remove_idle_mode()


def remove_idle_mode() -> None:
    """Take this thread's mode off torch's stack, if its interception has stopped.

    A stop cannot do that from another thread, or from inside an intercepted function, after which torch puts the mode
    back. An optimizer that steps in a hook of the backward pass is inside one.
    """
    interception = _current.interception
    if interception and not interception.is_on and remove_function_mode(_current.mode):
        _current.interception = None
        _current.mode = None


def _patch_whole_calls() -> Callable[[], None]:
    """Patch the calls that have to be single entries, since their work cannot be seen, and return the undo."""
    undo = ExitStack()
    scripted = [getattr(torch.jit, name) for name in ("ScriptModule", "ScriptFunction") if hasattr(torch.jit, name)]
    for cls in (compiled_module_class(), *scripted, *float8.layer_classes()):
        override_method(undo, cls, "__call__", partial(_as_whole_call, lambda owner: True))
    for cls in _FUSED_LAYERS:
        override_method(undo, cls, "__call__", partial(_as_whole_call, lambda layer: not layer.training))
    override_method(undo, torch.Tensor, "as_subclass", _as_seen_method)  # No function mode is shown this one.
    custom_functions.intercept(undo, _listener)
    return undo.close


_whole_calls = SharedContext(_patch_whole_calls)


def _as_whole_call(is_whole: Callable[[Any], bool], original: Callable[..., Any]) -> Callable[..., Any]:
    def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        listener = _listener()
        if listener is None or not is_whole(owner):
            return original(owner, *args, **kwargs)
        return listener.call_whole(partial(original, owner, *args, **kwargs), owner, args, kwargs)

    return call


def _as_seen_method(original: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        listener = _listener()
        if listener is None:
            return original(*args, **kwargs)
        return listener.call_whole(partial(original, *args, **kwargs), original, args, kwargs)

    return method
