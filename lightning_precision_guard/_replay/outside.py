"""Which of the values outside the module and the batch a replay must not share with the real step.

Tensors and what holds them can change training, and are isolated. The rest, such as a list of numbers or a client of
some service, may be anybody's, and is left alone.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn

from . import kinds
from .caches import CACHE

_CONTAINERS = (list, deque, dict, OrderedDict, defaultdict)
_LARGE_TENSOR = 2**24
_LARGE_CONTAINER = 4096
_ITEMS_LOOKED_AT = 64


def is_always_isolated(value: Any) -> bool:
    kind = type(value)
    followed = (FunctionType, CACHE, *kinds.STATEFUL)
    return (
        issubclass(type(value.__self__) if kind is MethodType else kind, followed)
        or kinds.is_callback(kind)
        or (issubclass(kind, Tensor) and value.requires_grad)
    )


def is_training_data(value: Any) -> bool:
    """A large tensor is taken for a data set, which the step only reads, and whose copy might not fit."""
    if issubclass(type(value), Iterator):
        return True
    sizes = list(_sizes(value.__self__ if type(value) is MethodType else value, depth=3))
    return bool(sizes) and max(sizes) <= _LARGE_TENSOR


def keep_free_of_tensors(value: Any, undo: ExitStack, depth: int = 2) -> None:
    """For what stays shared, as a hook's empty list of features. If the replay puts tensors in, they are taken out."""
    container = _contents(value)
    if type(container) not in _CONTAINERS or len(container) > _LARGE_CONTAINER:
        return
    before = container.copy()

    def take_out() -> None:
        known = set(map(id, _items(before)))
        if any(any(_sizes(item, depth=2)) for item in list(_items(container)) if id(item) not in known):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)

    undo.callback(take_out)
    for item in islice(_items(before), _ITEMS_LOOKED_AT if depth else 0):
        keep_free_of_tensors(item, undo, depth - 1)


def _sizes(value: Any, depth: int) -> Iterator[int]:
    """One positive number for each tensor, array, module and generator near the top of ``value``."""
    kind = type(value)
    if issubclass(kind, (Tensor, np.ndarray)):
        is_lazy = nn.parameter.is_lazy(value)
        yield 1 if is_lazy else max(1, value.numel() if isinstance(value, Tensor) else value.size)
    elif issubclass(kind, kinds.STATEFUL):
        yield 1
    elif depth and kind not in kinds.ATOMS:
        for item in list(islice(_items(_contents(value)), _ITEMS_LOOKED_AT)):
            yield from _sizes(item, depth - 1)


def _contents(value: Any) -> Any:
    """A container itself, or a plain object's attributes."""
    kind = type(value)
    if issubclass(kind, (*_CONTAINERS, tuple)):
        return value
    is_opaque = issubclass(kind, (*kinds.CONSTANTS, *kinds.STATEFUL, FunctionType)) or kinds.is_framework(kind)
    return object.__getattribute__(value, "__dict__") if kind.__dictoffset__ and not is_opaque else ()


def _items(container: Any) -> Any:
    return dict.values(container) if isinstance(container, dict) else container
