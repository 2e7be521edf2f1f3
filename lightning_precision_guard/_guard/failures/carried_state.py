"""Repairs the state that a model carries from step to step, which one NaN in a forward pass would spoil for good.

BatchNorm's statistics, an RNN's hidden state, a queue of embeddings and a running mean of the loss are such state.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ..._utils.containers import Path, leaves
from ..._utils.torch_private import is_freed

_LARGEST_COPY = 2**18
_MOST_ITEMS = 64
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))

_Place = tuple[nn.Module, str, Path]


class CarriedState:
    """A copy of the modules' small buffers, tensor attributes and float attributes at one moment."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._saved: dict[tuple[int, str, Path], Tensor | float] = {}
        for (module, name, path), value in self._values():
            if isinstance(value, float):
                self._saved[id(module), name, path] = value
            elif value.numel() <= _LARGEST_COPY:
                self._saved[id(module), name, path] = value.detach().clone()

    def repair(self, undo: ExitStack) -> None:
        """Give each number that is no longer finite its saved value, until ``undo`` closes.

        Without a saved value, a NaN becomes zero. An infinity then stays, as it may be a mask.
        """
        for (module, name, path), value in list(self._values()):
            saved = self._saved.get((id(module), name, path))
            if isinstance(value, Tensor):
                _repair_tensor(value, saved, undo)
            elif not path and not math.isfinite(value) and isinstance(saved, float):
                undo.callback(vars(module).__setitem__, name, value)
                vars(module)[name] = saved

    def _values(self) -> Iterator[tuple[_Place, Tensor | float]]:
        for module in self._modules:
            buffers = dict(module.named_buffers(recurse=False))
            for name, attribute in (vars(module) | buffers).items():
                if name in _MODULE_ATTRIBUTES:
                    continue
                for path, value in islice(leaves(attribute, is_leaf=_is_not_small_container), _MOST_ITEMS):
                    if type(value) is float or _is_plain_float_tensor(value):
                        yield (module, name, path), value


def _is_not_small_container(value: Any) -> bool:
    return type(value) not in (tuple, list, dict) or len(value) > _MOST_ITEMS


def _is_plain_float_tensor(value: object) -> bool:
    if type(value) is not Tensor or value.dtype not in _FLOATS:
        return False
    return value.layout == torch.strided and not (
        value.is_meta or value.is_nested or value.is_inference() or is_freed(value)
    )


def _repair_tensor(tensor: Tensor, saved: Tensor | float | None, undo: ExitStack) -> None:
    # Writing through `data` keeps the version counter, so a graph that has saved the tensor does not raise.
    elements = tensor.data
    if isinstance(saved, Tensor) and saved.shape == elements.shape:
        replacement = saved.to(elements)
        is_spoiled = replacement.isfinite() & ~elements.isfinite()
    else:
        replacement = elements.new_zeros(())
        is_spoiled = elements.isnan()
    if is_spoiled.any() and 0 not in elements.stride():
        undo.callback(elements.copy_, elements.clone())
        elements.copy_(torch.where(is_spoiled, replacement, elements))
