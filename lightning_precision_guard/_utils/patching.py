"""Temporary changes to other people's objects."""

import operator
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

_ABSENT = object()
_ended_overrides: dict[int, tuple[Any, Any]] = {}
"""Each method of :func:`override_method` by its id, with what it has replaced, from its end until it is taken off."""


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


def wrap(undo: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of a method through ``wrapper(method, *args, **kwargs)``, until ``undo`` closes."""
    patch(undo, owner, name, _Wrapped(wrapper, getattr(owner, name)))


def override_method(undo: ExitStack, cls: type, name: str, make: Callable[[Any], Any]) -> None:
    """Give a class the method ``make(original)`` until ``undo`` closes. The original may be an inherited one.

    Overrides of one method may end in any order. One that lies under a later one stays until that ends too.
    """
    previous = vars(cls).get(name, _ABSENT)
    method = make(getattr(cls, name))

    def take_off() -> None:
        _ended_overrides[id(method)] = method, previous
        while ended := _ended_overrides.pop(id(vars(cls).get(name)), None):
            _, below = ended
            if below is _ABSENT:
                delattr(cls, name)
            else:
                setattr(cls, name, below)

    setattr(cls, name, method)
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
