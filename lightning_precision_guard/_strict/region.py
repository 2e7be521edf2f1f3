"""``strict_fp32``, the decorator and the context manager with which a user asks for a strict region."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, overload

from torch import nn

from . import scripting
from .casts import Strength
from .execution import HALF_WEIGHTS, StrictBlock, call_strictly, traceable_block, wrap_strictly
from .mark_registry import is_marked
from .modules import mark_module

__all__ = ["HALF_WEIGHTS", "call_strictly", "is_marked", "strict_fp32"]

_F = TypeVar("_F", bound=Callable[..., Any])


class _BlockOrDecorator(StrictBlock):
    """What ``strict_fp32()`` returns: a context manager that can also decorate."""

    def __call__(self, function: _F) -> _F:
        marked: _F = _decorate(function)
        return marked


@overload
def strict_fp32(function: _F, /) -> _F: ...
@overload
def strict_fp32() -> _BlockOrDecorator: ...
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

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import strict_fp32
        >>> @strict_fp32
        ... def gram(x):
        ...     return x @ x.T
        >>> x = torch.ones(4, 4)
        >>> with torch.autocast("cpu", torch.bfloat16):
        ...     print((x @ x.T).dtype, gram(x).dtype)
        torch.bfloat16 torch.float32
        >>> with torch.autocast("cpu", torch.bfloat16), strict_fp32():
        ...     print((x @ x.T).dtype)
        torch.float32
    """
    if function is not None:
        return _decorate(function)
    traceable = traceable_block(Strength.STRICT)
    return _BlockOrDecorator() if traceable is None else traceable


vars(strict_fp32)["__prepare_scriptable__"] = functools.partial(scripting.compile_instead, scripting.scripted_block)


def _decorate(function: Any) -> Any:
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(_decorate(function.__func__))
    if isinstance(function, nn.Module):
        never_closed = ExitStack()
        mark_module(function, never_closed)
        return function
    return wrap_strictly(function, call_strictly)
