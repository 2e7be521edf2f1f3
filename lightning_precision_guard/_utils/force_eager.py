"""Running compiled code eagerly for a while, without touching its compiled graphs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_lock = threading.RLock()
_users = 0
_stance: Any = None


def begin_eager() -> None:
    # The stance is process-wide, so the first to come sets it and the last to leave puts it back.
    global _users, _stance
    with _lock:
        if not _users:
            _stance = torch.compiler.set_stance("force_eager")
        _users += 1


def end_eager() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _stance.__exit__(None, None, None)


@contextmanager
def eagerly() -> Iterator[None]:
    begin_eager()
    try:
        yield
    finally:
        end_eager()
