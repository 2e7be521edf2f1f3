"""Holds signals back during a check.

A handler runs in the middle of whatever code the signal finds. In a replay it would see muted copies, so SLURM's would
save no checkpoint. Ctrl-C could strike while things are being put back, so it ends the running replay at a safe
place, and its handler runs once everything is whole again.
"""

import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from .._utils.errors import UnsafeToReplay
from .._utils.user_code import origin_of
from . import thread_state

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class _DeferredHandlers(threading.local):
    """The handlers that wait for the end of the check."""

    def __init__(self) -> None:
        self.waiting: dict[int, Callable[[], Any]] = {}


_deferred = _DeferredHandlers()


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold signals back, and run their handlers when the block ends.

    Ctrl-C waits only for the next safe place, and a second Ctrl-C does not wait at all.
    """
    handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}

    def defer(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in _deferred.waiting:
            deliver_ctrl_c()
        else:
            _deferred.waiting[number] = lambda: handlers[number](number, inspect.currentframe())
            if number == signal.SIGINT and thread_state.thread.replaying:
                _end_replay(frame)

    with ExitStack() as undo:
        for number in handlers:
            undo.callback(_deliver, number)
        for number, handler in handlers.items():
            undo.callback(signal.signal, number, handler)
            signal.signal(number, defer)
        yield


def _end_replay(frame: FrameType | None) -> None:
    """Stop the replay now if the signal found the step's code or a wait, or else at its next line or operator."""
    replay = thread_state.thread
    replay.stopped_by = replay.stopped_by or UnsafeToReplay("Ctrl-C ended a replay")
    if replay.isolating and frame is not None and (_is_steps_own(frame) or frame.f_globals is vars(threading)):
        raise thread_state.Stop
    replay.line_watch.start(_raise_stop)


def _is_steps_own(frame: FrameType) -> bool:
    """Return whether a frame runs the user's code or a library's, where an exception harms none of the guard's work."""
    return origin_of(frame.f_code.co_filename) in ("user", "library")


def _raise_stop(frame: FrameType, event: str) -> None:
    if event == "line" and _is_steps_own(frame):
        raise thread_state.Stop


def deliver_ctrl_c() -> None:
    """Run the handler of a Ctrl-C that was held back, if there is one. Call it at a safe place in a long block."""
    _deliver(signal.SIGINT)


def _deliver(number: int) -> None:
    if handle := _deferred.waiting.pop(number, None):
        handle()
