"""Shows a recorder the calls that this thread makes, without putting the real step under a dispatch mode."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .._replay.thread_state import thread
from .._utils.patching import SharedContext, override_method
from .._utils.torch_private import (
    CUSTOM_FUNCTION_BASE,
    compiled_module_class,
    insert_outermost_function_mode,
    remove_function_mode,
)

# In evaluation these layers take a fused path that a function mode would turn off, which changes their bits.
_FUSED_LAYERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
# These autograd functions of torch's pass their tensors on unchanged, and only hook into the backward pass.
_HOOKING_FUNCTIONS = ("_DDPSink", "BackwardHookFunction")


class Listener(Protocol):
    """What is done with each call."""

    def call_function(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call of one of torch's functions."""

    def call_whole(self, real_call: Callable[[], Any], function: Any, args: Any, kwargs: Any) -> Any:
        """Make ``real_call``, which a replay repeats as ``function(*args, **kwargs)``, unless that is None."""


class _ThreadListener(threading.local):
    """The listener of this thread. It is None while the listener itself makes a call."""

    listener: Listener | None = None


_current = _ThreadListener()


def _listener() -> Listener | None:
    """Return who is to get this call. Nobody does while dynamo traces it, or in a replay."""
    return None if torch.compiler.is_compiling() or thread.replaying else _current.listener


class _ListeningMode(TorchFunctionMode):
    """The function mode that hands each of torch's functions to the listener."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        listener = _listener()
        if listener is None:
            return func(*args, **(kwargs or {}))
        _current.listener = None
        try:
            return listener.call_function(func, args, kwargs or {})
        finally:
            _current.listener = listener


class Interception:
    """Hands calls to a listener between :meth:`start` and :meth:`stop`, which need not nest with other blocks."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._mode = _ListeningMode()
        self.is_on = False

    def start(self) -> None:
        if not self.is_on:
            self.is_on = True
            _whole_calls.__enter__()
            insert_outermost_function_mode(self._mode)
            _current.listener = self._listener

    def stop(self) -> None:
        """Stop, unless this is inside one of the intercepted functions, where torch would put the mode back."""
        if self.is_on and remove_function_mode(self._mode):
            self.is_on = False
            _current.listener = None
            _whole_calls.__exit__()


def _patch_whole_calls() -> Callable[[], None]:
    """Patch the calls that have to be single entries, since their work cannot be seen, and return the undo."""
    undo = ExitStack()
    scripted = [getattr(torch.jit, name) for name in ("ScriptModule", "ScriptFunction") if hasattr(torch.jit, name)]
    for cls in (compiled_module_class(), *scripted):
        override_method(undo, cls, "__call__", partial(_as_whole_call, lambda owner: True))
    for cls in _FUSED_LAYERS:
        override_method(undo, cls, "__call__", partial(_as_whole_call, lambda layer: not layer.training))
    override_method(undo, CUSTOM_FUNCTION_BASE, "apply", lambda original: classmethod(_apply))
    return undo.close


_whole_calls = SharedContext(_patch_whole_calls)


def _as_whole_call(is_whole: Callable[[Any], bool], original: Callable[..., Any]) -> Callable[..., Any]:
    def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        listener = _listener()
        if listener is None or not is_whole(owner):
            return original(owner, *args, **kwargs)
        return listener.call_whole(partial(original, owner, *args, **kwargs), owner, args, kwargs)

    return call


def _apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the ``apply`` behind that of every custom autograd function, even one that was bound earlier."""
    base: Any = super(CUSTOM_FUNCTION_BASE, cls)
    real_call = partial(base.apply, *args, **kwargs)
    listener = _listener()
    if listener is None:
        return real_call()
    function = cls.apply
    if cls.__module__.startswith("torch._functorch"):  # A compiled graph, whose kernels cannot be run in FP32.
        function = None
    elif cls.__name__ in _HOOKING_FUNCTIONS:
        function = _tensors_of
    return listener.call_whole(real_call, function, args, kwargs)


def _tensors_of(*args: Any) -> tuple[Any, ...]:
    return args
