"""What a strict region becomes while dynamo traces it for ``torch.export(strict=True)``.

An exported graph can hold types but no flags, and dynamo can trace neither a real region nor its mode. So this file
keeps a region's types and does nothing else.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._flags.autocast import HALF_DTYPES, autocast_devices
from .._utils.force_eager import constant_while_tracing
from .._utils.torch_private import function_mode_at, function_mode_count, tree_leaves, tree_map_only
from . import export, strict_state, upcast
from .casts import Strength, operation_name, without_half_dtypes
from .operations import TypedFunctionMode

_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


@constant_while_tracing
def _precision_guard_autocast() -> str:
    """Return the first device type that has autocast on, or an empty string."""
    devices = autocast_devices()
    return devices[0] if devices else ""


def _computes(func: Callable[..., Any]) -> bool:
    """Return whether an operation should get float32 copies, which holds unless it writes or does no arithmetic."""
    name = operation_name(func)
    is_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
    return not is_in_place and name not in upcast.NO_ARITHMETIC


@constant_while_tracing
def _precision_guard_has_half() -> bool:
    """Return whether the export was given 16-bit weights or inputs."""
    given = list(export.exporter_frames()[-1].f_locals.values())
    weights = [weight for value in given if isinstance(value, nn.Module) for weight in value.parameters()]
    return upcast.has_half([*given, *weights], depth=4)


def _upcast(tensor: Tensor) -> Tensor:
    if tensor.dtype not in HALF_DTYPES:
        return tensor
    # The graph would assert the type that `float()` gets, and the exporter works that out with autocast off.
    return tensor.type_as(tensor.new_empty(0, dtype=torch.float32))


def _upcast_all(values: Any) -> Any:
    return tree_map_only(Tensor, _upcast, values)


class _TracedOperations(TypedFunctionMode):
    """A mode that gives each operation float32 operands, with autocast off for ``device``."""

    def __init__(self, overrides_casts: bool, device: str) -> None:
        super().__init__()
        self.overrides_casts = overrides_casts
        self.device = device
        self.is_on = True
        self.last_cast_dtype: torch.dtype | None = None
        self.last_operand_dtype: torch.dtype | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        device = self.device
        if not self.is_on or "out" in kwargs or not _computes(func):
            return func(*args, **kwargs)
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and value.dtype in HALF_DTYPES:
                self.last_operand_dtype = value.dtype
        args, kwargs = _upcast_all((args, kwargs))
        if self.overrides_casts:
            func, args, kwargs, named = without_half_dtypes(func, args, kwargs)
            if named:  # A branch of `torch.cond` may write to nothing outside it.
                self.last_cast_dtype = named
            device = _precision_guard_autocast()
        if not device:
            return func(*args, **kwargs)
        # Dynamo enters autocast only by a `with` statement, so the block cannot keep one open.
        with torch.autocast(device, enabled=False):
            return func(*args, **kwargs)


class ExportedBlock:
    """The ``with`` block of a strict region while dynamo traces an export.

    If no 16-bit type is known to be in use, it does nothing, and the graph is that of the unmarked code.
    """

    def __init__(self, strength: Strength, has_half: bool = False) -> None:
        device = _precision_guard_autocast()
        overrides_casts = strength != Strength.STRICT
        is_needed = device or has_half or overrides_casts or _precision_guard_has_half()
        self.mode = _TracedOperations(overrides_casts, device) if is_needed else None

    def __enter__(self) -> None:
        if self.mode is not None:
            self.mode.__enter__()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.mode is not None:
            self.mode.__exit__(None, None, None)


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], has_half_weights: bool) -> Any:
    """Call a marked function in an :class:`ExportedBlock`. A 16-bit module outside autocast is called as it is."""
    if has_half_weights and not _precision_guard_autocast():
        return function(*args, **kwargs)
    has_half = upcast.has_half((args, kwargs), depth=4)
    if has_half:
        args, kwargs = _upcast_all((args, kwargs))
    with ExportedBlock(Strength.STRICT, has_half):
        return function(*args, **kwargs)


def narrowed(value: Any) -> Any:
    """Cast a block's result back to 16 bits, as ``execution.narrowed`` does outside an export."""
    modes = [function_mode_at(index) for index in range(function_mode_count())]
    overriding = [mode for mode in modes if isinstance(mode, _TracedOperations) and mode.overrides_casts]
    mode = overriding[0]
    dtype = strict_state.run.half_weights or mode.last_cast_dtype or mode.last_operand_dtype
    if dtype is None or len(overriding) > 1:
        return value
    mode.is_on = False
    value = upcast.narrow(value, dtype)
    mode.is_on = True
    return value
