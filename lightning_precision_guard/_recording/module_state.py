"""The state of a model before a call that is recorded as one entry, so that its replay starts from the same state."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from .._utils.torch_private import buffers_of, is_wrapper_subclass, version

_LARGEST_BUFFER = 2**24
_ABSENT = object()


class ModuleState:
    """The attributes and buffers of some modules. A call may change them, as a spectral norm or a queue does."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        modules = [module for root in roots for module in root.modules()]
        tables = [table for module in modules for table in (vars(module), buffers_of(module))]
        buffers = [buffer for module in modules for buffer in buffers_of(module).values() if _can_copy(buffer)]
        self._tables = [(table, dict(table)) for table in tables]
        self._buffers = [(buffer, version(buffer), buffer.detach().clone()) for buffer in buffers]
        self._changes: list[tuple[dict[str, Any], str, Any]] = []

    def forget_unwritten_buffers(self) -> None:
        """Free the copies that are not needed. Call it after the call."""
        self._buffers = [(buffer, count, values) for buffer, count, values in self._buffers if version(buffer) != count]

    def find_changes(self) -> None:
        """Note which attributes differ now. Call it before a replay, which has overrides of its own among them."""
        self._changes = [
            (table, name, saved.get(name, _ABSENT))
            for table, saved in self._tables
            for name in table.keys() | saved.keys()
            if table.get(name, _ABSENT) is not saved.get(name, _ABSENT)
        ]

    def restore(self, reach: Callable[[Any], Any]) -> None:
        """Go back to this state inside a replay, which undoes that. ``reach`` gives what it uses for an object."""
        for table, name, value in self._changes:
            if value is _ABSENT:
                table.pop(name, None)
            else:
                table[name] = reach(value)
        with torch.no_grad():
            for buffer, _, values in self._buffers:
                if buffer.shape == values.shape:
                    reach(buffer).copy_(values)


def _can_copy(buffer: Tensor | None) -> TypeGuard[Tensor]:
    if buffer is None or nn.parameter.is_lazy(buffer) or is_wrapper_subclass(type(buffer)):
        return False
    return buffer.layout == torch.strided and buffer.numel() <= _LARGEST_BUFFER and 0 not in buffer.stride()
