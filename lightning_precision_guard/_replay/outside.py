"""Which of the values outside the module and the batch a replay must not share with the real step.

Tensors and what holds them can change training, and are isolated. The rest, such as a list of numbers or a client of
some service, may be anybody's, and is left alone.
"""

import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor

from . import kinds
from .caches import CACHE

_CONTAINERS = (list, deque, dict, OrderedDict, defaultdict)
_LARGE_TENSOR = 2**24
_MOST_BYTES = 2**26
_MOST_PARTS = 2048
_ITEMS_LOOKED_AT = 64


def is_always_isolated(value: Any) -> bool:
    kind = type(value)
    followed = (FunctionType, CACHE, *kinds.STATEFUL)
    return (
        issubclass(type(value.__self__) if kind is MethodType else kind, followed)
        or kinds.is_callback(kind)
        or (issubclass(kind, Tensor) and value.requires_grad)
    )


def is_training_data(value: Any, share: Callable[[Any], object]) -> bool:
    """A data set is not: the step only reads it, and its copy might not fit. Each huge tensor goes to ``share``."""
    if issubclass(type(value), Iterator) or kinds.is_writer(type(value)):
        return True
    value = value.__self__ if type(value) is MethodType else value
    if not _holds_tensors(value, depth=3):
        return False
    pending, seen, copied_bytes = [value], {id(value)}, 0
    for part in pending:
        if not issubclass(type(part), (Tensor, np.ndarray)):
            if len(items := _items(_contents(part))) + len(pending) > _MOST_PARTS:
                return False
            new = {id(item): item for item in list(items) if type(item) not in kinds.ATOMS and id(item) not in seen}
            seen.update(new)
            pending += new.values()
        elif type(part) in (Tensor, np.ndarray) and not getattr(part, "is_nested", False):
            if math.prod(part.shape) > _LARGE_TENSOR and not getattr(part, "requires_grad", False):
                share(part)
            elif isinstance(part, np.ndarray):
                copied_bytes += math.prod(part.shape) * part.itemsize
    return copied_bytes <= _MOST_BYTES


def keep_free_of_tensors(value: Any, undo: ExitStack, depth: int = 2) -> None:
    """For what stays shared, as a hook's empty list of features. If the replay puts tensors in, they are taken out."""
    container = _contents(value)
    if type(container) not in _CONTAINERS or len(container) > _MOST_PARTS:
        return
    before = container.copy()

    def take_out() -> None:
        known = set(map(id, _items(before)))
        if any(_holds_tensors(item, depth=2) for item in list(_items(container)) if id(item) not in known):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)

    undo.callback(take_out)
    for item in islice(_items(before), _ITEMS_LOOKED_AT if depth else 0):
        keep_free_of_tensors(item, undo, depth - 1)


def _holds_tensors(value: Any, depth: int) -> bool:
    """Or arrays, modules or generators, near its top."""
    if issubclass(type(value), (Tensor, np.ndarray, *kinds.STATEFUL)):
        return True
    items = list(islice(_items(_contents(value)), _ITEMS_LOOKED_AT)) if depth and type(value) not in kinds.ATOMS else ()
    return any(_holds_tensors(item, depth - 1) for item in items)


def _contents(value: Any) -> Any:
    """A container itself, or a plain object's attributes."""
    kind = type(value)
    if issubclass(kind, (*_CONTAINERS, tuple)):
        return value
    is_opaque = issubclass(kind, (*kinds.CONSTANTS, *kinds.STATEFUL, FunctionType)) or kinds.is_framework(kind)
    return object.__getattribute__(value, "__dict__") if kind.__dictoffset__ and not is_opaque else ()


def _items(container: Any) -> Any:
    return dict.values(container) if isinstance(container, dict) else container
