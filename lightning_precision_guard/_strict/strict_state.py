"""The state that strict regions share with the guard and with replays."""

import threading
from collections.abc import Callable

import torch

from .._flags.autocast import HALF_DTYPES


class _Run:
    """The state that a guard sets while it runs."""

    stage_is_strict = False
    holds_fp32 = False
    """Whether the flags stay strict for the whole step, backward included."""
    half_weights: torch.dtype | None = None
    tell_half_weights: Callable[[], None] | None = None


class _Thread(threading.local):
    """What is strict on this thread."""

    regions = 0
    """How many strict regions are open on this thread."""
    is_reference = False
    """True in a replay that runs wholly in full precision."""


run = _Run()
thread = _Thread()


def half_weights() -> torch.dtype | None:
    """Return the weights' dtype under true half precision, or None. Without a guard, the default dtype shows it."""
    default = torch.get_default_dtype()
    return None if thread.is_reference else run.half_weights or (default if default in HALF_DTYPES else None)


def strict_now() -> bool:
    """Return whether the caller is in a strict stage, a strict region or a full-precision replay."""
    # Dynamo cannot guard on a thread's state. Compiled code can skip it, as regions and replays run eagerly.
    return run.stage_is_strict or (not torch.compiler.is_compiling() and (thread.regions > 0 or thread.is_reference))
