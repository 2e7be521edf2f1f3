"""Finds out which line changed a precision flag. It costs nothing until one of torch's setters is called."""

from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from .._utils.frames import calling_frame, live_frames, module_of, nearest_frame
from .._utils.patching import SharedContext, replace_all
from . import switches
from .program_choices import BlockPart, SetterCall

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
        if not self.writes:
            return None
        write = self.writes[-1]
        return f"{write.file}:{write.line}"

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
        caller = calling_frame()
        if author := _author(caller):
            call = SetterCall(
                turns_off=switches.meaning_of_write(setter.__name__, args),
                block_part=_block_part(caller, author),
                function=(setter.__name__, author.f_code, id(author)),
                position=author.f_lasti,
            )
            for watch in list(_watches):
                if after != before:
                    watch.writes.append(Write(author.f_code.co_filename, author.f_lineno, before, after))
                watch.on_call(call)
        return result

    # Dynamo lists torch's functions once, at its first use. Without this it would list the wrapper for good.
    vars(wrapper)["_torchdynamo_inline"] = setter
    return wrapper


def _block_part(caller: FrameType, author: FrameType) -> BlockPart | None:
    """Return the method of a context manager in which a write is made, if any."""
    outermost = author.f_back or author  # For a manager that is written as a generator, this is contextlib's frame.
    for frame in live_frames(caller):
        code = frame.f_code
        if code.co_name in ("__enter__", "__exit__") and code.co_argcount:
            return BlockPart(code.co_name, manager=id(frame.f_locals.get(code.co_varnames[0])))
        if frame is outermost:
            break
    return None


def _author(caller: FrameType) -> FrameType | None:
    """Return the program's frame that is behind a write, or None if there is none or torch will undo the write."""
    frame = nearest_frame(lambda frame: _undoes_its_writes(frame) or _is_program(frame), caller)
    return None if frame is None or _undoes_its_writes(frame) else frame


def _undoes_its_writes(frame: FrameType) -> bool:
    return module_of(frame).startswith(_SELF_RESTORING)


def _is_program(frame: FrameType) -> bool:
    is_generated_by_fx = frame.f_code.co_filename.startswith("<eval_with_key>")
    package = module_of(frame).partition(".")[0]
    return not is_generated_by_fx and package not in _BYSTANDERS
