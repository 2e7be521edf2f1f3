"""The package's warnings and errors."""

import logging
import re
import warnings
from traceback import walk_tb
from types import FrameType
from typing import Any

from .frames import module_of, nearest_frame
from .user_code import is_plumbing, place_among

log = logging.getLogger("lightning_precision_guard")
MORE_MEMORY = "Leave more memory free, or pass shadow=False"
GUARD_IT = "Put it under `if not in_shadow():`, or move it to a hook"
USES_TRANSFORMER_ENGINE = "Transformer Engine, whose FP8 scales a replay would change"
_CUDA_ERROR = re.compile(r"(CUDA|HIP)( driver)? error|Triton Error \[|device-side assert|illegal memory access")
# An address, or a replay's scratch folder, would make the same error look new each time.
_VARYING_PARTS = re.compile(r" at 0x\w+")
_MOST_CHARACTERS = 200
_MOST_CAUSES = 8
_WARNING_SOURCE = "lightning_precision_guard"
_warnings_shown: dict[Any, Any] = {}


class PrecisionGuardWarning(UserWarning):
    """A warning of something about precision that the user should know. Each is given once.

    Examples:
        >>> import warnings
        >>> from lightning_precision_guard import PrecisionGuardWarning
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", PrecisionGuardWarning)  # This hides all of the package's warnings.
        ...     warnings.warn("The weights are 16-bit.", PrecisionGuardWarning)
    """


class PrecisionDivergenceWarning(PrecisionGuardWarning):
    """A warning that the run differs from its FP32 recomputation by more than the tolerance.

    Examples:
        >>> import warnings
        >>> from lightning_precision_guard import PrecisionDivergenceWarning, PrecisionGuardWarning
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("ignore", PrecisionGuardWarning)
        ...     warnings.simplefilter("always", PrecisionDivergenceWarning)  # Only divergences are shown.
        ...     warnings.warn("The weights are 16-bit.", PrecisionGuardWarning)
        ...     warnings.warn("The loss differs from FP32.", PrecisionDivergenceWarning)
        >>> [str(warning.message) for warning in caught]
        ['The loss differs from FP32.']
    """


class PrecisionDivergenceError(RuntimeError):
    """The error that is raised in place of :class:`PrecisionDivergenceWarning` under ``on_divergence="raise"``.

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import PrecisionDivergenceError, PrecisionGuardPlugin
        >>> points = (100 + torch.linspace(0, 1, 96).view(32, 3)).requires_grad_()
        >>> def spread(points):
        ...     return torch.cdist(points, points).mean()
        >>> try:
        ...     with PrecisionGuardPlugin("tf32", emulate=True, on_divergence="raise") as guard:
        ...         loss = guard.watch(spread)(points)
        ... except PrecisionDivergenceError:
        ...     print("TF32 changes this loss.")
        TF32 changes this loss.
    """


class UnsafeToReplay(Exception):
    """The error for a replay that would leave a trace or cannot be made. Its message tells the user why."""


class NotFinite(UnsafeToReplay):
    """The error for weights, or an FP32 step, that are not finite, so that a check cannot show the cause."""


class NoRoom(UnsafeToReplay):
    """The error for a replay that has run out of memory, and cannot be made smaller."""


class NotRestored(UnsafeToReplay):
    """The error for a replay that has left a trace after all."""


def warn(message: str, category: type[PrecisionGuardWarning] = PrecisionGuardWarning) -> None:
    """Issue a warning under the package's name.

    The guard is called from deep inside a framework, so no line on the stack would mean anything to the user.
    """
    warnings.warn_explicit(message, category, _WARNING_SOURCE, 0, _WARNING_SOURCE, _warnings_shown)


def warn_from_user_line(message: str, start: FrameType | None = None) -> None:
    """Issue a warning from the user's nearest line on the stack, or under the package's name if there is none.

    Python does not hide a repeat from the same line, so the caller decides how often to warn.

    Args:
        message: The warning's text.
        start: The frame from which to search outwards. The default is the innermost.
    """
    frame = nearest_frame(lambda frame: not is_plumbing(frame.f_code.co_filename), start)
    if frame is None:
        warnings.warn_explicit(message, PrecisionGuardWarning, _WARNING_SOURCE, 0, _WARNING_SOURCE)
    else:
        file = frame.f_code.co_filename
        warnings.warn_explicit(message, PrecisionGuardWarning, file, frame.f_lineno, module_of(frame))


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that the device or the host ran out of memory."""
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
    first_line = str(error).strip().partition("\n")[0]
    first_line = _VARYING_PARTS.sub("", first_line)[:_MOST_CHARACTERS]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def explain_failure(error: BaseException) -> str:
    """Return the text that says why a replay failed, with the user's line and a remedy."""
    if isinstance(error, UnsafeToReplay):
        return str(error)
    place = place_among(reversed(list(walk_tb(error.__traceback__))))
    where = f" at {place}" if place else ""
    if is_out_of_memory(error):  # The allocator's text has figures that change, so each skip would warn anew.
        return f"a replay ran out of memory{where}. {MORE_MEMORY}"
    if is_cuda_error(error):
        remedy = "The device may now be unusable. CUDA_LAUNCH_BLOCKING=1 shows the line, and shadow=False ends replays"
    elif place:
        remedy = f"If the loss does not need that line, {GUARD_IT[0].lower()}{GUARD_IT[1:]}"
    else:
        remedy = "The logger 'lightning_precision_guard' shows the traceback at level DEBUG"
    return f"a replay raised {describe_error(error)}{where}. {remedy}"


def may_be_numerical(error: BaseException | None) -> bool:
    """Return whether rounding could have caused an error.

    It could not for the guard's own errors, for CUDA's, and for those of memory, files and connections.
    """
    others = (PrecisionDivergenceError, UnsafeToReplay, Warning, OSError)
    if not isinstance(error, Exception) or isinstance(error, others):
        return False
    return not (is_out_of_memory(error) or is_cuda_error(error))
