"""The strengths of a strict region, and the mode that undoes the 16-bit casts, factories and autocast inside one."""

import re
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from .._flags.autocast import HALF_DTYPES, autocast_devices, autocast_dtype, recorded_without_autocast, switch_autocast
from .._utils.containers import tensors_in
from .._utils.force_eager import constant_while_tracing
from .._utils.frames import module_of
from . import strict_state, upcast
from .graph_breaks import never_compiled
from .operations import STARTS_BACKWARD, StrictOperations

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

    Pickles of release 0.1 name this class in this module, and all pickles store its numbers.
    """

    STRICT = 1
    OVERRIDES_CASTS = 2
    NARROWS = 3


@constant_while_tracing
def _precision_guard_name(func: object) -> str:
    return str(getattr(func, "__name__", "")).partition(".")[0]


operation_name = _precision_guard_name
"""Return the name of an operation, without its overload. Dynamo cannot trace the reading of a built-in's name."""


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

    def in_float32(value: Any) -> Any:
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

    args = tuple(map(in_float32, args))
    kwargs = {key: in_float32(value) for key, value in kwargs.items()}
    return func, args, kwargs, named


class CastOverride(StrictOperations):
    """The mode of a region in which no operation gives 16 bits.

    Inside a plain strict region, it is entered on top of that region's mode.
    """

    def __init__(self) -> None:
        super().__init__()
        self._last_cast_dtype: torch.dtype | None = None
        self._last_operand_dtype = autocast_dtype()  # Autocast would have cast the operands to it.

    @never_compiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        devices = autocast_devices()
        switch_autocast(devices, False)
        try:
            if func in STARTS_BACKWARD or not upcast.computes(func, args):
                return StrictOperations.__torch_function__(self, func, types, args, kwargs)
            return self._compute(func, types, args, kwargs or {})
        finally:
            switch_autocast(devices, True)

    def _compute(self, func: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operation in float32, whatever 16-bit type it names or its operands have."""
        new_func, new_args, new_kwargs, named_dtype = without_half_dtypes(func, args, kwargs)
        if named_dtype and _is_unpickling():
            return func(*args, **kwargs)
        self._last_cast_dtype = named_dtype or self._last_cast_dtype
        result = self._call_with_float32_default(new_func, types, new_args, new_kwargs)
        casts_to_half = operation_name(func) in _CASTS and (named_dtype or upcast.has_half((args[1:], kwargs)))
        if casts_to_half and args and result is args[0]:  # The caller counts on a copy, and may write to it.
            result = result.clone()
            self.track(result)
        return result

    def _call_with_float32_default(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run an operation with float32 as the default dtype, if the default is a 16-bit type.

        The default is process-wide, so it changes only for the length of an operation that may use it.
        """
        first = args[0] if args else None
        operand_sets_dtype = isinstance(first, Tensor) and first.is_floating_point() and first.dim() > 0
        if not operand_sets_dtype:
            with _default_dtype_lock:
                default = torch.get_default_dtype()
                if default in HALF_DTYPES:
                    try:
                        torch.set_default_dtype(torch.float32)
                        return StrictOperations.__torch_function__(self, func, types, args, kwargs)
                    finally:
                        torch.set_default_dtype(default)
        return StrictOperations.__torch_function__(self, func, types, args, kwargs)

    def _note_half_operand(self, operand: Tensor) -> None:
        super()._note_half_operand(operand)
        self._last_operand_dtype = operand.dtype

    def _mode_for_backward(self) -> type[StrictOperations]:
        return CastOverride

    def narrow(self, value: Any) -> Any:
        """Cast the float32 tensors in ``value`` to the 16-bit type that the weights, casts or operands had.

        Call it while this mode is the innermost.
        """
        dtype = strict_state.half_weights() or self.half_weights or self._last_cast_dtype or self._last_operand_dtype
        if dtype is None or strict_state.thread.is_reference:  # In the reference, later layers are float32 too.
            return value
        self.__exit__(None, None, None)
        try:
            if any(tensor.dtype == torch.float32 for tensor in tensors_in(value)):
                value = upcast.narrow(value, dtype)
                self.track(tensors_in(value))
            return value
        finally:
            self.__enter__()


class RecordedCastOverride(CastOverride):
    """The :class:`CastOverride` that is used while ``torch.export`` records the operations."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo traces the branches of `torch.cond` with the active modes.
            return func(*args, **(kwargs or {}))
        with recorded_without_autocast(autocast_devices() if upcast.computes(func, args) else []):
            return super().__torch_function__(func, types, args, kwargs)


def _is_unpickling() -> bool:
    """Return whether the operation comes from torch's code for unpickling a tensor.

    That code makes an empty tensor and then points it at the saved bytes, so the dtype must stay.
    """
    caller = upcast.operation_caller()
    return caller is not None and module_of(caller) in _REBUILDS_TENSORS
