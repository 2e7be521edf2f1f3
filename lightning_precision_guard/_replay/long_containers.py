"""Copies of containers that are too long to follow whole. Their items are saved as the replay takes them out."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from .._utils.torch_private import plain_torch
from .current import thread, unwatched

KINDS = (list, tuple, deque, dict, defaultdict, OrderedDict)


def lazy_copy(container: Any, reach: Callable[[Any], Any]) -> Any:
    """An instance of a subclass with the same items, each of which goes through ``reach`` when it is read."""
    cls = type(container)
    items = [*container, *container.values()] if isinstance(container, dict) else list(container)
    older = set(map(id, items))

    def take(item: Any) -> Any:
        if not thread.isolating or id(item) not in older:
            return item
        with unwatched(), plain_torch():
            return reach(item)

    def one(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, *args: Any) -> Any:
            result = method(self, *args)
            return type(result)(map(take, result)) if args and type(args[0]) is slice else take(result)

        return call

    def each(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self: map(take, method(self))

    def all_at_once(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            for item in items:
                take(item)
            return method(*args, **kwargs)

        return call

    ways = [
        (one, ("__getitem__", "get", "pop", "popleft", "setdefault")),
        (each, ("__iter__", "__reversed__")),
        (all_at_once, ("values", "items", "popitem", "copy", "sort", "__add__")),
    ]
    methods = {name: way(getattr(cls, name)) for way, names in ways for name in names if hasattr(cls, name)}
    before = [container.default_factory] if cls is defaultdict else []
    after = [container.maxlen] if cls is deque else []
    return type(cls.__name__, (cls,), methods)(*before, container, *after)
