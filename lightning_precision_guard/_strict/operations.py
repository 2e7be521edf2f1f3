"""Sees each torch operation of a strict region, to widen its 16-bit operands and to find its autograd nodes."""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._flags.autocast import HALF_DTYPES
from .._utils.torch_private import (
    function_mode_at,
    function_mode_count,
    next_sequence_number,
    saved_tensor_hooks,
    tree_leaves,
    view_base,
)
from . import backward, upcast

STARTS_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_PRUNE_EVERY = 4096


class StrictOperations(TorchFunctionMode):
    """The function mode of one region, which widens 16-bit operands and records the tensors that are made.

    ``hooks_nodes`` is False where backward is known to run under strict flags anyway.
    """

    def __init__(self, upcasts: bool = True, hooks_nodes: bool = True) -> None:
        self.upcasts = upcasts
        self._hooks_nodes = hooks_nodes
        self.half_weights: torch.dtype | None = None
        self._upcaster: upcast.Upcaster | None = None
        self._recomputes = self._missed_nodes = False
        self._first = self._next = next_sequence_number()
        # Tensors are kept, and not nodes, as a custom autograd function's result gets its node after the mode sees it.
        self._results: list[weakref.ref[Tensor]] = []
        self._prune_at = _PRUNE_EVERY

    @classmethod
    def active(cls) -> "StrictOperations | None":
        """Return the outermost mode of this class on torch's mode stack, or None."""
        for index in range(function_mode_count()):
            if isinstance(mode := function_mode_at(index), cls):
                return mode
        return None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():  # In an export, dynamo traces the branches of `torch.cond` and the active modes.
            return func(*args, **kwargs)
        if next_sequence_number() != self._next:
            self._missed_nodes = True
        if func in STARTS_BACKWARD:
            result = self._run_backward(func, args, kwargs)
        elif (
            self.upcasts
            and upcast.has_half((*args, *kwargs.values()) if kwargs else args)
            and upcast.computes(func, args)
        ):
            result = self._call_upcast(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        self._next = next_sequence_number()
        if args and (result is None or result is args[0]) and isinstance(args[0], Tensor):
            self.track((args[0], view_base(args[0])))
        elif self._hooks_nodes or self._upcaster:
            self.track(result)
        return result

    def _run_backward(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a backward pass that starts inside the region, after hooking the nodes made so far."""
        self.mark_nodes()
        if func is torch.autograd.grad:
            args = (args[0], *upcast.as_passed(args[1:2]), *args[2:])
        # Each thread numbers its own nodes, so a graph that this pass builds has to be built here.
        with torch.autograd.set_multithreading_enabled(False):
            return func(*args, **kwargs)

    def _call_upcast(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, torch.nn.Parameter) and value.dtype in HALF_DTYPES:
                self.half_weights = value.dtype
        self._upcaster = self._upcaster or upcast.Upcaster()
        return self._upcaster.call(func, args, kwargs)

    def track(self, result: Any) -> None:
        """Record a tensor, or those in a tuple or a list, so that :meth:`mark_nodes` finds their autograd nodes."""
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

    def track_variables(self, frame: FrameType) -> None:
        """Track the local variables of a block's frame, if autograd nodes were made that the mode did not see.

        TorchScript and extensions make tensors where no mode sees it, and the variables may lead to them.
        """
        if self._missed_nodes or next_sequence_number() != self._next:
            self.track(list(frame.f_locals.values()))

    def _mode_for_backward(self) -> "type[StrictOperations] | None":
        return StrictOperations if self._upcaster else None

    def mark_nodes(self) -> None:
        """Hook the autograd nodes of the tensors tracked so far, so that their backward is strict, and start afresh."""
        if self._upcaster:
            self._upcaster.finish()
        if next_sequence_number() > self._first and (self._hooks_nodes or self._upcaster):
            nodes = backward.nodes_of([reference() for reference in self._results])
            backward.mark(nodes, self._first, recomputes=self._recomputes, make_mode=self._mode_for_backward())
        self._first = next_sequence_number()
        self._results = []
