"""The registry of marks, which counts them, so that marks on the same code may start and end in any order."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import NamedTuple

import torch

from .casts import Strength
from .pin_start import PinStart

Place = tuple[int, int]
"""The line and column at which a statement starts."""

WRAPPER_TAG = "_strict_fp32"
"""The attribute that is True on a strict wrapper. Such a wrapper is strict for good, so it needs no count."""


class Mark(NamedTuple):
    """A request to run code in a strict region: the statement at ``place``, or all of the code if that is None."""

    strength: Strength
    place: Place | None = None
    pin_start: PinStart | None = None
    """When it was put in force, if it is a pin. Unlike other marks, a pin is not copied with its module."""
    spared_calls: frozenset[str] = frozenset()
    """The calls in the statement that are made before the region opens."""

    @property
    def applies_now(self) -> bool:
        return not (self.pin_start and self.pin_start.is_after_running_graph())


STRICT_MARK = Mark(Strength.STRICT)
"""The mark of ``strict_fp32`` and of the ``strict_*`` options."""


class MarkCounts:
    """The marks on one function, or on one method of one module. Of several in one place, the strongest counts.

    Args:
        lasting: The strength of a mark on all of the code that never ends, if there is one.
    """

    def __init__(self, lasting: Strength | None = None) -> None:
        self._counts: Counter[Mark] = Counter([Mark(lasting)] if lasting else [])
        self.strength = lasting
        """The strength for all of the code, or None. It is an attribute, so that dynamo can guard on it."""

    @property
    def is_empty(self) -> bool:
        return not self._counts

    @property
    def statement_marks(self) -> list[Mark]:
        return [mark for mark in self._counts if mark.place is not None]

    @property
    def strength_of_copies(self) -> Strength | None:
        """The strength for all of the code without its pins, or None."""
        return _strongest(mark for mark in self._counts if mark.pin_start is None)

    def strength_now(self) -> Strength | None:
        """Return the strength for a call that is about to be made, or None."""
        if torch.compiler.is_compiling():
            return self.strength
        return _strongest(mark for mark in self._counts if mark.applies_now)

    def add(self, marks: Iterable[Mark], undo: ExitStack, on_change: Callable[[], None]) -> None:
        """Count the marks until ``undo`` closes. ``on_change`` is called now, and again once they have ended."""
        added = Counter(marks)

        def remove() -> None:
            self._set_counts(self._counts - added)
            on_change()

        self._set_counts(self._counts + added)
        undo.callback(remove)
        on_change()

    def _set_counts(self, counts: Counter[Mark]) -> None:
        self._counts = counts
        self.strength = _strongest(counts)


def _strongest(marks: Iterable[Mark]) -> Strength | None:
    """Return the greatest strength among the marks that are on all of the code."""
    return max((mark.strength for mark in marks if mark.place is None), default=None)


# A module keeps the counts for its methods itself, so that they are copied, pickled and freed with it.
_on_functions: dict[object, MarkCounts] = {}


def on_function(function: object) -> MarkCounts:
    """Return the marks on a function and on its statements."""
    return _on_functions.get(function) or MarkCounts()


def add_to_function(function: object, marks: Iterable[Mark], undo: ExitStack, on_change: Callable[[], None]) -> None:
    """Count marks on a function or on its statements, as :meth:`MarkCounts.add` does."""
    counts = _on_functions.setdefault(function, MarkCounts())

    def update() -> None:
        if counts.is_empty:
            _on_functions.pop(function, None)
        on_change()

    counts.add(marks, undo, update)


def is_marked(function: object) -> bool:
    """Return whether a function is a wrapper that ``strict_fp32`` has made."""
    return getattr(function, WRAPPER_TAG, False) is True


def check_markable(function: object) -> None:
    """Raise ``TypeError`` unless a strict region around a call of ``function`` would cover its body."""
    if inspect.isclass(function) or not callable(function):
        raise TypeError(f"strict_fp32 takes a function, a method or a module instance, not {function!r}.")
    if runs_later(function):
        raise TypeError(f"The body of {function!r} runs after the call returns. Put `with strict_fp32():` inside it.")


def runs_later(function: object) -> bool:
    """Return whether the body runs only after the call has returned, as in a generator or an async function."""
    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return any(test(function) for test in tests)
