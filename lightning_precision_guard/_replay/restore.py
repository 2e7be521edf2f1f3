"""Puts back what a replay has changed, and spares what it was told to keep and what other threads have written."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .authorship import Authorship
from .other_threads import OtherThreads
from .snapshots import Attributes, Change, Entries, GeneratorState, Items, ObjectSnapshot, are_same

_MOST_ROUNDS = 8
_OriginalOf = Callable[[Any], Any]


def put_back(snapshot: ObjectSnapshot, changes: list[Change], authorship: Authorship, original_of: _OriginalOf) -> None:
    """Restore one object.

    Args:
        changes: The changes to the object that the journal recorded, the earliest first.
        original_of: Gives the object that a value stands in for in the replay, or else the value itself.
    """
    if not (changes or snapshot.has_changed()):
        return
    if isinstance(snapshot, Items):
        _put_back_items(snapshot, changes, authorship, original_of)
    elif isinstance(snapshot, Entries):
        _put_back_entries(snapshot, changes, authorship, original_of)
    else:
        snapshot.write()


def _put_back_entries(
    snapshot: Entries, changes: list[Change], authorship: Authorship, original_of: _OriginalOf
) -> None:
    for change in changes:
        snapshot.merge(change.before, change.after, original_of)
    if not isinstance(snapshot, Attributes):
        snapshot.write()
        return
    changed = [key for key in snapshot.changed_keys() if key != "__warningregistry__"]
    theirs = authorship.others_keys(snapshot, changed)
    snapshot.write_keys(key for key in changed if key not in theirs)


def _put_back_items(snapshot: Items, changes: list[Change], authorship: Authorship, original_of: _OriginalOf) -> None:
    """Restore a sequence, but spare the changes that are to be kept and those that other threads made.

    It goes through the sequence's history, since what happened between the replay's own changes may be another
    thread's.
    """

    def spare_if_theirs(before: list[Any], after: list[Any]) -> None:
        if not are_same(before, after) and authorship.is_others_change(snapshot.target, before, after):
            snapshot.merge(before, after, original_of)

    latest = snapshot.saved
    for change in changes:
        spare_if_theirs(latest, change.before)
        if change.is_kept:
            snapshot.merge(change.before, change.after, original_of)
        latest = change.after
    # The other thread keeps running, and may change the sequence again while its last change is being judged.
    for _ in range(_MOST_ROUNDS):
        now = snapshot.read()
        if are_same(latest, now):
            break
        spare_if_theirs(latest, now)
        latest = now
    if are_same(latest, snapshot.saved):
        return
    if authorship.is_tracked(snapshot.target):
        snapshot.write_difference(latest)
    else:
        snapshot.write()


class GlobalStreams:
    """The global random streams of torch, Python and NumPy, as they were when a replay started.

    The journal saves a stream once the replay is seen to use it. This undoes the draws that nobody saw, such as an
    extension's, unless another thread may have made them and would then draw the same numbers again.
    """

    def __init__(self, others: OtherThreads) -> None:
        self._others = others
        python_stream = random.random.__self__  # type: ignore[attr-defined]
        numpy_stream = np.random.random.__self__  # type: ignore[attr-defined]
        self._torch = GeneratorState(torch.default_generator)
        self._python_and_numpy = [GeneratorState(python_stream), GeneratorState(numpy_stream)]
        self._spare_gaussian = Attributes(vars(python_stream))

    def restore(self) -> None:
        has_moved = not torch.equal(self._torch.read(), self._torch.saved)
        if has_moved and not any(other.uses_torch() for other in self._others.active()):
            self._torch.write()
        for state in self._python_and_numpy:
            if not self._others.active() or (_has_moved(state) and not self._others.writers_of(state.target)):
                state.write()
        self._spare_gaussian.write()


def _has_moved(state: GeneratorState) -> bool:
    return pickle.dumps(state.read()) != pickle.dumps(state.saved)
