"""What a replay gets in place of things that cannot be copied, or only at great cost."""

import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from .._utils.errors import UnsafeToReplay


def no_op(*args: Any, **kwargs: Any) -> None:
    pass


def no_op_step(closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
    """An optimizer's ``step`` that runs the closure and changes no weight."""
    return closure() if callable(closure) else None


class Tripwire:
    """For an iterator, a queue or a socket. It may lie unused, but using it skips the check."""

    def __init__(self, original: object) -> None:
        self._original, self._thread = original, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        if threading.get_ident() == self._thread:
            raise UnsafeToReplay(f"the step uses a {type(self._original).__name__} object, which a replay would change")
        return getattr(self._original, name)  # A thread that fills the queue goes on with its work.

    def __iter__(self) -> Any:
        return self.__getattr__("__iter__")()

    def __next__(self) -> Any:
        return self.__getattr__("__next__")()

    def __enter__(self) -> Any:
        return self.__getattr__("__enter__")()

    def __exit__(self, *exception: object) -> Any:
        return self.__getattr__("__exit__")(*exception)


class MutedFile(Tripwire):
    """Drops what is written. Reading would move the file's position, so it trips."""

    closed = False

    def __getattr__(self, name: str) -> Any:
        writes = name in ("write", "writelines", "writerow", "writerows", "flush")
        return no_op if writes and threading.get_ident() == self._thread else super().__getattr__(name)


class Void:
    """Accepts any use and does nothing, as a logger's ``experiment``."""

    def _absorb(self, *args: Any, **kwargs: Any) -> "Void":
        return self

    __getattr__ = __call__ = __getitem__ = __enter__ = _absorb
    __setitem__ = __exit__ = no_op

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class MutedLogger:
    """Passes for the logger and shows its attributes, but its methods do nothing."""

    experiment = Void()

    def __init__(self, logger: object) -> None:
        self._logger = logger

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._logger)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._logger, name)
        return no_op if callable(value) else value


def muted_with_owner(method: MethodType, name: str) -> Callable[..., Any]:
    """For ``self.log`` kept under another name. It goes wherever the replay has routed ``self.log``."""

    def call(*args: Any, **kwargs: Any) -> Any:
        stand_in = vars(method.__self__).get(name)
        return (stand_in if isinstance(stand_in, MethodType) else method)(*args, **kwargs)

    return call


def copied_on_access(container: Any, copy: Callable[[Any], Any]) -> Any:
    """A shallow copy of a list, deque or dict, whose items are copied only when the step takes them out."""
    kind = type(container)
    lazy = _LAZY[kind](*_ARGUMENTS.get(kind, lambda items: (items,))(container))
    real: set[int] = set()

    def take(item: Any) -> Any:
        if not real:
            real.update(map(id, container.values() if isinstance(container, dict) else container))
        # What the step has put in is its own, and a copy would cut it off from its graph.
        return copy(item) if id(item) in real else item

    lazy.take = take
    return lazy


def can_copy_on_access(container: object) -> bool:
    return type(container) in _LAZY


def _lazy(kind: Any) -> type:
    def one(name: str) -> Callable[..., Any]:
        return lambda self, *args: self.take(getattr(kind, name)(self, *args))

    def each(name: str) -> Callable[..., Any]:
        return lambda self: map(self.take, getattr(kind, name)(self))

    def item_or_slice(self: Any, index: Any) -> Any:
        found = kind.__getitem__(self, index)
        return list(map(self.take, found)) if isinstance(index, slice) else self.take(found)

    def last_pair(self: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        key, item = kind.popitem(self, *args, **kwargs)
        return key, self.take(item)

    methods = {name: one(name) for name in ("get", "pop", "popleft", "setdefault") if hasattr(kind, name)}
    methods.update(__getitem__=item_or_slice, take=lambda self, item: item)
    methods["copy"] = lambda self: kind(*_ARGUMENTS.get(kind, lambda items: (items,))(self))
    if issubclass(kind, dict):
        methods["__iter__"] = lambda self: kind.__iter__(self)  # Overriding it keeps `dict(...)` off its fast path.
        methods["values"] = lambda self: [self[key] for key in self]
        methods["items"] = lambda self: [(key, self[key]) for key in self]
        methods["popitem"] = last_pair
    else:
        methods.update(__iter__=each("__iter__"), __reversed__=each("__reversed__"))
        methods["__add__"] = lambda self, other: self.copy() + other
    return type(kind.__name__, (kind,), methods)


_LAZY = {kind: _lazy(kind) for kind in (list, deque, dict, OrderedDict, defaultdict)}
_ARGUMENTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    deque: lambda items: (items, items.maxlen),
    defaultdict: lambda items: (items.default_factory, items),
}
