"""Walks over batches and results, which may be cyclic, very deep or very large, and may hold mocks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any, TypeGuard

from torch import Tensor

Path = tuple[Any, ...]
"""The keys that lead from the root to an item."""

UNVISITED = object()
"""The placeholder for the part of a tree that lies beyond the limits of a walk."""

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


def replace_leaves(
    tree: Any,
    replacement: Callable[[Any], Any],
    before_write: Callable[[Any], object] = lambda container: None,
    is_leaf: Callable[[Any], bool] = lambda value: False,
) -> Any:
    """Put ``replacement(leaf)`` in the place of each leaf, within the limits of :func:`leaves`.

    A tuple is rebuilt. Any other container is changed in place, after a call of ``before_write``.
    """
    done: dict[int, tuple[Any, Any]] = {}
    entries_left = _MOST_ENTRIES

    def visit(value: Any, level: int) -> Any:
        nonlocal entries_left
        if not is_container(value) or is_leaf(value):
            return replacement(value)
        if id(value) in done:
            return done[id(value)][1]
        if level == _MOST_LEVELS:
            return value
        done[id(value)] = (value, value)
        children = list(islice(entries(value), entries_left))
        entries_left -= len(children)
        changes = {key: new for key, item in children if (new := visit(item, level + 1)) is not item}
        if changes and isinstance(value, tuple):
            done[id(value)] = (value, _rebuilt(value, changes))
        elif changes:
            before_write(value)
            _change(value, changes)
        return done[id(value)][1]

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
