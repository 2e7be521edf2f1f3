"""The package's warnings and errors."""


class PrecisionGuardWarning(UserWarning):
    """Something about precision that the user should know. Each is told once."""


class PrecisionDivergenceWarning(PrecisionGuardWarning):
    """The run differs from its FP32 recomputation by more than the tolerance."""


class PrecisionDivergenceError(RuntimeError):
    """Raised in place of :class:`PrecisionDivergenceWarning` under ``on_divergence="raise"``."""


class UnsafeToReplay(Exception):
    """A replay would leave a trace, or cannot be made. The message is the reason that the user is given."""
