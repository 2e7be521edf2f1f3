"""Tells a replay's changes from those that other threads made meanwhile, which have to stay.

A change counts as the replay's unless all of these hold: another thread has run, that thread can get to the object, its
code makes changes of that kind, the replay was not seen to make the change, and the object is no part of the step's
arguments.
"""

import threading
from collections import deque
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from .._utils.user_code import referents_of
from .bytecode import NameUsage
from .layouts import attributes_of, is_shared, layout_of
from .other_threads import OtherThreads
from .snapshots import ATOMS, Attributes, Change, Items

_LONGEST_TRACKED = 10_000
_MOST_ARGUMENT_PARTS = 20_000


class Authorship:
    """The evidence on who has written what during one replay.

    Args:
        arguments: The step's arguments.
    """

    def __init__(self, others: OtherThreads, arguments: Any) -> None:
        self.others = others
        self._argument_parts = _parts_of(arguments) if others else {}
        self.stored: set[str] = set()
        """The attributes and variables that the replay may have assigned."""
        self.augmented: set[str] = set()
        """The attributes and variables to which the replay may have applied an operator such as ``+=``."""
        self.touched: set[int] = set()
        """The ids of the objects that the replay may have written to without naming what it writes."""
        self.may_resize_any_list = False
        self._tracked: dict[int, Items] = {}
        self.running_calls: dict[int, Change] = {}
        """The method call that the replay is making on each tracked sequence, by the sequence's id.

        Each entry holds the items from before the call.
        """

    def note_function(self, usage: NameUsage, is_foreign: bool) -> None:
        """Note what a function that the replay runs may write to.

        ``is_foreign`` is true for the user's and a library's functions. Only those count for resizing, since torch's
        and Python's own do not resize a user's lists.
        """
        self.stored |= usage.stored
        if is_foreign:
            self.augmented |= usage.augmented
            self.may_resize_any_list |= usage.resizes_items

    def track(self, snapshot: Items) -> None:
        """Track the replay's method calls on a sequence that another thread uses, so that both may change it."""
        if self.others and len(snapshot.saved) <= _LONGEST_TRACKED and self.others.is_near(snapshot.target):
            self._tracked[id(snapshot.target)] = snapshot

    def is_tracked(self, sequence: object) -> bool:
        return id(sequence) in self._tracked

    def before_call(self, owner: object) -> None:
        """Note that the replay calls a built-in method that may change its object."""
        snapshot = self._tracked.get(id(owner))
        if snapshot is None or id(owner) in self.running_calls:
            self.touched.add(id(owner))
        else:
            self.running_calls[id(owner)] = Change(snapshot, before=snapshot.read(), after=None, is_kept=False)

    def after_call(self, owner: object) -> Change | None:
        """Return what the call has done to a tracked sequence."""
        call = self.running_calls.pop(id(owner), None)
        return None if call is None else call._replace(after=call.snapshot.read())

    def others_keys(self, snapshot: Attributes, changed: Iterable[str]) -> set[str]:
        """Return those of the changed attributes that other threads have assigned."""
        unexplained = {key for key in changed if key not in self.stored and key not in ("__dict__", "__class__")}
        if not unexplained or id(snapshot.target) in self._argument_parts:
            return set()
        theirs = set()
        for writer in self.others.writers_of(snapshot.target):
            may_assign_any = writer.computes_names and id(snapshot.target) not in self.touched
            theirs |= unexplained if may_assign_any else unexplained & writer.stored
        return theirs

    def is_others_change(self, sequence: object, before: list[Any], after: list[Any]) -> bool:
        """Return whether other threads have made a change that none of the replay's method calls explains."""
        key = id(sequence)
        if self.may_resize_any_list or key in self.touched or key in self.running_calls or key in self._argument_parts:
            return False
        if len(before) == len(after) and not _has_rolled(sequence, before, after):
            return False  # An item was assigned, and nothing shows by whom.
        return any(writer.resizes_lists for writer in self.others.writers_of(sequence))


def _has_rolled(sequence: object, before: list[Any], after: list[Any]) -> bool:
    """Return whether items seem to have left a deque at one end and entered it at the other."""
    if not isinstance(sequence, deque) or len(before) < 2:
        return False
    return before[0] is not after[0] and before[-1] is not after[-1]


def _parts_of(arguments: Any) -> dict[int, Any]:
    """Return, by id, the containers and records among a step's arguments. A model and its owner are not data."""
    parts: dict[int, Any] = {}
    pending = deque([arguments])
    while pending and len(parts) < _MOST_ARGUMENT_PARTS:
        value = pending.popleft()
        cls: Any = type(value)
        if cls in ATOMS or id(value) in parts or issubclass(cls, (Tensor, nn.Module, type, ModuleType, FunctionType)):
            continue
        if is_shared(cls):
            continue
        held = referents_of(value, _MOST_ARGUMENT_PARTS)
        if layout_of(cls).has_dict:
            attributes = attributes_of(value)
            if any(issubclass(type(item), (nn.Module, threading.Thread)) for item in list(attributes.values())):
                continue
            held.append(attributes)
        parts[id(value)] = value
        pending += held
    return parts
