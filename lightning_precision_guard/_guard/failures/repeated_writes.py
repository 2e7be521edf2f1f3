"""Keeps a step that is taken again from counting its batch twice.

Nothing has watched the attempt that failed. A replay that fails in the same way shows what it wrote: BatchNorm's
statistics, a metric, a counter, a list. Those writes are taken back once the second attempt has repeated them.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from ..._replay import stubs
from ..._replay.journal import Journal
from ..._replay.replay_values import ReplayValues
from ..._replay.sharding import may_be_managed
from ..._replay.snapshots import Elements, Entries, Items, ObjectSnapshot, TensorValues, are_same
from ..._utils.patching import wrap
from ..._utils.torch_private import is_freed, plain_torch
from ..framework import Framework

_ABSENT = object()


class RepeatedWrites:
    """The writes of a failed attempt that would add up if they were made again.

    Args:
        is_put_back: Returns whether an object gets its first state back anyway, as the batch does.
    """

    def __init__(self, is_put_back: Callable[[object], bool]) -> None:
        self._is_put_back = is_put_back
        self._corrections: list[Callable[[], object]] = []
        self._log_calls = 0

    def note(self, journal: Journal, values: ReplayValues) -> None:
        """Look at the replay's end. It started from what the attempt had left, so an assignment shows no change."""
        self._log_calls = values.log_calls
        with plain_torch():
            for snapshot in reversed(journal.snapshots):
                if not self._is_put_back(snapshot.target):
                    self._note_snapshot(snapshot, journal)

    def _note_snapshot(self, snapshot: ObjectSnapshot, journal: Journal) -> None:
        if isinstance(snapshot, Entries):
            now = snapshot.read()
            for key in snapshot.changed_keys():
                is_fsdps = may_be_managed(now, now.get(key), snapshot.saved.get(key))
                if not (is_fsdps or key in snapshot.overridden or key == "training"):
                    self._note_entry(snapshot, key, journal.original_of(now.get(key, _ABSENT)))
        elif isinstance(snapshot, Items):
            self._note_items(snapshot, list(map(journal.original_of, snapshot.read())))
        elif _has_other_elements(snapshot):
            self._corrections.append(snapshot.write)

    def _note_entry(self, snapshot: Entries, key: Any, after: Any) -> None:
        before = snapshot.saved.get(key, _ABSENT)
        if type(before) is int and type(after) is int:  # The rest of the step may count on.
            self._corrections.append(lambda: snapshot.put(key, snapshot.read()[key] - (after - before)))
        elif before is _ABSENT:
            self._corrections.append(lambda: snapshot.remove(key))
        elif after is not _ABSENT and _differ(before, after):
            has_graph = isinstance(before, Tensor) and before.grad_fn is not None
            self._corrections.append(lambda: snapshot.put(key, before.detach() if has_graph else before))

    def _note_items(self, snapshot: Items, after: list[Any]) -> None:
        before = snapshot.saved
        added = len(after) - len(before)
        if type(snapshot.target) is list and 0 < added <= len(before) and are_same(before, after[: len(before)]):
            # The failed attempt's items go, so that those which were computed with the cure stay.
            self._corrections.append(lambda: _remove_items(snapshot.target, before[-added:], len(before) - added))
        elif added or any(map(_differ, before, after)):
            self._corrections.append(snapshot.write)

    def skip_logged_values(self, framework: Framework, undo: ExitStack) -> None:
        """Leave out as many calls of a module's ``log`` as the failed attempt has made, until ``undo`` closes."""

        def log_unless_repeated(log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if self._log_calls:
                self._log_calls -= 1
            else:
                log(*args, **kwargs)

        for root in framework.modules:
            for name, stub in framework.overrides(root).items():
                if stub is stubs.log_value:
                    wrap(undo, root, name, log_unless_repeated)

    def take_back(self) -> None:
        """Leave the effect of one attempt. Call it after the second."""
        with plain_torch():
            for correct in self._corrections:
                with suppress(KeyError, TypeError, RuntimeError):  # The rest of the step has removed or replaced it.
                    correct()


def _has_other_elements(snapshot: ObjectSnapshot) -> bool:
    if isinstance(snapshot, TensorValues):
        return _differ(snapshot.saved, snapshot.target)
    return isinstance(snapshot, Elements) and snapshot.has_changed()


def _remove_items(items: list[Any], unwanted: list[Any], start: int) -> None:
    place = slice(start, start + len(unwanted))
    if are_same(items[place], unwanted):
        del items[place]


def _differ(before: Any, after: Any) -> bool:
    """Return whether two values differ in content. Any other new object is taken for the same thing made again."""
    if before is after:
        return False
    if isinstance(before, Tensor) and isinstance(after, Tensor):
        is_comparable = before.layout == after.layout == torch.strided and before.device == after.device
        return is_comparable and not (is_freed(before) or is_freed(after) or torch.equal(before, after))
    if isinstance(before, Number) and isinstance(after, Number):
        return before != after
    return (
        type(before) is type(after) and isinstance(before, (list, tuple, dict, set, str)) and len(before) != len(after)
    )
