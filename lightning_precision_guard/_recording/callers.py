"""Notes the Python stack of each recorded call, so that the search can blame a line that no replay runs."""

import dis
from types import CellType, FrameType, FunctionType

from torch import nn

from .._utils.frames import first_argument, live_frames
from .._utils.user_code import is_plumbing, origin_of
from .entries import CallerFrame


class Callers:
    """Reads the stacks of one recording.

    Args:
        start: The frame in which the recording starts.
        is_inside: Whether all recorded calls are made from inside that frame, which then is no part of their stacks.
    """

    def __init__(self, start: FrameType, is_inside: bool) -> None:
        self._outer_frames = [start] if is_inside else live_frames(start)
        self._levels = {id(frame): level for level, frame in enumerate(self._outer_frames)}
        # A frame that is further out than a running one waits in its call, so its line stays the same.
        self._outer = () if is_inside else tuple(_noted(frame, owner=None) for frame in self._outer_frames)

    def of_call(self, frame: FrameType | None) -> tuple[CallerFrame, ...]:
        """Return the stack from a frame outwards."""
        inner = []
        while frame is not None and id(frame) not in self._levels:
            if origin_of(frame.f_code.co_filename) != "guard":
                is_method = frame.f_code.co_argcount > 0 and frame.f_code.co_varnames[0] == "self"
                inner.append(_noted(frame, first_argument(frame) if is_method else None))
            frame = frame.f_back
        if frame is None or not self._outer:
            return tuple(inner)
        return (*inner, _noted(frame, owner=None), *self._outer[self._levels[id(frame)] + 1 :])

    def loop_frame(self, frame: FrameType) -> tuple[FrameType, int]:
        """Return the innermost frame of the user's that has been running since the start.

        Returns:
            That frame, and the number of frames around it.
        """
        running = [one for one in live_frames(frame) if id(one) in self._levels]
        found = next((one for one in running if not is_plumbing(one.f_code.co_filename)), running[-1])
        return found, len(self._outer_frames) - self._levels[id(found)] - 1


def _noted(frame: FrameType, owner: object) -> CallerFrame:
    module = owner if isinstance(owner, nn.Module) else None
    return CallerFrame(frame.f_code, frame.f_lineno, frame.f_globals, module, frame.f_lasti)


def function_of(frame: FrameType) -> FunctionType:
    """Return a function that has a frame's code, to stand for that code in the search. It is never called."""
    cells = tuple(CellType() for _ in frame.f_code.co_freevars)
    return FunctionType(frame.f_code, frame.f_globals, closure=cells)


def is_in_loop(frame: FrameType) -> bool:
    """Return whether a frame is inside a ``for`` or a ``while``, so that it will run on with the code that it has."""
    jumps = (
        one for one in dis.get_instructions(frame.f_code) if one.opcode in dis.hasjrel or one.opcode in dis.hasjabs
    )
    return any(jump.argval <= frame.f_lasti < jump.offset for jump in jumps)
