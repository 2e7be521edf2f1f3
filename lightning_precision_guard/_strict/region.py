"""``strict_fp32``: the decorator and the context manager."""

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar, overload

import torch
from torch import nn

from .. import _flags
from .._flags.autocast import HALF_DTYPES, autocast_devices, switch_autocast
from .._flags.override import FlagOverride, overriding
from .._policy import FP32, INHERIT
from .._utils.errors import PrecisionGuardWarning
from .._utils.force_eager import force_eager
from .._utils.torch_private import saved_tensor_hooks, tree_leaves
from . import backward, export, exported_block, scripting, strict_state, upcast
from .operations import StrictOperations

_F = TypeVar("_F", bound=Callable[..., Any])
HALF_WEIGHTS = (
    "the weights are 16-bit, so strict FP32 cannot be delivered in full: what they lost stays lost, and the layers "
    "around marked code still need 16-bit values. Keep float32 weights, as precision='bf16-mixed' does."
)
NEEDS_GRAPH_BREAK = (
    "a strict_fp32 region needs a graph break. Compile without fullgraph=True, move the marked code out of the "
    "compiled function, or mark the whole stage with strict_stages"
)
_TAG = "_strict_fp32"
_NOTHING = nullcontext()
_told_of_half_weights: set[object] = set()


def never_compiled(function: _F) -> _F:
    """Make dynamo break the graph at a function and run it eagerly, as dynamo silently drops writes to the flags."""
    disable: Callable[..., _F] = torch.compiler.disable
    if "reason" in inspect.signature(disable).parameters:
        return disable(function, reason=NEEDS_GRAPH_BREAK)
    # torch 2.6 shows no reason, only the function's name.
    function.__name__ = function.__qualname__ = NEEDS_GRAPH_BREAK
    return disable(function)


def recorded_without_autocast(devices: list[str]) -> ExitStack:
    """Turn autocast off in a way that an export records, and return the stack whose closing turns it back on.

    An exported graph records ``torch.autocast``, and not the switch behind it.
    """
    stack = ExitStack()
    for device in devices:
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


class Region:
    """One entry into strict FP32, open from construction until :meth:`close`.

    ``mode`` is None for a region inside another, which uses the outer region's mode.
    """

    __slots__ = ("autocast", "hold", "hooks", "mode", "outer")

    def __init__(self, mode: StrictOperations | None) -> None:
        self.mode = mode
        is_outermost = mode is not None and StrictOperations.active() is None
        self.hooks = backward.shield_outer_checkpoint(is_outermost, type(mode) if mode else None)
        self.autocast = autocast_devices()
        # Compiled code would hide its operations, and builds its backward under the flags of a later time.
        # An export runs it eagerly anyway, apart from `torch.cond` and its like, which need the compiler.
        self.outer: Any = force_eager
        if export.is_recording():
            self.outer = recorded_without_autocast(self.autocast)
            self.autocast = []
        self.outer.__enter__()
        self.hold = FlagOverride(FP32)
        switch_autocast(self.autocast, False)
        strict_state.thread.regions += 1
        if self.hooks:
            self.hooks.__enter__()
        if self.mode:
            self.mode.__enter__()

    def close(self) -> None:
        try:
            if self.mode:
                self.mode.__exit__(None, None, None)
                self.mode.mark_nodes()
        finally:
            if self.hooks:
                self.hooks.__exit__(None, None, None)
            strict_state.thread.regions -= 1
            switch_autocast(self.autocast, True)
            self.hold.release()
            self.outer.__exit__(None, None, None)


def _tell_half_weights(site: object) -> None:
    """Warn that the weights are 16-bit: through the guard if one is running, and otherwise once for each site."""
    if strict_state.run.tell_half_weights:
        strict_state.run.tell_half_weights()
    elif site not in _told_of_half_weights:
        _told_of_half_weights.add(site)
        warnings.warn(f"strict_fp32: {HALF_WEIGHTS}", PrecisionGuardWarning, stacklevel=2)


def call_strictly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if export.notice():
        return exported_block.call(function, args, kwargs, _has_half_module(function, args))
    if torch.compiler.is_compiling() and strict_state.run.stage_is_strict:
        return function(*args, **kwargs)
    return _call_in_region(function, args, kwargs)


