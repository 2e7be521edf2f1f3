"""The package's warnings and errors."""

import re


class PrecisionGuardWarning(UserWarning):
    """Something about precision that the user should know. Each is told once."""


class PrecisionDivergenceWarning(PrecisionGuardWarning):
    """The run differs from its FP32 recomputation by more than the tolerance."""


class PrecisionDivergenceError(RuntimeError):
    """Raised in place of :class:`PrecisionDivergenceWarning` under ``on_divergence="raise"``."""


class UnsafeToReplay(Exception):
    """A replay would leave a trace, or cannot be made. The message is the reason that the user is given."""


def is_out_of_memory(error: BaseException) -> bool:
    # cuDNN swallows a failed allocation of its workspace, and ends by saying that it has no engine or algorithm.
    signs = ("out of memory", "can't allocate memory", "_ALLOC_FAILED", "unable to find an engine", "valid cuDNN algo")
    return type(error).__name__.endswith("MemoryError") or any(sign in str(error) for sign in signs)


def describe_error(error: BaseException) -> str:
    # An address would make the same error look new each time.
    first_line = re.sub(r" at 0x\w+", "", str(error).strip().partition("\n")[0])[:200]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
