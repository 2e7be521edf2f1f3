"""Holds signals back during a check.

A handler runs in the middle of whatever code the signal finds. In a replay it would see muted copies, so SLURM's would
save no checkpoint. Ctrl-C could strike while things are being put back.
"""

import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class _Thread(threading.local):
    """The handlers that wait for the end of the check."""

    def __init__(self) -> None:
        self.waiting: dict[int, Callable[[], Any]] = {}


_thread = _Thread()


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Handlers run when the block ends. A second Ctrl-C does not wait, as the block may hang."""
    handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}

    def defer(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in _thread.waiting:
            deliver_ctrl_c()
        else:
            _thread.waiting[number] = lambda: handlers[number](number, inspect.currentframe())

    with ExitStack() as undo:
        for number in handlers:
            undo.callback(_deliver, number)
        for number, handler in handlers.items():
            undo.callback(signal.signal, number, handler)
            signal.signal(number, defer)
        yield


def deliver_ctrl_c() -> None:
    """For a safe place in a long block."""
    _deliver(signal.SIGINT)


def _deliver(number: int) -> None:
    if handle := _thread.waiting.pop(number, None):
        handle()
