"""Gives each tensor of a recording its slot, and keeps what a replay needs of those that come from outside."""

import re
import weakref
from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn

from .._utils.torch_private import graph_nodes, is_wrapper_subclass, next_sequence_number, sequence_number, storage_key
from .entries import Gap, Slot

_MOST_NODES = 10_000
# Any other node of torch's own only moves or combines elements, which no flag changes.
_MAY_ROUND = re.compile(r"mm|mv|dot|conv|dist|attention|rnn|linear|linalg|graph|cppnode", re.IGNORECASE)


class Slots:
    """The slots of the live tensors.

    Args:
        since_update: The first autograd sequence number after the last update. An older graph is of an earlier step.
        place: Gives the line that is running.
    """

    def __init__(self, since_update: int, place: Callable[[], str]) -> None:
        self._since_update = since_update
        self._place = place
        self._live: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self._inputs_by_memory: dict[Slot, list[Slot]] = {}
        self._input_memories: dict[int, Slot] = {}
        self._module_calls: list[range] = []
        self._gradients: set[int] = set()
        self.new_input_bytes = 0
        """The size of the inputs that have been added since the last :meth:`keep_only`."""

    def of(self, tensor: Tensor) -> Slot:
        """Return a tensor's slot. A tensor that has none yet is an input."""
        reference, slot = self._live.get(id(tensor), (None, None))
        if reference is not None and slot is not None and reference() is tensor:
            return slot
        key = _memory_of(tensor)
        slot = Slot(self._input_memories.get(key))
        slot.input = tensor
        slot.input_bytes = 0 if isinstance(tensor, nn.Parameter) else _bytes_of(tensor)
        self.new_input_bytes += slot.input_bytes
        slot.required_grad = tensor.requires_grad
        slot.gap = self._gap_before(tensor)
        self._input_memories[key] = slot.memory
        self._inputs_by_memory.setdefault(slot.memory, []).append(slot)
        self._live[id(tensor)] = (weakref.ref(tensor), slot)
        return slot

    def for_outputs(self, outputs: list[Tensor], arguments: list[Tensor]) -> list[Slot]:
        """Return the slots of a call's results. A view shares its memory, and a returned argument keeps its slot."""
        memories = {_memory_of(argument): self.of(argument) for argument in arguments}
        given = {id(argument) for argument in arguments}
        for output in outputs:
            if id(output) not in given:
                self._live[id(output)] = (weakref.ref(output), Slot(memories.get(_memory_of(output))))
        return [self.of(output) for output in outputs]

    def before_write(self, slot: Slot) -> None:
        """Copy the inputs whose memory a call is about to change. No other input is ever copied."""
        if id(slot.memory.input) in self._gradients:
            return
        for written in self._inputs_by_memory.get(slot.memory, ()):
            tensor = written.input
            if written.saved_values is None and tensor is not None and not nn.parameter.is_lazy(tensor):
                written.saved_values = tensor.detach().clone()

    def note_gradient(self, gradient: Tensor | None) -> None:
        """Keep a weight's gradient from being copied when it is written, or clipping would copy them all."""
        if gradient is not None:
            self._gradients.add(id(gradient))

    def note_module_call(self, first_number: int) -> None:
        """Note that the autograd nodes from ``first_number`` until now were made by a call that is one entry."""
        self._module_calls.append(range(first_number, next_sequence_number()))

    def live(self) -> Iterator[tuple[Tensor, Slot]]:
        for reference, slot in list(self._live.values()):
            if (tensor := reference()) is not None:
                yield tensor, slot

    def forget_inputs(self) -> None:
        """Give each input a new slot at its next use, since it may have changed."""
        self.keep_only(set())

    def keep_only(self, used: set[Slot]) -> None:
        """Let go of the inputs that no entry reads any more, and forget the tensors that have died."""
        self.new_input_bytes = 0
        self._live = {
            id(tensor): (weakref.ref(tensor), slot)
            for tensor, slot in self.live()
            if slot.input is None or slot in used
        }
        kept = {memory: [slot for slot in slots if slot in used] for memory, slots in self._inputs_by_memory.items()}
        self._inputs_by_memory = {memory: slots for memory, slots in kept.items() if slots}
        self._input_memories = {key: memory for key, memory in self._input_memories.items() if kept.get(memory)}

    def _gap_before(self, tensor: Tensor) -> Gap | None:
        """Return the gap in the recording if an input comes from work of this step that may round."""
        if tensor.grad_fn is None:
            return None
        number = sequence_number(tensor.grad_fn)
        if any(number in call for call in self._module_calls):
            return Gap(self._place(), is_in_module=True)
        nodes = (node for node in islice(graph_nodes([tensor]), _MOST_NODES) if not hasattr(node, "variable"))
        may_round = any(sequence_number(node) >= self._since_update and _may_round(node) for node in nodes)
        return Gap(self._place(), is_in_module=False) if may_round else None


def _may_round(node: torch.autograd.graph.Node) -> bool:
    return isinstance(node, torch.autograd.function.FunctionCtx) or bool(_MAY_ROUND.search(node.name()))


def _bytes_of(tensor: Tensor) -> int:
    is_dense = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    return tensor.numel() * tensor.element_size() if is_dense else 0


def _memory_of(tensor: Tensor) -> int:
    has_storage = tensor.layout == torch.strided and not (is_wrapper_subclass(type(tensor)) or tensor.is_nested)
    return storage_key(tensor) if has_storage and not nn.parameter.is_lazy(tensor) else id(tensor)
