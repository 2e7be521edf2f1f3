"""The state of a model before a call that is recorded as one entry, so that its replay starts from the same state."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from .._replay.sharding import may_be_managed
from .._utils.torch_private import buffers_of, is_wrapper_subclass, version

_LARGEST_BUFFER = 2**24
_SMALL_BUFFER = 2**14
_ABSENT = object()

Attribute = tuple[int, str]
"""The id of a module's table of attributes or buffers, and a name in it."""


class ModuleState:
    """The attributes and buffers of some modules. A call may change them, as a spectral norm or a queue does."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        modules = [module for root in roots for module in root.modules()]
        tables = [table for module in modules for table in (vars(module), buffers_of(module))]
        buffers = [buffer for module in modules for buffer in buffers_of(module).values() if _can_copy(buffer)]
        self._tables = {id(table): (table, dict(table)) for table in tables}
        self._buffers = [(buffer, version(buffer), buffer.detach().clone()) for buffer in buffers]
        self._changes: list[tuple[dict[str, Any], str, Any]] = []

    def forget_unwritten_buffers(self) -> None:
        """Free the large copies that are not needed. Call it after the call.

        Small ones stay, since a later call may write to them, and a batch norm's writes are not counted.
        """
        self._buffers = [
            (buffer, count, values)
            for buffer, count, values in self._buffers
            if version(buffer) != count or values.numel() <= _SMALL_BUFFER
        ]

    def changed_attributes(self) -> set[Attribute]:
        """Return the attributes that differ now, apart from FSDP's, of which a replay has its own."""
        return {
            (id(table), name)
            for table, saved in self._tables.values()
            for name in table.keys() | saved.keys()
            if table.get(name, _ABSENT) is not saved.get(name, _ABSENT)
            and not may_be_managed(table, table.get(name), saved.get(name))
        }

    def plan_to_restore(self, attributes: set[Attribute]) -> None:
        """Choose what :meth:`restore` sets. It must leave the others alone, as a replay has overrides among them."""
        tables = [(self._tables[key], name) for key, name in attributes if key in self._tables]
        self._changes = [(table, name, saved.get(name, _ABSENT)) for (table, saved), name in tables]

    def restore(self, reach: Callable[[Any], Any]) -> None:
        """Go back to this state inside a replay, which undoes that. ``reach`` gives what it uses for an object."""
        for table, name, value in self._changes:
            if value is _ABSENT:
                table.pop(name, None)
            else:
                table[name] = reach(value)
        for buffer, _, values in self._buffers:
            if buffer.shape == values.shape:
                reach(buffer).data.copy_(values)  # An earlier call's graph may hold the buffer and its version.


def _can_copy(buffer: Tensor | None) -> TypeGuard[Tensor]:
    if buffer is None or nn.parameter.is_lazy(buffer) or is_wrapper_subclass(type(buffer)):
        return False
    return buffer.layout == torch.strided and buffer.numel() <= _LARGEST_BUFFER and 0 not in buffer.stride()