@never_compiled
def _call_in_region(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    half_arguments = upcast.has_half((args, kwargs), depth=4)
    autocast = autocast_devices()
    half_weights = strict_state.half_weights()
    outer = StrictOperations.active()
    if not (half_arguments or autocast or half_weights) and _is_covered(outer):
        with overriding(INHERIT):  # The function may write the flags itself.
            result = function(*args, **kwargs)
        if outer:
            outer.track(result)
        return result
    operations = outer or StrictOperations(upcasts=False)
    was_upcasting = operations.upcasts
    # A 16-bit module is not upcast: its kernels may need 16-bit input, and its results may escape without narrowing.
    upcasts = was_upcasting or bool(autocast) or not (half_arguments and _has_half_module(function, args))
    with ExitStack() if half_arguments and upcasts else _NOTHING as undo:
        if undo:
            args, kwargs = upcast.upcast_arguments((args, kwargs), undo, {})
        region = Region(None if outer or is_packed(args) else operations)
        try:
            operations.upcasts = upcasts
            result = function(*args, **kwargs)
            operations.track(result if isinstance(result, torch.Tensor) else tree_leaves(result))
        finally:
            operations.upcasts = was_upcasting
            region.close()
    half_weights = half_weights or operations.half_weights
    if (half_weights or not upcasts) and not outer:
        _tell_half_weights(getattr(function, "__code__", type(function)))
    if half_weights and upcasts and not autocast and not was_upcasting:
        return upcast.narrow(result, half_weights)
    return result


def _is_covered(outer: StrictOperations | None) -> bool:
    """Return whether the run or an outer region already does all that a new region would."""
    if outer is None:
        return strict_state.run.holds_fp32 and _flags.all_strict()
    return strict_state.thread.regions > 0 and saved_tensor_hooks() is None and _flags.all_strict()


def is_packed(args: tuple[Any, ...]) -> bool:
    """Return whether the input is the nested tensor into which ``TransformerEncoder`` packs its batch for inference.

    The encoder's layers then refuse to run under any mode.
    """
    tensors = [item for item in args[:2] if isinstance(item, torch.Tensor) and item.is_nested]
    return bool(tensors) and tensors[0].layout == torch.strided and not tensors[0].requires_grad


def _has_half_module(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Return whether the function's owner, or an argument, is a module whose first weight is 16-bit."""
    modules = [item for item in (getattr(function, "__self__", None), *args) if isinstance(item, nn.Module)]
    for module in modules:
        for weight in module.parameters():  # In torch 2.6, dynamo cannot trace `next` with a default.
            if weight.dtype in HALF_DTYPES:
                return True
            break
    return False


class _BlockOperations(StrictOperations):
    """The mode of a ``with`` block, which dynamo never compiles.

    The block may be in a compiled function, where dynamo would go on to compile the mode itself.
    """

    @never_compiled
    def __torch_function__(self, *args: Any, **kwargs: Any) -> Any:
        return StrictOperations.__torch_function__(self, *args, **kwargs)


class _OpenBlocks(threading.local):
    """The ``with`` blocks that this thread is in."""

    def __init__(self) -> None:
        self.regions: list[Region] = []


_blocks = _OpenBlocks()


class _Strict(AbstractContextManager[None]):
    """What ``strict_fp32()`` returns: a context manager that can also decorate."""

    @never_compiled
    def __enter__(self) -> None:
        export.notice()
        mode = None
        if StrictOperations.active() is None:
            is_held = strict_state.run.holds_fp32 and not autocast_devices() and _flags.all_strict()
            # Under 16-bit weights, float32 results could not be narrowed again for the layers after the block.
            kind = StrictOperations if export.is_recording() else _BlockOperations
            mode = kind(upcasts=not strict_state.half_weights(), hooks_nodes=not is_held)
        _blocks.regions.append(Region(mode))

    @never_compiled
    def __exit__(self, *exception: object) -> None:
        region = _blocks.regions.pop()
        caller = sys._getframe(2)
        try:
            if operations := StrictOperations.active():
                operations.track_variables(caller)
        finally:
            region.close()
        if region.mode and (region.mode.half_weights or not region.mode.upcasts):
            _tell_half_weights(caller.f_code)

    def __call__(self, function: _F) -> _F:
        return _decorate(function)

    def __repr__(self) -> str:
        """Return the advice on graph breaks, as torch 2.6 shows only the repr of a block that it cannot compile."""
        return f"<{NEEDS_GRAPH_BREAK}>"


@overload
def strict_fp32(function: _F, /) -> _F: ...
@overload
def strict_fp32() -> _Strict: ...
def strict_fp32(function: Any = None, /) -> Any:
    """Run code in IEEE float32, with no TF32 and no autocast, in forward and in every order of backward.

    Use it as ``@strict_fp32``, ``@strict_fp32()`` or ``with strict_fp32():``. It needs no Trainer and no guard. 16-bit
    tensors that enter are computed in float32, and float64 stays float64.

    Args:
        function: The function, method or module instance to mark. A module is marked in place and for good.

    Returns:
        The marked function or module. With no argument, a context manager that also works as a decorator.

    Raises:
        TypeError: If ``function`` is a class, is not callable, or is a generator or an async function.
    """
    if function is not None:
        return _decorate(function)
    if not torch.compiler.is_compiling():
        return _Strict()
    if export.notice():
        return exported_block.ExportedBlock()
    return nullcontext() if strict_state.run.stage_is_strict else _Strict()


vars(strict_fp32)["__prepare_scriptable__"] = functools.partial(scripting.instead, scripting.strict_block)


def _decorate(function: Any) -> Any:
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(_decorate(function.__func__))
    if isinstance(function, nn.Module):
        from .modules import mark_module

        mark_module(function, ExitStack())
        return function
    return wrap_strictly(function, call_strictly)


def wrap_strictly(function: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper that counts as marked and runs ``call(function, args, kwargs)``."""
    check_markable(function)

    _call_, _function_ = call, function  # TorchScript lets these names hide the user's globals, so they are unusual.

    def strict_function(*args: Any, **kwargs: Any) -> Any:
        return _call_(_function_, args, kwargs)

    marked = functools.update_wrapper(scripting.scriptable(strict_function, function), function)
    setattr(marked, _TAG, True)
    return marked


def check_markable(function: object) -> None:
    if inspect.isclass(function) or not callable(function):
        raise TypeError(f"strict_fp32 takes a function, a method or a module instance, not {function!r}.")
    if runs_later(function):
        raise TypeError(f"The body of {function!r} runs after the call returns. Put `with strict_fp32():` inside it.")


def runs_later(function: object) -> bool:
    """Return whether the body runs only after the call has returned, as in a generator or an async function."""
    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return any(test(function) for test in tests)


def is_marked(function: object) -> bool:
    return getattr(function, _TAG, False) is True
