"""The entries of a recording: one call each, with placeholders for its tensors and the state that it ran under."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._policy import Policy
from .._utils.containers import entries, is_container, is_tensor
from .module_state import ModuleState
from .random_draws import Draws

_MOST_LEVELS = 16
_MOST_ITEMS = 10_000
_PLAIN_TYPES = frozenset((type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device))


class Slot:
    """The placeholder for one tensor. The recording does not keep the tensor alive, unless it is an input.

    Args:
        memory: The slot of an earlier tensor whose memory this one shares.
    """

    __slots__ = ("gap", "input", "input_bytes", "memory", "required_grad", "saved_values")

    def __init__(self, memory: "Slot | None" = None) -> None:
        self.memory: Slot = self if memory is None else memory.memory
        self.input: Tensor | None = None
        """The tensor itself, if no entry has made it."""
        self.input_bytes = 0
        """The size of an input that the recording may be alone in keeping alive, which a weight is not."""
        self.saved_values: Tensor | None = None
        """The elements of an input from before an entry wrote to them."""
        self.required_grad = False
        """Whether an input required a gradient when it was first used."""
        self.gap: Gap | None = None


class Gap(NamedTuple):
    """Work that leads to an input, and that the recording has not seen."""

    place: str
    """The line that uses the input."""
    is_in_module: bool
    """Whether the work was done in a module's call, which a recording could look into."""


class CallerFrame(NamedTuple):
    """A frame of the Python stack, as it was at a call."""

    code: CodeType
    line: int
    scope: dict[str, Any]
    owner: object
    """The module whose method the frame runs, or None."""
    instruction: int
    """The offset of the running instruction, which tells the calls on one line apart."""


class CallMode(NamedTuple):
    """The state of the thread that a call's result depends on."""

    has_grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    """The type of each device's autocast that is on."""
    flags: Policy
    """Has "fp32" for each switch that was off, and "inherit" for the others."""
    is_strict: bool


@dataclass(slots=True)
class Entry:
    """One recorded call."""

    function: Callable[..., Any]
    arguments: Any
    """The positional and the keyword arguments, with a slot in place of each tensor."""
    reads: list[Slot]
    mode: CallMode
    frames: tuple[CallerFrame, ...]
    """The stack of the call, the innermost first."""
    runs_code: bool = False
    """Whether the function is more than one of torch's, as a module is, so that a replay has to isolate it."""
    is_result: bool = False
    """Whether the call is compared for its own sake, as one that logs a value is."""
    writes: list[Slot] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)
    draws: Draws | None = None
    module_state: ModuleState | None = None


def needed_for(slots: list[Slot], recorded: list[Entry]) -> list[Entry]:
    """Return the entries that these slots depend on, in their order, together with those that are results."""
    needed = set(slots)
    memories = {slot.memory for slot in slots}
    found = []
    for entry in reversed(recorded):
        is_needed = entry.is_result or not needed.isdisjoint(entry.outputs)
        if is_needed or any(slot.memory in memories for slot in entry.writes):
            found.append(entry)
            needed.update(entry.reads)
            memories.update(slot.memory for slot in entry.reads)
    return found[::-1]


def mapped(tree: Any, kind: type, convert: Callable[[Any], Any], level: int = 0) -> Any:
    """Return a copy of a call's arguments or result, with ``convert(item)`` in place of each item of one kind.

    Lists and dicts are always copied, since the caller may go on to change them.
    """
    cls = type(tree)
    if cls in _PLAIN_TYPES:
        return tree
    if issubclass(cls, kind):
        return convert(tree)
    if cls is slice:
        return slice(*mapped((tree.start, tree.stop, tree.step), kind, convert, level))
    if level == _MOST_LEVELS or not is_container(tree) or (hasattr(cls, "__len__") and len(tree) > _MOST_ITEMS):
        return tree
    if cls in (tuple, list):
        return cls([mapped(item, kind, convert, level + 1) for item in tree])
    items = {key: mapped(item, kind, convert, level + 1) for key, item in entries(tree)}
    if cls is dict:
        return items
    if all(items[key] is item for key, item in entries(tree)):
        return tree
    return _rebuilt(tree, items)


def _rebuilt(original: Any, items: dict[Any, Any]) -> Any:
    """Return a container of a class of its own, with other items."""
    cls = type(original)
    if isinstance(original, tuple):
        return cls(*items.values()) if hasattr(cls, "_fields") else cls(list(items.values()))
    duplicate = copy.copy(original)
    for key, item in items.items():
        if isinstance(original, (list, Mapping)):
            duplicate[key] = item
        else:
            object.__setattr__(duplicate, key, item)  # The dataclass may be frozen.
    return duplicate


def result_tensors(result: Any) -> list[Tensor]:
    """Return the tensors in a call's result, in an order that is the same each time."""
    if is_tensor(result):
        return [result]
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    mapped(result, Tensor, note)
    return found
