"""``strict_fp32``: the decorator and the context manager."""

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar, overload

import torch
from torch import nn

from .. import _flags
from .._autocast import HALF_DTYPES, autocast_devices, switch_autocast
from .._eager import begin_eager, end_eager
from .._errors import PrecisionGuardWarning
from .._holds import Hold
from .._policy import FP32
from .._torch_private import tree_leaves
from .._wording import HALF_WEIGHTS, NEEDS_GRAPH_BREAK
from . import ambient, backward, widening
from .operations import StrictOperations

_F = TypeVar("_F", bound=Callable[..., Any])
_TAG = "_strict_fp32"
_told_of_half_weights: set[object] = set()


def _never_compiled(function: _F) -> _F:
    """Dynamo drops flag writes in silence, so a region has to break the graph."""
    if "reason" in inspect.signature(torch.compiler.disable).parameters:
        return torch.compiler.disable(function, reason=NEEDS_GRAPH_BREAK)
    # torch 2.6 shows no reason, only the function's name.
    function.__name__ = function.__qualname__ = NEEDS_GRAPH_BREAK
    return torch.compiler.disable(function)


class _Region:
    """One entry into strict FP32, open from construction until :meth:`close`."""

    def __init__(self, site: object, widens: bool, mode: type[StrictOperations] = StrictOperations) -> None:
        self.site = site
        self.autocast = autocast_devices()
        outer = StrictOperations.active()
        self.operations = outer or mode(widens)
        self.undo = undo = ExitStack()
        try:
            undo.callback(Hold(FP32).release)
            undo.callback(switch_autocast, self.autocast, True)
            switch_autocast(self.autocast, False)
            # Compiled code would hide its operations, and builds its backward under the flags of a later time.
            begin_eager()
            undo.callback(end_eager)
            undo.callback(setattr, ambient.thread, "regions", ambient.thread.regions)
            ambient.thread.regions += 1
            if hooks := backward.shield_outer_checkpoint(outermost=outer is None):
                undo.enter_context(hooks)
            if outer is None:
                undo.callback(self.operations.mark_nodes)
                undo.enter_context(self.operations)
        except BaseException:
            undo.close()
            raise

    def close(self) -> None:
        self.undo.close()
        if self.operations.half_weights or not self.operations.widens:
            self._tell_half_weights()

    def _tell_half_weights(self) -> None:
        if ambient.run.tell_half_weights:
            ambient.run.tell_half_weights()
        elif self.site not in _told_of_half_weights:
            _told_of_half_weights.add(self.site)
            warnings.warn(f"strict_fp32: {HALF_WEIGHTS}", PrecisionGuardWarning, stacklevel=2)


def call_strictly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() and ambient.run.stage_is_strict:
        return function(*args, **kwargs)
    return _call_in_region(function, args, kwargs)


@_never_compiled
def _call_in_region(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    half_arguments = widening.has_half((args, kwargs), depth=4)
    autocast = autocast_devices()
    half_weights = ambient.run.half_weights
    if ambient.run.holds_fp32 and not (half_arguments or autocast or half_weights) and _flags.all_strict():
        return function(*args, **kwargs)
    # A 16-bit layer may insist on 16-bit input, as the RNNs do.
    widens = bool(autocast) or not (half_arguments and _is_half_module(function, args))
    with ExitStack() as undo:
        if half_arguments and widens:
            args, kwargs = widening.widen_arguments(args, undo), widening.widen_arguments(kwargs, undo)
        region = _Region(getattr(function, "__code__", type(function)), widens)
        try:
            result = function(*args, **kwargs)
            region.operations.track(result if isinstance(result, torch.Tensor) else tree_leaves(result))
        finally:
            region.close()
    half_weights = half_weights or region.operations.half_weights
    if half_weights and not autocast and not ambient.thread.regions:
        return widening.narrow(result, half_weights)
    return result


def _is_half_module(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    owner = getattr(function, "__self__", args[0] if args else None)
    weight = next(owner.parameters(), None) if isinstance(owner, nn.Module) else None
    return weight is not None and weight.dtype in HALF_DTYPES


class _BlockOperations(StrictOperations):
    """A ``with`` block may stand in a compiled function, where dynamo would go on to compile the mode itself."""

    @_never_compiled
    def __torch_function__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__torch_function__(*args, **kwargs)


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.regions: list[_Region] = []


_blocks = _OpenBlocks()


class _Strict(AbstractContextManager[None]):
    @_never_compiled
    def __enter__(self) -> None:
        caller = sys._getframe(2)
        # Under 16-bit weights, float32 results could not be narrowed again for the layers after the block.
        widens = not ambient.run.half_weights
        _blocks.regions.append(_Region((caller.f_code, caller.f_lineno), widens, _BlockOperations))

    @_never_compiled
    def __exit__(self, *exception: object) -> None:
        _blocks.regions.pop().close()

    def __call__(self, function: _F) -> _F:
        return _decorate(function)

    def __repr__(self) -> str:
        """All that torch 2.6 shows when it cannot compile the block."""
        return f"<{NEEDS_GRAPH_BREAK}>"


@overload
def strict_fp32(function: _F, /) -> _F: ...
@overload
def strict_fp32() -> _Strict: ...
def strict_fp32(function: Any = None, /) -> Any:
    """Run code in IEEE float32, with no TF32 and no autocast, in forward and in every order of backward.

    Use it as ``@strict_fp32``, ``@strict_fp32()`` or ``with strict_fp32():``. It needs no Trainer and no guard.
    16-bit tensors that enter are computed in float32, and float64 stays float64.
    """
    return _Strict() if function is None else _decorate(function)


def _decorate(function: Any) -> Any:
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(_decorate(function.__func__))
    if isinstance(function, nn.Module):
        from .modules import mark_module

        mark_module(function, ExitStack())
        return function
    check_markable(function)

    @functools.wraps(function)
    def strict_function(*args: Any, **kwargs: Any) -> Any:
        return call_strictly(function, args, kwargs)

    setattr(strict_function, _TAG, True)
    return strict_function


def check_markable(function: object) -> None:
    if inspect.isclass(function) or not callable(function):
        raise TypeError(f"strict_fp32 takes a function, a method or a module instance, not {function!r}.")
    if runs_later(function):
        raise TypeError(f"The body of {function!r} runs after the call returns. Put `with strict_fp32():` inside it.")


def runs_later(function: object) -> bool:
    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return any(test(function) for test in tests)


def is_marked(function: object) -> bool:
    return getattr(function, _TAG, False) is True
