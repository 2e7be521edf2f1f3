"""Runs a callback before each line of a step's own code. The profile hook sees nothing unless a function is called."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from .._utils.frames import live_frames
from .._utils.user_code import origin_of
from .thread_state import thread


def is_steps_own(frame: FrameType) -> bool:
    """Return whether a frame runs the user's code or a library's, where an exception harms none of the guard's work."""
    return origin_of(frame.f_code.co_filename) in ("user", "library")


class LineWatch:
    """Python's trace hook for one replay. The hook is slow, so it is off until something needs it.

    Args:
        undo: Gives the hook back to a debugger or to coverage.
        base: The frame in which the replay was started.
    """

    def __init__(self, undo: ExitStack, base: FrameType) -> None:
        self._previous = sys.gettrace()
        self._base_code = base.f_code
        self._is_on = False
        undo.callback(self._stop)

    @property
    def is_free(self) -> bool:
        """Whether the trace hook is unused, both by this watch and by a tool such as a debugger."""
        return self._previous is None and not self._is_on

    def start(self, on_line: Callable[[FrameType], None]) -> None:
        """Call ``on_line`` before each further line of the step, also in the functions that are running."""

        def trace_lines(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "line" and thread.isolating:
                on_line(frame)
            return trace_lines

        def trace_calls(frame: FrameType, event: str, argument: Any) -> Any:
            return trace_lines if is_steps_own(frame) else None

        self._is_on = True
        for frame in live_frames():
            if frame.f_code is self._base_code:
                break
            if is_steps_own(frame):
                frame.f_trace = trace_lines
        sys.settrace(trace_calls)

    def _stop(self) -> None:
        if self._is_on:
            sys.settrace(self._previous)
