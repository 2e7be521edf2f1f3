"""What a strict region needs to know of its surroundings, and they of it."""

import threading
from collections.abc import Callable

import torch

from .._flags.autocast import HALF_DTYPES


class _Run:
    """Set by a guard while it runs."""

    stage_is_strict = False
    holds_fp32 = False
    """The flags stay strict for the whole step, backward included."""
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
    """The model's type under true half precision. Without a guard, Lightning's default type shows it."""
    default = torch.get_default_dtype()
    return None if thread.is_reference else run.half_weights or (default if default in HALF_DTYPES else None)


def strict_now() -> bool:
    # Dynamo cannot guard on a thread's state. It need not: regions and replays run eagerly.
    return run.stage_is_strict or (not torch.compiler.is_compiling() and (thread.regions > 0 or thread.is_reference))
