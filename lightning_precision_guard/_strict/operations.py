"""Sees each torch operation of a strict region, to widen its 16-bit operands and to find its autograd nodes."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from .._autocast import HALF_DTYPES
from .._torch_private import (
    function_mode_at,
    function_mode_count,
    next_sequence_number,
    saved_tensor_hooks,
    tree_leaves,
    view_base,
    wrapped_by_transform,
)
from . import backward, widening

_STARTS_BACKWARD = (Tensor.backward, torch.autograd.grad)
_PRUNE_EVERY = 4096


class StrictOperations(TorchFunctionMode):
    def __init__(self, widens: bool = True) -> None:
        super().__init__()
        self.widens = widens
        self.half_weights: torch.dtype | None = None
        self._widened = self._recomputes = False
        self._first = next_sequence_number()
        # Tensors and not their nodes: a custom autograd function's result gets its node only after we saw it.
        self._results: list[weakref.ref[Tensor]] = []
        self._prune_at = _PRUNE_EVERY

    @staticmethod
    def active() -> "StrictOperations | None":
        for index in range(function_mode_count()):
            if isinstance(mode := function_mode_at(index), StrictOperations):
                return mode
        return None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _STARTS_BACKWARD or func is torch.autograd.backward:
            self.mark_nodes()
            # Each thread numbers its own nodes, so a graph that this pass builds has to be built here.
            with torch.autograd.set_multithreading_enabled(False):
                result = func(*args, **kwargs)
        elif self.widens and widening.has_half((*args, *kwargs.values())) and widening.computes(func):
            self._note_widening(args, kwargs)
            result = widening.call_widened(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if args and (result is None or result is args[0]) and isinstance(args[0], Tensor):
            self.track((args[0], view_base(args[0])))
        else:
            self.track(result)
        return result

    def track(self, result: Any) -> None:
        if isinstance(result, Tensor):
            self._results.append(weakref.ref(result))
        elif isinstance(result, (tuple, list)):
            self._results += [weakref.ref(item) for item in result if isinstance(item, Tensor)]
        else:
            return
        self._recomputes = self._recomputes or saved_tensor_hooks() is not None
        if len(self._results) > self._prune_at:
            self._results = [reference for reference in self._results if reference() is not None]
            self._prune_at = 2 * len(self._results) + _PRUNE_EVERY

    def mark_nodes(self) -> None:
        if next_sequence_number() > self._first:
            make_mode = StrictOperations if self._widened else None
            backward.mark(self._nodes(), self._first, recomputes=self._recomputes, make_mode=make_mode)
        self._first, self._results = next_sequence_number(), []

    def _nodes(self) -> Iterator[Node | None]:
        for reference in self._results:
            tensor = reference()
            while tensor is not None:
                try:
                    yield tensor.grad_fn
                except RuntimeError:  # A view that an in-place write has put beyond autograd's use.
                    break
                tensor = wrapped_by_transform(tensor)

    def _note_widening(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._widened = True
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, torch.nn.Parameter) and value.dtype in HALF_DTYPES:
                self.half_weights = value.dtype
