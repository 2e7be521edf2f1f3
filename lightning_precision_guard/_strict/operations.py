"""Sees each torch operation of a strict region, to upcast its 16-bit operands and to find its autograd nodes."""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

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
from .graph_breaks import never_compiled

STARTS_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_PRUNE_EVERY = 4096


class TypedFunctionMode(TorchFunctionMode):
    """torch's function mode, with the annotations that torch leaves out."""

    if TYPE_CHECKING:

        def __enter__(self) -> Any: ...
        def __exit__(self, kind: object, error: object, traceback: object) -> None: ...


class StrictOperations(TypedFunctionMode):
    """The function mode of one region, which upcasts 16-bit operands and records the tensors that are made.

    Args:
        upcasts: Whether 16-bit operands are computed in float32.
        hooks_nodes: False where backward is known to run under strict flags anyway.
    """

    def __init__(self, upcasts: bool = True, hooks_nodes: bool = True) -> None:
        self.upcasts = upcasts
        self._hooks_nodes = hooks_nodes
        self.half_weights: torch.dtype | None = None
        """The dtype of the last 16-bit parameter that was upcast."""
        self._upcaster: upcast.Upcaster | None = None
        self._recomputes = False
        self._missed_nodes = False
        self._first_node_number = next_sequence_number()
        self._expected_node_number = self._first_node_number
        # Tensors are kept, and not nodes, as a custom autograd function's result gets its node after the mode sees it.
        self._results: list[weakref.ref[Tensor]] = []
        self._prune_at = _PRUNE_EVERY

    @property
    def met_half_weights(self) -> bool:
        """Whether the region had 16-bit weights, which it either upcast or had to leave alone."""
        return self.half_weights is not None or not self.upcasts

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
        if next_sequence_number() != self._expected_node_number:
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
        self._expected_node_number = next_sequence_number()
        target = args[0] if args else None
        may_be_in_place = result is None or result is target
        if may_be_in_place and isinstance(target, Tensor):
            self.track((target, view_base(target)))  # A write to a view gives its base a new node too.
        elif self._hooks_nodes or self._upcaster:
            self.track(result)
        return result

    def _run_backward(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a backward pass that starts inside the region, after hooking the nodes made so far."""
        self.hook_nodes()
        if func is torch.autograd.grad:
            args = (args[0], *upcast.as_passed(args[1:2]), *args[2:])
        # Each thread numbers its own nodes, so a graph that this pass builds has to be built here.
        with torch.autograd.set_multithreading_enabled(False):
            return func(*args, **kwargs)

    def _call_upcast(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and value.dtype in HALF_DTYPES:
                self._note_half_operand(value)
        self._upcaster = self._upcaster or upcast.Upcaster()
        return self._upcaster.call(func, args, kwargs)

    def _note_half_operand(self, operand: Tensor) -> None:
        if isinstance(operand, torch.nn.Parameter):
            self.half_weights = operand.dtype

    def track(self, result: Any) -> None:
        """Record a tensor, or those in a tuple or a list, so that :meth:`hook_nodes` finds their autograd nodes."""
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
        if self._missed_nodes or next_sequence_number() != self._expected_node_number:
            self.track(list(frame.f_locals.values()))

    def _mode_for_backward(self) -> "type[StrictOperations] | None":
        """Return the class of the mode under which a recomputation in backward matches the forward pass, or None."""
        return StrictOperations if self._upcaster else None

    def hook_nodes(self) -> None:
        """Hook the autograd nodes of the tensors tracked so far, so that their backward is strict, and start afresh."""
        if self._upcaster:
            self._upcaster.finish()
        made_nodes = next_sequence_number() > self._first_node_number
        if made_nodes and (self._hooks_nodes or self._upcaster):
            nodes = backward.nodes_of([reference() for reference in self._results])
            backward.hook_nodes(
                nodes, self._first_node_number, recomputes=self._recomputes, make_mode=self._mode_for_backward()
            )
        self._first_node_number = next_sequence_number()
        self._results = []


class UncompiledOperations(StrictOperations):
    """The mode of a ``with`` block, which dynamo never compiles.

    The block may be in a compiled function, where dynamo would go on to compile the mode itself.
    """

    @never_compiled
    def __torch_function__(self, *args: Any, **kwargs: Any) -> Any:
        return StrictOperations.__torch_function__(self, *args, **kwargs)
