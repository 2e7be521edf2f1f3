"""Strict regions that also undo the 16-bit casts, factories and autocast of the code inside them."""

import re
import sys
import threading
from collections.abc import Callable
from enum import IntEnum
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .._flags.autocast import HALF_DTYPES, autocast_devices, switch_autocast
from .._utils.torch_private import tree_leaves
from . import export, exported_block, strict_state, upcast
from .exported_block import operation_name
from .operations import STARTS_BACKWARD, StrictOperations
from .region import (
    NEEDS_GRAPH_BREAK,
    Region,
    call_strictly,
    is_packed,
    never_compiled,
    recorded_without_autocast,
    strict_fp32,
)

_METHODS = {"half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS = frozenset(("to", "type", "type_as", *_METHODS))
_TENSOR_TYPE = re.compile(r"(Half|BFloat16)(?=Tensor$)")
# In these calls the dtype says how to read existing memory, so it must not be changed.
_READS_BYTES = frozenset(("view", "frombuffer", "from_file"))
_REBUILDS_TENSORS = ("torch._utils", "torch.storage", "torch.serialization")
_default_dtype_lock = threading.RLock()


class Strength(IntEnum):
    """How much a mark or a pin changes. Each level includes the one before it.

    ``STRICT`` acts as ``strict_fp32`` does. ``OVERRIDES_CASTS`` also undoes the 16-bit casts, factories and autocast
    inside the code. ``NARROWS`` also casts the results back to 16 bits.
    """

    STRICT = 1
    OVERRIDES_CASTS = 2
    NARROWS = 3


def without_half_dtypes(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any], torch.dtype | None]:
    """Rewrite a call to ask for float32 wherever it names a 16-bit type.

    Returns:
        The new function, arguments and keywords, and the 16-bit type that the call named, if any.
    """
    name = operation_name(func)
    named = None
    if name in _METHODS:
        return Tensor.float, args, kwargs, _METHODS[name]
    if name in _READS_BYTES:
        return func, args, kwargs, None

    def widened(value: Any) -> Any:
        nonlocal named
        if isinstance(value, torch.dtype) and value in HALF_DTYPES:
            named = value
            return torch.float32
        if name == "type" and isinstance(value, (str, type)):
            text = value if isinstance(value, str) else f"{value.__module__}.{value.__name__}"
            if found := _TENSOR_TYPE.search(text):
                named = _METHODS[found[0].lower()]
                return _TENSOR_TYPE.sub("Float", text)
        return value

    args = tuple(map(widened, args))
    kwargs = {key: widened(value) for key, value in kwargs.items()}
    return func, args, kwargs, named


