"""The replay that runs on this thread, and the patches that act on that thread alone."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from traceback import walk_stack
from typing import Any, NoReturn

import torch

from .._utils.errors import GUARD_IT, UnsafeToReplay
from .._utils.patching import replace_all
from .._utils.user_code import origin_of, place_among
from .usage import usage_of


class Stop(BaseException):
    """Ends a replay from inside the user's code. An ``except Exception`` there does not catch it."""


class _Thread(threading.local):
    """The state of this thread's replay."""

    replaying = False
    isolating = False
    """False in a replay too while the guard's own code runs, or an import or a compiler, whose effects must last."""
    half_nodes: Any = None
    """The sequence numbers of the autograd nodes that stay in 16 bits in a reference."""
    undoes_casts = False
    """True in a reference, where the step's own autocast and casts to 16 bits have no effect."""
    stopped_by: Exception | None = None
    discarded: Any = None
    """How often each kind of effect was left out."""
    recording: Any = None
    files: Any = None
    autocasts: Any = None
    """The line on which each function of the step has opened an autocast."""


thread = _Thread()
patched: dict[Any, Callable[..., Any]] = {}
"""The patch for each function that has one."""


def in_shadow() -> bool:
    """Whether this code runs in one of the guard's replays.

    A replay undoes or discards what the step writes. Use this to leave out the few effects that it cannot, such as a
    write to state in C code, or one that has the check skipped, such as a request to a server. What only the true
    branch writes to a global, a closure variable or a file is kept.
    """
    return not torch.compiler.is_compiling() and thread.replaying


def stop(error: Exception) -> NoReturn:
    """End the replay, which then raises ``error`` even if the user's code catches everything."""
    thread.stopped_by = thread.stopped_by or error
    raise Stop


def refuse(action: str, remedy: str = GUARD_IT) -> NoReturn:
    """End the replay before it does what cannot be undone. The check is skipped."""
    stop(UnsafeToReplay(f"{place_among(walk_stack(sys._getframe())) or 'the step'} {action}. {remedy}"))


def discard(effect: str, most: int = 100_000) -> None:
    """Count an effect that the replay leaves out. A loop that waits for it to happen would never end."""
    thread.discarded[effect] += 1
    if thread.discarded[effect] > most:
        refuse(f"repeats {effect}, which does nothing in a replay, over {most:,} times")


@contextmanager
def unwatched() -> Iterator[None]:
    """For the guard's own work amid the user's."""
    was_isolating, thread.isolating = thread.isolating, False
    try:
        yield
    finally:
        thread.isolating = was_isolating


def is_on_purpose() -> bool:
    """Whether the nearest line of the user's runs only in replays, so that its effect is wanted."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()) if origin_of(frame.f_code.co_filename) == "user")
    frame = next(frames, None)
    if frame is None:
        return False
    offsets = usage_of(frame.f_code).shadow_offsets
    return any(frame.f_lasti - cache in offsets for cache in range(0, 10, 2))  # It may point into a call's cache.


def in_replay_only(stub: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Calls ``stub`` in this thread's replay, and ``original`` on other threads and afterwards."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return (stub if thread.isolating else original)(*args, **kwargs)

    return wraps(original, updated=())(call)


def patch_for_replays(patches: list[tuple[Any, str, Callable[..., Any]]]) -> Callable[[], None]:
    """Route each ``owner.name`` through ``stub(original, *args, **kwargs)`` in replays. Returns the undo."""

    def make(owner: Any, stub: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        function = in_replay_only(partial(stub, original), original)
        # Like a built-in function, a partial does not become a method in a class that is defined meanwhile.
        patched[original] = function if isinstance(owner, type) else wraps(original, updated=())(partial(function))
        return patched[original]

    return replace_all((owner, name, partial(make, owner, stub)) for owner, name, stub in patches)
