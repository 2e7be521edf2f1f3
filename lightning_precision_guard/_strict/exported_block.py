"""A strict region that dynamo can trace, for ``torch.export(strict=True)``. It keeps the types, and sets no flags."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._flags.autocast import HALF_DTYPES, autocast_devices
from .._utils.torch_private import function_mode_at, function_mode_count, tree_leaves, tree_map_only
from . import export, strict_state, upcast

_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


@torch.compiler.assume_constant_result
def _precision_guard_autocast() -> str:
    """Return the first device type that has autocast on, or an empty string."""
    return "".join(autocast_devices()[:1])


@torch.compiler.assume_constant_result
def _precision_guard_name(func: object) -> str:
    return getattr(func, "__name__", "").partition(".")[0]


operation_name = _precision_guard_name
"""Return the name of an operation, without its overload. Dynamo cannot trace the reading of a built-in's name."""


def _computes(func: Callable[..., Any]) -> bool:
    """Return whether an operation should get float32 copies, which holds unless it writes or does no arithmetic."""
    name = operation_name(func)
    return not (name in _WRITES or name in upcast.NO_ARITHMETIC or (name.endswith("_") and not name.endswith("__")))


@torch.compiler.assume_constant_result
def _precision_guard_has_half() -> bool:
    """Return whether the export was given 16-bit weights or inputs."""
    given = list(list(export.exporter_frames())[-1].f_locals.values())
    weights = [weight for value in given if isinstance(value, nn.Module) for weight in value.parameters()]
    return upcast.has_half([*given, *weights], depth=4)


def _widen(tensor: Tensor) -> Tensor:
    # The graph would assert the type that `float()` gets, and the exporter works that out with autocast off.
    return tensor.type_as(tensor.new_empty(0, dtype=torch.float32)) if tensor.dtype in HALF_DTYPES else tensor


def _widened(values: Any) -> Any:
    return tree_map_only(Tensor, _widen, values)


class _Widening(TorchFunctionMode):
    """A mode that gives each operation float32 operands. ``rewrite`` takes the 16-bit types out of a call."""

    def __init__(self, rewrite: Callable[..., Any] | None, device: str) -> None:
        super().__init__()
        self.rewrite = rewrite
        self.device = device
        self.is_on = True
        self.cast: torch.dtype | None = None
        self.widened: torch.dtype | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        device = self.device
        if not self.is_on or "out" in kwargs or not _computes(func):
            return func(*args, **kwargs)
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and value.dtype in HALF_DTYPES:
                self.widened = value.dtype
        args, kwargs = _widened((args, kwargs))
        if self.rewrite is not None:
            func, args, kwargs, named = self.rewrite(func, args, kwargs)
            if named:  # A branch of `torch.cond` may write to nothing outside it.
                self.cast = named
            device = _precision_guard_autocast()
        if not device:
            return func(*args, **kwargs)
        # Dynamo enters autocast only by a `with` statement, so the block cannot hold one open.
        with torch.autocast(device, enabled=False):
            return func(*args, **kwargs)


class ExportedBlock:
    """The ``with`` block of a strict region while dynamo traces an export.

    If no 16-bit type is known to be in use, it does nothing, and the graph is that of the unmarked code.
    """

    def __init__(self, rewrite: Callable[..., Any] | None = None, has_half: bool = False) -> None:
        device = _precision_guard_autocast()
        is_needed = device or has_half or rewrite is not None or _precision_guard_has_half()
        self.mode = _Widening(rewrite, device) if is_needed else None

    def __enter__(self) -> None:
        if self.mode is not None:
            self.mode.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if self.mode is not None:
            self.mode.__exit__(None, None, None)


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], has_half_weights: bool) -> Any:
    """Call a marked function in an :class:`ExportedBlock`. A 16-bit module outside autocast is called as it is."""
    if has_half_weights and not _precision_guard_autocast():
        return function(*args, **kwargs)
    has_half = upcast.has_half((args, kwargs), depth=4)
    if has_half:
        args, kwargs = _widened((args, kwargs))
    with ExportedBlock(None, has_half):
        return function(*args, **kwargs)


def narrowed(value: Any) -> Any:
    """Cast a block's result back to 16 bits, as ``casts.narrowed`` does outside an export."""
    modes = [function_mode_at(index) for index in range(function_mode_count())]
    overriding = [mode for mode in modes if isinstance(mode, _Widening) and mode.rewrite is not None]
    mode = overriding[0]
    dtype = strict_state.run.half_weights or mode.cast or mode.widened
    if dtype is None or len(overriding) > 1:
        return value
    mode.is_on = False
    value = upcast.narrow(value, dtype)
    mode.is_on = True
    return value
