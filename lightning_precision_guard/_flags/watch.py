"""Finds out which line changed a precision flag. It costs nothing until one of torch's setters is called."""

import sys
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal, NamedTuple

from torch.compiler import is_compiling

from .._utils.patching import SharedContext, replace_all
from . import switches
from .choices import SetterCall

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
    """A record of the writes that change a flag, on any thread, between :meth:`start` and :meth:`stop`.

    Args:
        on_call: Is called for each of the program's calls of a setter, also if the flag had that value already.
    """

    def __init__(self, on_call: Callable[[SetterCall], None] = lambda call: None) -> None:
        self.writes: deque[Write] = deque(maxlen=_HISTORY)
        self.on_call = on_call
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
    """Wrap one of torch's setters, so that it reports its calls to each running :class:`FlagWatch`."""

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
            call = SetterCall(
                switches.meaning_of_write(setter.__name__, args),
                _block_part(sys._getframe(1), frame),
                (setter.__name__, frame.f_code, id(frame)),
                frame.f_lasti,
            )
            for watch in list(_watches):
                if after != before:
                    watch.writes.append(Write(frame.f_code.co_filename, frame.f_lineno, before, after))
                watch.on_call(call)
        return result

    # Dynamo lists torch's functions once, at its first use. Without this it would list the wrapper for good.
    wrapper._torchdynamo_inline = setter  # type: ignore[attr-defined]
    return wrapper


def _block_part(frame: FrameType | None, author: FrameType) -> Literal["__enter__", "__exit__"] | None:
    """Return the method of a context manager in which a write is made, if any."""
    outermost = author.f_back or author  # For a manager that is written as a generator, this is contextlib's frame.
    while frame is not None and frame is not outermost.f_back:
        if frame.f_code.co_name == "__enter__":
            return "__enter__"
        if frame.f_code.co_name == "__exit__":
            return "__exit__"
        frame = frame.f_back
    return None


def _author(frame: FrameType | None) -> FrameType | None:
    """Return the program's frame that is behind a write, or None if there is none or torch will undo the write."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_SELF_RESTORING):
            return None
        generated = frame.f_code.co_filename.startswith("<eval_with_key>")
        if not generated and module.partition(".")[0] not in _BYSTANDERS:
            return frame
        frame = frame.f_back
    return None
