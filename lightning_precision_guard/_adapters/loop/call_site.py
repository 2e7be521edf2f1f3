"""What can be told about a call in the user's own loop, from the function and from the thread's state."""

import threading
from functools import partial

import torch

from ..._utils.frames import nearest_frame
from ..._utils.torch_private import dispatch_modes, is_tracing, is_transformed
from ..._utils.user_code import is_plumbing


class _Enclosing(threading.local):
    """The calls that this thread is in."""

    watched_call = False


enclosing = _Enclosing()


def name_of(function: object) -> str:
    """Return a name for a function that stays the same if the loop makes the function anew at each step."""
    while isinstance(function, partial):
        function = function.func
    name: str = getattr(function, "__qualname__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"{name}:{code.co_firstlineno}" if code and name.endswith("<lambda>") else name


def calling_line() -> str:
    """Return the function and the line of the user's code, or a library's, that is making a call."""
    frame = nearest_frame(lambda frame: not is_plumbing(frame.f_code.co_filename))
    return f"{frame.f_code.co_name}:{frame.f_lineno}" if frame else "a call"


def stage_of_call() -> str:
    """Return the stage of a call made now. Only the grad mode tells training from scoring."""
    return "train" if torch.is_grad_enabled() else "validate"


def is_recorded_by_torch() -> bool:
    """Return whether torch is tracing, transforming or capturing the call, and would take a replay for a part of it."""
    if is_tracing() or is_transformed():
        return True
    if any(type(mode).__module__.startswith("torch.") for mode in dispatch_modes()):
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