class CastOverride(StrictOperations):
    """The mode of a region in which no operation gives 16 bits.

    Inside a plain strict region, it is entered on top of that region's mode.
    """

    def __init__(self) -> None:
        super().__init__()
        self._cast: torch.dtype | None = None
        self._widened: torch.dtype | None = None

    @never_compiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        switch_autocast(devices := autocast_devices(), False)
        try:
            if func in STARTS_BACKWARD or not upcast.computes(func, args):
                return StrictOperations.__torch_function__(self, func, types, args, kwargs)
            return self._compute(func, types, args, kwargs or {})
        finally:
            switch_autocast(devices, True)

    def _compute(self, func: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        wide_func, wide_args, wide_kwargs, named = without_half_dtypes(func, args, kwargs)
        if named and _is_rebuilding():
            return func(*args, **kwargs)
        self._cast = named or self._cast
        result = self._call_with_wide_default(wide_func, types, wide_args, wide_kwargs)
        is_cast = operation_name(func) in _CASTS and (named or upcast.has_half((args[1:], kwargs)))
        if is_cast and args and result is args[0]:  # The caller counts on a copy, and may write to it.
            self.track(result := result.clone())
        return result

    def _call_with_wide_default(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operation with float32 as the default dtype, if the default is a 16-bit type.

        The default is process-wide, so it changes only for the length of an operation that may use it.
        """
        if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point() and args[0].dim()):
            with _default_dtype_lock:
                if (default := torch.get_default_dtype()) in HALF_DTYPES:
                    try:
                        torch.set_default_dtype(torch.float32)
                        return StrictOperations.__torch_function__(self, func, types, args, kwargs)
                    finally:
                        torch.set_default_dtype(default)
        return StrictOperations.__torch_function__(self, func, types, args, kwargs)

    def _call_upcast(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and value.dtype in HALF_DTYPES:
                self._widened = value.dtype
        return super()._call_upcast(func, args, kwargs)

    def _mode_for_backward(self) -> type[StrictOperations]:
        return CastOverride

    def narrow(self, value: Any) -> Any:
        """Cast the float32 tensors in ``value`` to the 16-bit type that the weights, casts or operands had.

        Call it while this mode is the innermost.
        """
        dtype = strict_state.half_weights() or self.half_weights or self._cast or self._widened
        if dtype is None or strict_state.thread.is_reference:  # In the reference, later layers are float32 too.
            return value
        self.__exit__(None, None, None)
        try:
            if any(isinstance(leaf, Tensor) and leaf.dtype == torch.float32 for leaf in tree_leaves(value)):
                value = upcast.narrow(value, dtype)
                self.track(tree_leaves(value))
            return value
        finally:
            self.__enter__()


class _RecordedCastOverride(CastOverride):
    """The :class:`CastOverride` that is used while ``torch.export`` records the operations."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        with recorded_without_autocast(autocast_devices() if upcast.computes(func, args) else []):
            return super().__torch_function__(func, types, args, kwargs)


def _is_rebuilding() -> bool:
    """Return whether the operation comes from torch's code for unpickling a tensor.

    That code makes an empty tensor and then points it at the saved bytes, so the dtype must stay.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("torch._dynamo.", "lightning_precision_guard.")):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") in _REBUILDS_TENSORS


class _OpenRegions(threading.local):
    """The regions that override casts on this thread."""

    def __init__(self) -> None:
        self.regions: list[Region] = []


_open = _OpenRegions()


class OverridingCasts:
    """The context manager that :func:`overriding_casts` returns, unless dynamo is tracing an export."""

    @never_compiled
    def __enter__(self) -> None:
        kind = _RecordedCastOverride if export.is_recording() else CastOverride
        _open.regions.append(Region(None if CastOverride.active() else kind()))

    @never_compiled
    def __exit__(self, *exception: object) -> None:
        region = _open.regions.pop()
        try:
            if operations := CastOverride.active():
                operations.track_variables(sys._getframe(2))
        finally:
            region.close()

    def __repr__(self) -> str:
        """Return the advice on graph breaks, as torch 2.6 shows only the repr of a block that it cannot compile."""
        return f"<{NEEDS_GRAPH_BREAK}>"


def overriding_casts() -> Any:
    """Return a context manager for a strict region that also overrides 16-bit casts."""
    return exported_block.ExportedBlock(without_half_dtypes) if export.notice() else OverridingCasts()


def narrowed(value: Any) -> Any:
    """Cast a result of the innermost ``overriding_casts`` block back to 16 bits, for the code after the block.

    The value stays as it is if an outer block overrides casts too.
    """
    return exported_block.narrowed(value) if export.notice() else _narrowed(value)


@never_compiled
def _narrowed(value: Any) -> Any:
    mode = _open.regions[-1].mode
    return mode.narrow(value) if isinstance(mode, CastOverride) else value


def evaluate(expression: Callable[[], Any], overrides_casts: bool, narrows: bool) -> Any:
    """Evaluate the expression of a pinned statement in a strict region. Compiled code calls this."""
    if export.notice():
        return _evaluate_in_block(expression, overrides_casts, narrows)
    if strict_state.run.stage_is_strict and not overrides_casts:
        return expression()
    return _evaluate_uncompiled(expression, overrides_casts, narrows)


@never_compiled
def _evaluate_uncompiled(expression: Callable[[], Any], overrides_casts: bool, narrows: bool) -> Any:
    return _evaluate_in_block(expression, overrides_casts, narrows)


def _evaluate_in_block(expression: Callable[[], Any], overrides_casts: bool, narrows: bool) -> Any:
    with overriding_casts() if overrides_casts else strict_fp32():
        value = expression()
        return narrowed(value) if narrows else value


def call_at(strength: Strength, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function in a strict region of the given strength."""
    if strength == Strength.STRICT:
        return call_strictly(function, args, kwargs)
    if export.notice():
        return _evaluate_in_block(lambda: call_strictly(function, args, kwargs), True, strength == Strength.NARROWS)
    return _call_overriding(function, args, kwargs, strength == Strength.NARROWS)


@never_compiled
def _call_overriding(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], narrows: bool) -> Any:
    # torch's own Python functions hand themselves to the mode, which calls them again with the mode off.
    if _open.regions and str(getattr(function, "__module__", "")).startswith("torch.") and not CastOverride.active():
        return function(*args, **kwargs)
    if is_packed(args):
        return call_strictly(function, args, kwargs)
    with OverridingCasts():
        result = call_strictly(function, args, kwargs)
        return narrowed(result) if narrows else result
