"""Follows a replay that is ending line by line, where the profile hook sees nothing or is gone."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from .._utils.frames import live_frames
from .thread_state import thread


class LineWatch:
    """Python's trace hook for one replay. The hook is slow, so it is off until the replay has been told to stop.

    Args:
        undo: Gives the hook back to a debugger or to coverage.
        base: The frame in which the replay was started.
    """

    def __init__(self, undo: ExitStack, base: FrameType) -> None:
        self._previous = sys.gettrace()
        self._base_code = base.f_code
        self._is_on = False
        undo.callback(self._stop)

    def start(self, on_event: Callable[[FrameType, str], None]) -> None:
        """Call ``on_event`` at each further call, line and exception, also in the functions that are running."""

        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            if thread.isolating:
                on_event(frame, event)
            return trace

        self._is_on = True
        for frame in live_frames():
            if frame.f_code is self._base_code:
                break
            frame.f_trace = trace
        sys.settrace(trace)

    def _stop(self) -> None:
        if self._is_on:
            sys.settrace(self._previous)
