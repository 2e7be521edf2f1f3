"""The package's warnings and errors."""

import logging
import re
import warnings
from traceback import walk_tb
from typing import Any

from .user_code import place_among

log = logging.getLogger("lightning_precision_guard")
MORE_MEMORY = "Leave more memory free, or pass shadow=False"
GUARD_IT = "Put it under `if not in_shadow():`, or move it to a hook"
_CUDA_ERROR = re.compile(r"(CUDA|HIP)( driver)? error|Triton Error \[|device-side assert|illegal memory access")
_MOST_CAUSES = 8
_WARNING_SOURCE = "lightning_precision_guard"
_warnings_shown: dict[Any, Any] = {}


class PrecisionGuardWarning(UserWarning):
    """A warning of something about precision that the user should know. Each is given once."""


class PrecisionDivergenceWarning(PrecisionGuardWarning):
    """A warning that the run differs from its FP32 recomputation by more than the tolerance."""


class PrecisionDivergenceError(RuntimeError):
    """The error that is raised in place of :class:`PrecisionDivergenceWarning` under ``on_divergence="raise"``."""


class UnsafeToReplay(Exception):
    """The error for a replay that would leave a trace or cannot be made. Its message tells the user why."""


class NotFinite(UnsafeToReplay):
    """The error for weights, or an FP32 step, that are not finite, so that a check cannot show the cause."""


class NotRestored(UnsafeToReplay):
    """The error for a replay that has left a trace after all."""


def warn(message: str, category: type[PrecisionGuardWarning] = PrecisionGuardWarning) -> None:
    """Issue a warning under the package's name.

    The guard is called from deep inside a framework, so no line on the stack would mean anything to the user.
    """
    warnings.warn_explicit(message, category, _WARNING_SOURCE, 0, _WARNING_SOURCE, _warnings_shown)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, UnsafeToReplay):  # Its message may quote an earlier out-of-memory error.
        return False
    # cuDNN swallows a failed allocation of its workspace, and ends by saying that it has no engine or algorithm.
    signs = ("out of memory", "can't allocate memory", "_ALLOC_FAILED", "unable to find an engine", "valid cuDNN algo")
    return type(error).__name__.endswith("MemoryError") or any(sign in str(error) for sign in signs)


def is_cuda_error(error: BaseException | None) -> bool:
    """Return whether CUDA reported this error or one behind it. Unlike a lack of memory, it may end the context."""
    for _ in range(_MOST_CAUSES):
        if error is None:
            break
        is_from_cuda = type(error).__name__ == "AcceleratorError" or _CUDA_ERROR.search(str(error))
        if is_from_cuda and not is_out_of_memory(error):
            return True
        error = error.__cause__ or error.__context__
    return False


def prevented_assert(error: Exception) -> Exception:
    """Mark an error that a replay raises on the host in place of an assert on the device, and return it."""
    vars(error)["prevented_assert"] = True
    return error


def is_prevented_assert(error: BaseException | None) -> bool:
    return error is not None and "prevented_assert" in vars(error)


def describe_error(error: BaseException) -> str:
    """Return an error's type and the first line of its message, without the parts that differ from run to run."""
    # An address, or a replay's scratch folder, would make the same error look new each time.
    first_line = re.sub(r" at 0x\w+|[^\s']*precision-guard-\w{8}\b", "", str(error).strip().partition("\n")[0])[:200]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def explain_failure(error: BaseException) -> str:
    """Return the text that says why a replay failed, with the user's line and a remedy."""
    if isinstance(error, UnsafeToReplay):
        return str(error)
    place = place_among(reversed(list(walk_tb(error.__traceback__))))
    if is_out_of_memory(error):
        remedy = MORE_MEMORY
    elif is_cuda_error(error):
        remedy = "The device may now be unusable. CUDA_LAUNCH_BLOCKING=1 shows the line, and shadow=False ends replays"
    elif place:
        remedy = f"If the loss does not need that line, {GUARD_IT[0].lower()}{GUARD_IT[1:]}"
    else:
        remedy = "The logger 'lightning_precision_guard' shows the traceback at level DEBUG"
    return f"a replay raised {describe_error(error)}{f' at {place}' if place else ''}. {remedy}"


def may_be_numerical(error: BaseException | None) -> bool:
    """Return whether rounding could have caused an error.

    It could not for the guard's own errors, for CUDA's, and for those of memory, files and connections.
    """
    others = (PrecisionDivergenceError, UnsafeToReplay, Warning, OSError)
    if not isinstance(error, Exception) or isinstance(error, others):
        return False
    return not (is_out_of_memory(error) or is_cuda_error(error))
