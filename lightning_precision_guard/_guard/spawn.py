"""Carries the guard's state from a spawned or forked rank 0 back to the process that launched it.

Lightning returns nothing of a callback or a plugin, and nothing at all when a child raises, so it goes by a file.
"""

import multiprocessing
import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from .._utils.result_file import ResultFile


class ParentLink:
    """The link between one guard and its copies in child processes. A child passes in its parent's ``address``."""

    def __init__(self, address: tuple[str, int] | None = None) -> None:
        self.address = address or (f"{tempfile.gettempdir()}/precision-guard-{uuid.uuid4().hex}.json", os.getpid())
        path, self._parent_pid = self.address
        self._file = ResultFile(Path(path))
        self._child_pid: int | None = None
        weakref.finalize(self, _discard, self._file.path, self._parent_pid)

    @property
    def in_child(self) -> bool:
        parent = multiprocessing.parent_process()
        return parent is not None and parent.pid == self._parent_pid

    def send(self, state: dict[str, Any]) -> None:
        self._file.write(state)

    def receive(self) -> dict[str, Any] | None:
        """Return the state that a child has sent, or None. The parent then deletes the file."""
        if self._child_pid == os.getpid():  # A child reads only once, to get what an earlier launch left.
            return None
        if os.getpid() != self._parent_pid:
            self._child_pid = os.getpid()
        if state := self._file.read():
            _discard(self._file.path, self._parent_pid)
        return state


def _discard(path: Path, parent_pid: int) -> None:
    if os.getpid() == parent_pid:
        path.unlink(missing_ok=True)
