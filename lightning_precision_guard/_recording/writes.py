"""Tells, before a call of one of torch's functions, which of its tensors it will write to."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .entries import result_tensors

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_WRITE_FIRST = frozenset(("__setitem__", "__set__", *(f"__i{operator}__" for operator in _OPERATORS)))


def property_of(function: Callable[..., Any]) -> str | None:
    """Return the name of the tensor's property that a function reads or assigns, or None if it is no such function."""
    if getattr(function, "__name__", "") in ("__get__", "__set__"):
        return str(getattr(getattr(function, "__self__", None), "__name__", ""))
    return None


def keeps_elements(function: Callable[..., Any]) -> bool:
    """Return whether a function that writes to a tensor changes only whether that requires a gradient."""
    name = property_of(function) or getattr(function, "__name__", "")
    return name in ("requires_grad", "requires_grad_", "detach_")


def written_by(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that a call writes to, going by torch's conventions for names and keywords.

    A write that this misses makes the replay differ from the real step, and the recording is then not trusted.
    """
    name = str(getattr(function, "__name__", "")).partition(".")[0]
    if str(getattr(function, "__module__", "")).startswith("torch.distributed"):
        return result_tensors((args, kwargs))
    if "out" in kwargs:
        return result_tensors(kwargs["out"])
    is_in_place = name in _WRITE_FIRST or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    if is_in_place:
        return result_tensors(args[0] if args else next(iter(kwargs.values())))
    if name == "embedding" and kwargs.get("max_norm") is not None:
        return result_tensors(args[1])
    if name == "batch_norm" and kwargs.get("training"):
        return result_tensors(args[1:3])
    if name == "instance_norm" and kwargs.get("use_input_stats"):
        return result_tensors((kwargs.get("running_mean"), kwargs.get("running_var")))
    return []
