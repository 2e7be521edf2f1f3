"""Records the writes that are to outlast a replay: those of a ``keep_writes`` block, and those of an import."""

import gc
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from .._utils.user_code import origin_of_class
from .journal import Journal
from .snapshots import SEQUENCES, Attributes, Change, Entries, Items

_MOST_NEW_OBJECTS = 10_000


class KeptWrites:
    """A record of what a block writes, which the journal then leaves in place.

    It compares the journal's objects at both ends of the block. Blocks may nest, and the outermost one counts.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._depth = 0
        self._at_start: dict[int, Any] = {}
        """The content of each object that the replay had changed before the block, by the id of its snapshot."""

    def begin(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._at_start = {id(snapshot): snapshot.read() for snapshot in self._changed_snapshots()}

    def end(self) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        changed = set(map(id, self._changed_snapshots()))
        added = []
        for snapshot in self._journal.snapshots:
            if isinstance(snapshot, (Entries, Items)) and (id(snapshot) in changed or id(snapshot) in self._at_start):
                before = self._at_start.get(id(snapshot), snapshot.saved)
                change = Change(snapshot, before, after=snapshot.read(), is_kept=True)
                self._journal.note(change)
                added += change.added()
        self._at_start = {}
        self._save_new_objects(added)

    def _changed_snapshots(self) -> list[Entries | Items]:
        containers = (snapshot for snapshot in self._journal.snapshots if isinstance(snapshot, (Entries, Items)))
        return [snapshot for snapshot in containers if snapshot.has_changed()]

    def _save_new_objects(self, values: Iterable[Any]) -> None:
        """Save what the block has stored, since that outlasts the replay and the rest of the step may write to it.

        The journal's own walk would replace the step's new tensors, and so cut them from their graph.
        """
        pending = list(values)
        seen: set[int] = set()
        while pending and len(seen) < _MOST_NEW_OBJECTS:
            value = pending.pop()
            if id(value) in seen or id(value) in self._journal.found:
                continue
            seen.add(id(value))
            cls = type(value)
            if issubclass(cls, dict) and "__builtins__" not in value:
                pending += self._journal.save(Entries(value)).saved.values()
            elif issubclass(cls, SEQUENCES):
                pending += self._journal.save(Items(value)).saved
            elif issubclass(cls, tuple):
                pending += gc.get_referents(value)
            elif _is_plain_object(cls):
                pending += self._journal.save(Attributes(vars(value))).saved.values()


def _is_plain_object(cls: type) -> bool:
    if issubclass(cls, type) or not cls.__dictoffset__:
        return False
    return cls is SimpleNamespace or origin_of_class(cls) == "user"
