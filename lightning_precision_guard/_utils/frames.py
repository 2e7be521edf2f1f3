"""Reads the live stack, to find out who is calling.

Nothing here is a generator or names torch. Dynamo can be shown these frames, and it skips only those that do neither.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

IN_PACKAGE = __name__.partition(".")[0] + "."
"""The prefix of the names of this package's modules."""


def calling_frame(levels: int = 1) -> FrameType:
    """Return the frame that lies ``levels`` calls above the function that asks. Level 0 is that function's own."""
    return sys._getframe(levels + 1)


def module_of(frame: FrameType) -> str:
    """Return the name of the module whose code a frame runs, or an empty string."""
    return str(frame.f_globals.get("__name__", ""))


def live_frames(start: FrameType | None = None) -> list[FrameType]:
    """Return the frames from ``start`` outwards. The default start is the function that asks."""
    frames = []
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def nearest_frame(is_wanted: Callable[[FrameType], bool], start: FrameType | None = None) -> FrameType | None:
    """Return the first frame from ``start`` outwards that ``is_wanted`` accepts, or None."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None and not is_wanted(frame):
        frame = frame.f_back
    return frame


def nearest_frame_outside(prefixes: tuple[str, ...], start: FrameType | None = None) -> FrameType | None:
    """Return the first frame from ``start`` outwards whose module's name has none of the prefixes, or None."""
    return nearest_frame(lambda frame: not module_of(frame).startswith(prefixes), start or sys._getframe(1))


def calling_object(is_wanted: Callable[[Any], bool]) -> Any:
    """Return the nearest ``self`` on the stack that ``is_wanted`` accepts, or None."""

    def has_wanted_self(frame: FrameType) -> bool:
        variables = frame.f_locals
        return "self" in variables and is_wanted(variables["self"])

    frame = nearest_frame(has_wanted_self, sys._getframe(1))
    return None if frame is None else frame.f_locals["self"]


def first_argument(frame: FrameType) -> Any:
    """Return the value of the first variable of a frame's function, or None if it has no variables."""
    names = frame.f_code.co_varnames
    return frame.f_locals.get(names[0]) if names else None
