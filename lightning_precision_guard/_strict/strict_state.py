"""The state that strict regions share with the guard and with replays.

It is global, because ``strict_fp32`` can be anywhere in the user's code and has no reference to a guard.
"""

import threading
from collections.abc import Callable

import torch

from .._flags.autocast import HALF_DTYPES
from .pin_start import PinStart


class _StrictRunState:
    """What a guard tells the strict regions about its run. The defaults stand for a process without a guard."""

    stage_is_strict = False
    """Whether the whole of the current stage runs in strict FP32, so that compiled code needs no region."""

    fallback_start = PinStart()
    """When the run fell back to FP32. An older graph is still recomputed under the framework's autocast."""

    flags_stay_strict = False
    """Whether the flags stay strict for the whole step, backward included, so that no autograd node needs a hook."""

    half_weights: torch.dtype | None = None
    """The dtype of the weights under true half precision."""

    warn_of_half_weights: Callable[[], None] | None = None
    """The guard's own way to warn of 16-bit weights, which a region calls in place of issuing a warning."""


class _StrictThreadState(threading.local):
    """What is strict on one thread."""

    open_regions = 0
    """How many strict regions are open."""

    is_reference = False
    """Whether the thread is in a replay that runs wholly in full precision."""

    is_selected: Callable[[], bool] = staticmethod(bool)
    """Returns whether the running code is a part that a trial of the search computes in FP32."""


run = _StrictRunState()
"""The state of the process. A guard writes it, and puts the defaults back when its run ends."""

thread = _StrictThreadState()
"""The state of the calling thread. Regions and replays write it."""


def half_weights() -> torch.dtype | None:
    """Return the weights' dtype under true half precision, or None. Without a guard, the default dtype shows it."""
    if thread.is_reference:
        return None
    if run.half_weights:
        return run.half_weights
    default = torch.get_default_dtype()
    return default if default in HALF_DTYPES else None


def strict_now() -> bool:
    """Return whether the caller is in a strict stage, a strict region or a full-precision replay."""
    if run.stage_is_strict and not run.fallback_start.is_after_running_graph():
        return True
    # Dynamo cannot guard on a thread's state. Compiled code can skip it, as regions and replays run eagerly.
    if torch.compiler.is_compiling():
        return False
    return thread.open_regions > 0 or thread.is_reference
