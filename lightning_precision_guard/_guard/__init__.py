"""The guarded run, which owns each step, and the types in which an adapter describes its framework to it.

These names are all that an adapter imports from the core.
"""

from .._replay import stubs
from .._replay.sharding.fsdp1 import is_unit as is_fsdp1_wrapper
from .._replay.step import HOOK, Call, Position
from .framework import Framework, FrameworkOutput, RawBatch, RunSettings
from .guard import Guard
from .guarded_run import GuardedRun

__all__ = [
    "HOOK",
    "Call",
    "Framework",
    "FrameworkOutput",
    "Guard",
    "GuardedRun",
    "Position",
    "RawBatch",
    "RunSettings",
    "is_fsdp1_wrapper",
    "stubs",
]
