"""Carries the guard's state from a spawned or forked rank 0 back to the process that launched it.

Lightning returns nothing of a callback or a plugin, and nothing at all when a child raises, so it goes by a file.
"""

import json
import multiprocessing
import os
import tempfile
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._utils.io import write_atomically


class SpawnStateFile:
    """The file of one guard. A spawned process passes in its parent's ``address``."""

    def __init__(self, address: tuple[str, int] | None = None) -> None:
        self.address = address or (f"{tempfile.gettempdir()}/precision-guard-{uuid.uuid4().hex}.json", os.getpid())
        self._path = Path(self.address[0])
        self._parent_pid = self.address[1]
        self._child_pid: int | None = None
        weakref.finalize(self, _discard, self._path, self._parent_pid)

    @property
    def in_child(self) -> bool:
        parent = multiprocessing.parent_process()
        return parent is not None and parent.pid == self._parent_pid

    def send(self, state: dict[str, Any]) -> None:
        with suppress(OSError):
            write_atomically(self._path, json.dumps(state).encode())

    def receive(self) -> dict[str, Any] | None:
        """Return the state that a child has sent, or None. The parent then deletes the file."""
        if self._child_pid == os.getpid():  # A child reads only once, to get what an earlier launch left.
            return None
        if os.getpid() != self._parent_pid:
            self._child_pid = os.getpid()
        try:
            state = json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            return None
        _discard(self._path, self._parent_pid)
        return state


def _discard(path: Path, parent_pid: int) -> None:
    if os.getpid() == parent_pid:
        path.unlink(missing_ok=True)
