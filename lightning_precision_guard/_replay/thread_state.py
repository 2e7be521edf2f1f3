"""The replay that runs on this thread, and the patches that act on that thread alone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, NoReturn

import torch

from .._utils.errors import GUARD_IT, UnsafeToReplay
from .._utils.patching import replace_all
from .._utils.user_code import current_place


class Stop(BaseException):
    """The exception that ends a replay from inside the user's code, where ``except Exception`` does not catch it."""


class _ReplayState(threading.local):
    """The state of this thread's replay."""

    replaying = False
    isolating = False
    """Whether the running code is watched and its effects are contained.

    It is false inside a replay while the guard's own code, an import or a compiler runs, as their effects must last.
    """
    keeps_writes = False
    """True inside a ``keep_writes`` block."""
    kept_writes: Any = None
    """The replay's ``KeptWrites``."""
    half_nodes: Any = None
    """The sequence numbers of the autograd nodes that stay in 16 bits in a reference."""
    undoes_casts = False
    """True in a reference, where the step's own autocast and casts to 16 bits have no effect."""
    stopped_by: Exception | None = None
    reach: Any = None
    """Saves an object that is older than the replay, and returns what the replay is to use for it."""
    # The classes of the fields below import this module, so their types cannot be named here.
    discarded: Any = None
    """How often each kind of effect was left out."""
    values: Any = None
    """The replay's ``ReplayValues``."""
    line_watch: Any = None
    """The replay's ``LineWatch``."""
    autocasts: Any = None
    """The line on which each function of the step has opened an autocast."""


thread = _ReplayState()
patched: dict[Any, Callable[..., Any]] = {}
"""The patch for each function that has one."""


def in_shadow() -> bool:
    """Return whether this code runs in one of the guard's replays.

    A replay undoes or discards what the step writes, whatever this returns. Use it to leave out the few effects that
    a replay cannot undo, or one for which the step would be recorded and not run again, such as a request to a
    server. To write something that outlasts a replay, see :func:`keep_writes`.

    Returns:
        ``True`` on the thread that runs a replay. ``False`` in the real step, on other threads and in compiled code.

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import in_shadow
        >>> def step(x):
        ...     loss = (x @ x).sum()
        ...     if not in_shadow():
        ...         print("Send the loss to a server here.")
        ...     return loss
        >>> loss = step(torch.ones(8, 8))
        Send the loss to a server here.
    """
    return not torch.compiler.is_compiling() and thread.replaying


def keep_writes() -> AbstractContextManager[None]:
    """Return a context manager whose block's writes outlast a replay.

    What the block writes to globals, closure variables, attributes and containers lasts. So does what it prints, logs
    through ``logging``, or sends to files, queues and other threads. What the step writes outside the block is put
    back as ever, also on the same object. A variable that both assign gets the block's value.

    The elements of tensors and arrays, and random streams, are put back even if the block writes them. To keep a
    value, store a copy of it. ``self.log`` and an optimizer's ``step`` stay without effect.

    Outside a replay, and in compiled code, the block simply runs.

    Returns:
        A context manager for one ``with`` block.

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import audit, keep_writes
        >>> undone, kept = [], []
        >>> def step(x):
        ...     loss = (x @ x).sum()
        ...     undone.append(loss.item())
        ...     with keep_writes():
        ...         kept.append(loss.item())
        ...     return loss
        >>> report = audit(step, torch.ones(8, 8))  # It replays the step.
        >>> undone, set(kept)
        ([], {512.0})
    """
    return _keeping_writes() if in_shadow() else nullcontext()


@contextmanager
def _keeping_writes() -> Iterator[None]:
    was_keeping = thread.keeps_writes
    with unwatched():
        thread.kept_writes.begin()
    thread.keeps_writes = True
    try:
        yield
    finally:
        thread.keeps_writes = was_keeping
        with unwatched():
            thread.kept_writes.end()


def stop(error: Exception) -> NoReturn:
    """End the replay, which then raises ``error`` even if the user's code catches everything."""
    thread.stopped_by = thread.stopped_by or error
    raise Stop


def refuse(action: str, remedy: str = GUARD_IT) -> NoReturn:
    """End the replay before it does something that cannot be undone."""
    place = current_place() or "the step"
    stop(UnsafeToReplay(f"{place} {action}. {remedy}"))


def discard(effect: str, most: int = 100_000) -> None:
    """Count an effect that the replay leaves out, and end the replay once the count is over ``most``.

    A loop that waits for the effect would otherwise never end.
    """
    thread.discarded[effect] += 1
    if thread.discarded[effect] > most:
        refuse(f"repeats {effect}, which does nothing in a replay, over {most:,} times")


@contextmanager
def unwatched() -> Iterator[None]:
    """Turn isolation off for the block, so that the guard can do its own work in the middle of the user's code."""
    was_isolating = thread.isolating
    thread.isolating = False
    try:
        yield
    finally:
        thread.isolating = was_isolating


def discards_effects() -> bool:
    """Return whether this thread's effects on files, logs and other threads are to be dropped or refused."""
    return thread.isolating and not thread.keeps_writes


def unless_kept(stub: Callable[..., Any]) -> Callable[..., Any]:
    """Return a stub for :func:`patch_for_replays` that calls the original inside a ``keep_writes`` block."""

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if thread.keeps_writes:
            return original(*args, **kwargs)
        return stub(original, *args, **kwargs)

    return call


def in_replay_only(stub: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls ``stub`` while its thread is isolated in a replay, and else ``original``."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return (stub if thread.isolating else original)(*args, **kwargs)

    return wraps(original, updated=())(call)


def patch_for_replays(patches: list[tuple[Any, str, Callable[..., Any]]]) -> Callable[[], None]:
    """Route each ``owner.name`` through ``stub(original, *args, **kwargs)`` in replays.

    Return a function that removes the patches.
    """

    def make(owner: Any, stub: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        function = in_replay_only(partial(stub, original), original)
        # Like a built-in function, a partial does not become a method in a class that is defined meanwhile.
        patched[original] = function if isinstance(owner, type) else wraps(original, updated=())(partial(function))
        return patched[original]

    return replace_all((owner, name, partial(make, owner, stub)) for owner, name, stub in patches)
