"""A stand-in for a CUDA device, on a CPU build of torch. Importing this changes nothing: see README.md."""

from collections import Counter
from contextlib import AbstractContextManager

from . import activation

__all__ = ["fail_allocation", "is_active", "waits"]


def is_active() -> bool:
    """Whether this process was started with the stand-in in place."""
    return activation.is_armed()


def fail_allocation(n: int) -> AbstractContextManager:
    """Makes the n-th allocation on the device fail, once, counting from 1. ``fired`` says whether it came to that."""
    from .memory import PlantedFailure

    return PlantedFailure(n)


def waits() -> Counter[str]:
    """How often the host has called ``synchronize`` on an "event", a "stream" and the "device" so far."""
    return +Counter({kind: activation.native().wait_count(i) for i, kind in enumerate(("event", "stream", "device"))})
