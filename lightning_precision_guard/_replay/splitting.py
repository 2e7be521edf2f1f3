"""Cuts a batch down to its first samples, for a replay that does not fit in memory."""

from collections import Counter
from collections.abc import Callable
from traceback import walk_tb
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._utils.containers import UNVISITED, is_tensor, leaves, replace_leaves
from .._utils.errors import MORE_MEMORY, NoRoom, UnsafeToReplay
from .._utils.user_code import place_among


def leading_samples(arguments: Any, share: float, before_write: Callable[[Any], object]) -> Any:
    """Return a step's arguments with only this share of their samples.

    Containers other than tuples are changed in place, after a call of ``before_write``.

    Raises:
        UnsafeToReplay: If the rows of the batch may not be independent samples.
    """
    size = _sample_count([leaf for _, leaf in leaves(arguments)])
    kept = max(1, int(size * share))

    def is_one_string_a_sample(value: Any) -> bool:
        return type(value) in (tuple, list) and len(value) == size and all(type(item) is str for item in value)

    def cut(leaf: Any) -> Any:
        is_one_row_a_sample = is_tensor(leaf) and leaf.shape[:1] == (size,)
        return leaf[:kept] if is_one_row_a_sample or is_one_string_a_sample(leaf) else leaf

    return replace_leaves(arguments, cut, before_write, is_leaf=is_one_string_a_sample)


def fails_when_split(error: BaseException) -> UnsafeToReplay:
    """Return the reason to skip a check whose reference raised on a part of the batch."""
    place = place_among(reversed(list(walk_tb(error.__traceback__)))) or "the step"
    return _cannot_split(f"{place} raises {type(error).__name__} on a part of it")


def _sample_count(parts: list[Any]) -> int:
    """Return the number of samples in a batch's parts, and raise if the batch cannot safely be split."""
    for part in parts:
        if part is UNVISITED:
            raise _cannot_split("it has too many parts")
        if _is_opaque(part):
            raise _cannot_split(f"the samples in its {_describe(part)} cannot be told apart")
    tensors = [part for part in parts if is_tensor(part) and part.dim() > 0]
    lengths = Counter(map(len, tensors))
    size = max(lengths, key=lengths.__getitem__, default=0)
    # Integers beside tensors of another length may be indices, as a graph's edges and the offsets of packed sequences
    # are. A single row of floats does not count, since it is broadcast.
    has_other_rows = any(len(tensor) != size and (len(tensor) > 1 or _is_integer(tensor)) for tensor in tensors)
    if has_other_rows and any(map(_is_integer, tensors)):
        raise _cannot_split("its tensors differ in length, and its integers may index their rows, as a graph's do")
    if size < 2:
        raise _cannot_split("it has no more than one sample")
    return size


def _is_opaque(part: Any) -> bool:
    """Return whether a part of a batch holds data that cannot be cut along with the tensors."""
    cls = type(part)
    if is_tensor(part):
        return part.layout != torch.strided or part.is_nested
    if issubclass(cls, np.ndarray):
        return part.ndim > 0 and part.dtype.kind in "iu"
    return hasattr(cls, "to") and not issubclass(cls, nn.Module)  # Lightning moves such an object to the device.


def _describe(part: Any) -> str:
    return "sparse or nested tensor" if is_tensor(part) else type(part).__name__


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype in (torch.bool, torch.uint8))


def _cannot_split(reason: str) -> UnsafeToReplay:
    return NoRoom(f"a replay ran out of memory, and the batch cannot be split: {reason}. {MORE_MEMORY}")
