"""What a replay gets in place of things that cannot be copied, or only at great cost."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .._errors import UnsafeToReplay


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def step_nowhere(closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
    """An optimizer's ``step`` that runs the closure and changes no weight."""
    return closure() if callable(closure) else None


class Tripwire:
    """For an iterator, a queue or a socket. It may lie unused, but using it skips the check."""

    def __init__(self, original: object) -> None:
        self._kind = type(original).__name__

    def _trip(self, *args: Any) -> NoReturn:
        raise UnsafeToReplay(f"the step uses a {self._kind} object, which a replay would change")

    __getattr__ = __iter__ = __next__ = __enter__ = __exit__ = _trip


class MutedFile(Tripwire):
    """Drops what is written. Reading would move the file's position, so it trips."""

    closed = False
    write = writelines = writerow = writerows = flush = staticmethod(do_nothing)


class Void:
    """Accepts any use and does nothing, as a logger's ``experiment``."""

    def _absorb(self, *args: Any, **kwargs: Any) -> "Void":
        return self

    __getattr__ = __call__ = __getitem__ = __enter__ = _absorb
    __setitem__ = __exit__ = do_nothing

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
        return do_nothing if callable(value) else value


def copied_on_access(container: Any, copy: Callable[[Any], Any]) -> Any:
    """A shallow copy of a large list, deque or dict, whose items are copied only when the step takes them out."""
    kind = type(container)
    lazy = _LAZY[kind](*_ARGUMENTS.get(kind, lambda items: (items,))(container))
    lazy.copy_item = copy
    return lazy


def can_copy_on_access(container: object) -> bool:
    return type(container) in _LAZY


def _copying(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: self.copy_item(method(self, *args))


def _copying_each(method: Callable[..., Any], collect: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self: collect(map(self.copy_item, method(self)))


def _lazy(kind: type) -> type:
    takers = ("__getitem__", "get", "pop", "popleft", "popitem", "setdefault")
    methods = {name: _copying(getattr(kind, name)) for name in takers if hasattr(kind, name)}
    walkers, collect = (("values", "items"), list) if issubclass(kind, dict) else (("__iter__", "__reversed__"), iter)
    methods.update({name: _copying_each(getattr(kind, name), collect) for name in walkers})
    return type(kind.__name__, (kind,), methods)


_LAZY = {kind: _lazy(kind) for kind in (list, deque, dict, OrderedDict, defaultdict)}
_ARGUMENTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    deque: lambda items: (items, items.maxlen),
    defaultdict: lambda items: (items.default_factory, items),
}
