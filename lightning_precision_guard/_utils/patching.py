"""Temporary changes to other people's objects."""

import operator
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

_ABSENT = object()


@dataclass(eq=False)
class _Layer:
    """One change of an attribute that several runs or threads may change at a time."""

    below: Any
    """The value to put back, or ``_ABSENT``."""


_layers: dict[tuple[int, str], list[_Layer]] = {}
_layers_lock = threading.RLock()


def patch(undo: ExitStack, owner: object, name: str, value: Any) -> None:
    """Set an attribute in the instance's own ``__dict__``, bypassing any ``__setattr__``, until ``undo`` closes."""
    previous = vars(owner).get(name, _ABSENT)

    def put_back() -> None:
        attributes = vars(owner)
        if previous is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = previous

    undo.callback(put_back)
    vars(owner)[name] = value


def assign(undo: ExitStack, owner: object, name: str, value: Any) -> None:
    """Assign to an existing attribute in the ordinary way, until ``undo`` closes."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def assign_shared(undo: ExitStack, owner: object, name: str, value: Any) -> None:
    """Assign to an existing attribute until ``undo`` closes, where such assignments may end in any order."""
    with _layers_lock:
        _add_layer(undo, owner, name, getattr(owner, name), value)


def wrap(undo: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of a method through ``wrapper(method, *args, **kwargs)``, until ``undo`` closes."""
    patch(undo, owner, name, _Wrapped(wrapper, getattr(owner, name)))


def override_method(undo: ExitStack, cls: type, name: str, make: Callable[[Any], Any]) -> None:
    """Give a class the method ``make(original)`` until ``undo`` closes. The original may be an inherited one.

    Overrides of one method may end in any order. If an earlier one ends first, the later one goes on calling it.
    """
    with _layers_lock:
        _add_layer(undo, cls, name, vars(cls).get(name, _ABSENT), make(getattr(cls, name)))


def _add_layer(undo: ExitStack, owner: object, name: str, below: Any, value: Any) -> None:
    """Set an attribute until ``undo`` closes. A layer that ends out of turn hands what it has found to the next."""
    setattr(owner, name, value)
    layer = _Layer(below)
    layers = _layers.setdefault((id(owner), name), [])
    layers.append(layer)

    def take_off() -> None:
        with _layers_lock:
            if layer is not layers[-1]:
                layers[layers.index(layer) + 1].below = layer.below
            elif layer.below is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, layer.below)
            layers.remove(layer)
            if not layers:
                del _layers[id(owner), name]

    undo.callback(take_off)


def replace_all(slots: Iterable[tuple[Any, str, Callable[[Any], Any]]]) -> Callable[[], None]:
    """Set each ``owner.name`` to ``make(original)``, and return the undo, which keeps anybody's later patch."""
    done = []
    for owner, name, make in slots:
        original = getattr(owner, name)
        done.append((owner, name, original, make(original)))
    # All replacements are made before any is set, so that an error leaves nothing patched.
    for owner, name, _, replacement in done:
        setattr(owner, name, replacement)

    def undo() -> None:
        for owner, name, original, replacement in done:
            if getattr(owner, name) is replacement:
                setattr(owner, name, original)

    return undo


class SharedContext:
    """A process-wide change that the first to enter makes, and the last to leave undoes.

    Args:
        apply: Makes the change, and returns the function that undoes it.
    """

    def __init__(self, apply: Callable[[], Callable[[], object]]) -> None:
        self._apply = apply
        self._lock = threading.RLock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo = self._apply()
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo()


class _Wrapped:
    """A method that goes through a wrapper."""

    def __init__(self, wrapper: Callable[..., Any], method: Callable[..., Any]) -> None:
        self.wrapper = wrapper
        self.__wrapped__ = method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Reduce to the plain method, so that a copy or a pickle of the owner has no wrapper."""
        # Indexing a list returns the method, and puts no name of this package into the pickle.
        return operator.getitem, ([self.__wrapped__], 0)


def _same(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return the method. Pickles of release 0.1 call this function by its name in this module."""
    return method
