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
    def __init__(self) -> None:
        self._settle()

    def _settle(self) -> None:
        self._home = os.getpid()
        self._child_pid: int | None = None
        self._path = Path(tempfile.gettempdir(), f"precision-guard-{uuid.uuid4().hex}.json")
        weakref.finalize(self, _discard, self._path, self._home)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._home == os.getpid():  # A copy is a guard of its own.
            self._settle()

    @property
    def in_child(self) -> bool:
        parent = multiprocessing.parent_process()
        return parent is not None and parent.pid == self._home

    def send(self, state: dict[str, Any]) -> None:
        with suppress(OSError):
            write_atomically(self._path, json.dumps(state).encode())

    def receive(self) -> dict[str, Any] | None:
        if (
            self._child_pid == os.getpid()
        ):  # A forked child may read what an earlier launch left, but never its own news.
            return None
        if os.getpid() != self._home:
            self._child_pid = os.getpid()
        try:
            state = json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            return None
        _discard(self._path, self._home)
        return state


def _discard(path: Path, home: int) -> None:
    if os.getpid() == home:
        path.unlink(missing_ok=True)
