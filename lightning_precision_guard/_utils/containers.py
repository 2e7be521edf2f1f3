"""Walks over batches and results, which may be cyclic, very deep or very large, and may hold mocks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .torch_private import pytree_children

Path = tuple[Any, ...]
"""The keys that lead from the root to an item."""

UNVISITED = object()
"""The placeholder for the part of a tree that lies beyond the limits of a walk."""

PLAIN_CONTAINERS = (tuple, list, dict)
"""The containers that can be read without running any code of the user's."""

_MOST_LEVELS = 100
_MOST_ENTRIES = 100_000


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Return whether the value is a tensor. ``isinstance`` would believe a mock that claims to be one."""
    return issubclass(type(value), Tensor)


def is_container(value: object) -> bool:
    """Return whether the value is a mapping, a list, a tuple or a dataclass. torch's pytrees know fewer kinds."""
    cls = type(value)
    return issubclass(cls, (tuple, list, Mapping)) or (is_dataclass(cls) and not issubclass(cls, Tensor))


def entries(container: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the keys and items of a container."""
    if isinstance(container, Mapping):
        yield from container.items()
    elif isinstance(container, (tuple, list)):
        yield from enumerate(container)
    else:
        for field in fields(container):
            yield field.name, getattr(container, field.name, None)


def leaves(tree: Any, is_leaf: Callable[[Any], bool] = lambda value: False) -> Iterator[tuple[Path, Any]]:
    """Yield each item that is not a container, in order and with its path.

    A container that occurs twice is opened once. Where the walk reaches a limit, it yields :data:`UNVISITED`.
    """
    opened: dict[int, Any] = {}  # The containers are kept alive, so that no other object reuses their ids.
    pending: list[tuple[Path, Any]] = [((), tree)]
    entries_left = _MOST_ENTRIES
    while pending:
        path, value = pending.pop()
        if not is_container(value) or is_leaf(value):
            yield path, value
        elif len(path) == _MOST_LEVELS:
            yield path, UNVISITED
        elif id(value) not in opened:
            opened[id(value)] = value
            children = [((*path, key), item) for key, item in islice(entries(value), entries_left + 1)]
            if len(children) > entries_left:
                children[-1] = (path, UNVISITED)
                entries_left = 0
            else:
                entries_left -= len(children)
            pending += reversed(children)


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors among the leaves, and those in any class that is registered with torch's pytrees.

    A custom mapping is opened only if it is registered, as reading it may load or compute its items.
    """
    tensors = []
    opened: dict[int, Any] = {}
    pending = [tree]
    while pending:
        for _, leaf in leaves(pending.pop(), is_leaf=_is_custom_mapping):
            if is_tensor(leaf):
                tensors.append(leaf)
            elif id(leaf) not in opened and len(opened) < _MOST_ENTRIES and (children := pytree_children(leaf)):
                opened[id(leaf)] = leaf
                pending.append(children)
    return tensors


def _is_custom_mapping(container: object) -> bool:
    return not isinstance(container, PLAIN_CONTAINERS) and isinstance(container, Mapping)


def has_tensor_of(dtypes: tuple[torch.dtype, ...], values: Iterable[Any], depth: int) -> bool:
    """Return whether a tensor of one of the dtypes is among the values, or in plain containers down to ``depth``.

    A strict region asks this for each operation, and dynamo traces it in an export. :func:`leaves` suits neither.
    """
    for levels_left in range(depth, -1, -1):
        next_level: list[Any] = []
        for value in values:
            if isinstance(value, Tensor):
                if value.dtype in dtypes:
                    return True
            # The limit is for each level, as the items of cyclic containers multiply from level to level.
            elif levels_left and isinstance(value, PLAIN_CONTAINERS) and len(next_level) < _MOST_ENTRIES:
                next_level.extend(value.values() if isinstance(value, dict) else value)
        if not next_level:
            break
        values = next_level
    return False


def replace_leaves(
    tree: Any,
    replacement: Callable[[Any], Any],
    before_write: Callable[[Any], object] = lambda container: None,
    is_leaf: Callable[[Any], bool] = lambda value: False,
) -> Any:
    """Put ``replacement(leaf)`` in the place of each leaf, within the limits of :func:`leaves`.

    A tuple is rebuilt. Any other container is changed in place, after a call of ``before_write``.
    """
    opened: list[Any] = []  # The containers are kept alive, so that no other object reuses their ids.
    results: dict[int, Any] = {}
    entries_left = _MOST_ENTRIES

    def visit(value: Any, level: int) -> Any:
        nonlocal entries_left
        if not is_container(value) or is_leaf(value):
            return replacement(value)
        if id(value) in results:
            return results[id(value)]
        if level == _MOST_LEVELS:
            return value
        opened.append(value)
        results[id(value)] = value
        children = list(islice(entries(value), entries_left))
        entries_left -= len(children)
        changes = {key: new for key, item in children if (new := visit(item, level + 1)) is not item}
        if changes and isinstance(value, tuple):
            results[id(value)] = _rebuilt(value, changes)
        elif changes:
            before_write(value)
            _change(value, changes)
        return results[id(value)]

    return visit(tree, 0)


def _rebuilt(original: tuple[Any, ...], changes: dict[int, Any]) -> tuple[Any, ...]:
    items = [changes.get(index, item) for index, item in enumerate(original)]
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)


def _change(container: Any, changes: dict[Any, Any]) -> None:
    for key, item in changes.items():
        if isinstance(container, (list, Mapping)):
            container[key] = item  # type: ignore[index]
        else:
            object.__setattr__(container, key, item)  # The dataclass may be frozen.
