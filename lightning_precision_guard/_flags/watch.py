"""Finds out which line changed a precision flag. It costs nothing until one of torch's setters is called."""

import sys
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from .._utils.patching import SharedContext, replace_all
from . import switches

_HISTORY = 100
_BYSTANDERS = ("torch", "contextlib", __name__.partition(".")[0])
# These put the flags back as they found them, so the line that called them changed nothing.
_SELF_RESTORING = ("torch._dynamo.convert_frame", "torch._inductor", "torch.export")

_watches: list["FlagWatch"] = []


class Write(NamedTuple):
    """A call of a setter that changed the flags, with their fingerprints."""

    file: str
    line: int
    before: tuple[str, ...]
    after: tuple[str, ...]


class FlagWatch:
    """Records, between :meth:`start` and :meth:`stop`, the writes that change a flag, on any thread.

    Args:
        on_choice: Is told of each write that is meant to last, also if the flag had that value already. It gets what
            :func:`switches.meaning_of_write` returns.
    """

    def __init__(self, on_choice: Callable[[dict[str, bool]], None] = lambda choice: None) -> None:
        self.writes: deque[Write] = deque(maxlen=_HISTORY)
        self.on_choice = on_choice
        self.calls = 0
        """How often a setter was called, by anyone but this package."""

    @property
    def last(self) -> str | None:
        """The latest write as "file:line"."""
        return f"{self.writes[-1].file}:{self.writes[-1].line}" if self.writes else None

    def start(self) -> None:
        if self not in _watches:
            _setters_wrapped.__enter__()
            _watches.append(self)

    def stop(self) -> None:
        if self in _watches:
            _watches.remove(self)
            _setters_wrapped.__exit__()


_setters_wrapped = SharedContext(lambda: replace_all([(*slot, _watched) for slot in switches.setter_slots()]))


def _watched(setter: Callable[..., Any]) -> Callable[..., Any]:
    # Dynamo may be shown this frame and those it calls. It leaves them alone if none names torch or is a generator.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return setter(*args, **kwargs)
        before = switches.fingerprint()
        result = setter(*args, **kwargs)
        after = switches.fingerprint()
        for watch in list(_watches):
            watch.calls += 1
        if frame := _author(sys._getframe(1)):
            is_lasting = not _is_for_a_block(sys._getframe(1), frame)
            for watch in list(_watches):
                if after != before:
                    watch.writes.append(Write(frame.f_code.co_filename, frame.f_lineno, before, after))
                if is_lasting:
                    watch.on_choice(switches.meaning_of_write(setter.__name__, args))
        return result

    # Dynamo lists torch's functions once, at its first use. Without this it would list the wrapper for good.
    wrapper._torchdynamo_inline = setter  # type: ignore[attr-defined]
    return wrapper


def _is_for_a_block(frame: FrameType | None, author: FrameType) -> bool:
    """Return whether a context manager makes the write, which then sets a flag for a while or puts it back."""
    outermost = author.f_back or author  # For a manager that is written as a generator, this is contextlib's frame.
    while frame is not None and frame is not outermost.f_back:
        if frame.f_code.co_name in ("__enter__", "__exit__"):
            return True
        frame = frame.f_back
    return False


def _author(frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_SELF_RESTORING):
            return None
        generated = frame.f_code.co_filename.startswith("<eval_with_key>")
        if not generated and module.partition(".")[0] not in _BYSTANDERS:
            return frame
        frame = frame.f_back
    return None
