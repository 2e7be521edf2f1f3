"""What the guard finds, as plain data."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ._utils.user_code import short_path


@dataclass(frozen=True)
class PrecisionState:
    """The flags, the environment, the hardware and what the probe measured, at one moment on one device."""

    device: str
    device_name: str
    torch_version: str
    has_tf32: bool
    """Whether the hardware has TF32."""
    policy: str
    """The policy nearest to the flags."""
    flags: dict[str, str]
    """"ieee", "tf32" or "bf16" for CUDA's matmul, conv and rnn, and for cpu_matmul, cpu_conv and cpu_rnn."""
    environment: dict[str, str]
    """The environment variables that affect precision and are set."""
    measured: dict[str, bool | None]
    """For matmul, conv and rnn, whether the probe saw rounding. None where it could not run."""

    @property
    def tf32_matmul(self) -> bool:
        """Whether the flags allow TF32 in matmuls."""
        return self.flags["matmul"] == "tf32"

    @property
    def tf32_conv(self) -> bool:
        """Whether the flags allow TF32 in cuDNN's convolutions or RNNs."""
        return "tf32" in (self.flags["conv"], self.flags["rnn"])

    @property
    def tf32_active(self) -> bool:
        """Whether the probe saw any operation round."""
        return any(self.measured.values())

    def __str__(self) -> str:
        from ._report.summary import describe_state

        return describe_state(self)


@dataclass(frozen=True)
class Limit:
    """The largest error that passes in one check."""

    value: float
    reason: str = ""
    """Why the limit is above the tolerance. Empty where the two are equal."""


@dataclass(frozen=True)
class Check:
    """One step replayed as trained and in strict FP32. Errors are relative, and None where they do not apply."""

    step: int
    stage: str
    loss: float | None = None
    loss_fp32: float | None = None
    loss_error: float | None = None
    grad_error: float | None = None
    metric_errors: dict[str, float] | None = None
    loss_tolerance: float | None = None
    grad_tolerance: float | None = None
    metric_tolerance: float | None = None
    suspicious: bool = False
    """Whether an error was over its tolerance, and more than harmless rounding explains."""
    format: str = "TF32"
    rank: int = 0
    batch_share: float = 1.0
    """The share of the batch that was replayed. It is under 1 where memory did not suffice for all of it."""
    limits: dict[str, Limit] = field(default_factory=dict, hash=False)
    """The limit of "loss", of "gradient" and of each of ``metric_errors``.

    A metric with one of the first two names has "logged " before it.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"limits": {}} | state)  # A pickle may be older than that field.


@dataclass(frozen=True)
class Culprit:
    """A function or submodule that has to run in FP32."""

    name: str
    file: str
    line: int
    kind: str = "function"
    """"function" or "module". A pin's scope may also be the whole "model"."""
    target: str | None = None
    """Its entry for ``strict_functions`` or ``strict_modules``. None for a function that no dotted path reaches."""
    source: str = ""
    """Its source text, starting at ``line``."""


@dataclass(frozen=True)
class Site:
    """A line of code at fault."""

    file: str
    line: int
    source: str
    """Its text, without indentation. Empty where the code has no source."""
    operation: str = ""
    """What rounds there, such as "matmul" or "cast". It is "call" for the user's line that leads into a library."""
    reason: str = ""
    """Why the rounding does harm. Empty where the replays' numbers do not show it."""


@dataclass(frozen=True)
class Pin:
    """A statement, or a whole function or submodule, that the guard keeps in FP32."""

    scope: Culprit
    """What is pinned, or the function that holds the statement."""
    statement: str | None = None
    """The statement's text, in a spelling that does not depend on layout or comments. None for the whole scope."""
    occurrence: int = 0
    """The statement's index among the function's statements of that spelling."""
    line: int = 0
    """Where the statement was when it was pinned."""
    overrides_casts: bool = False
    """Whether 16-bit casts, factories and autocast inside it are undone too, which ``strict_fp32`` does not do."""
    narrows: bool = False
    """Whether the statement's results go back to 16 bits, for code that cannot take float32."""
    model: str | None = None
    """The class of the model that the pin is for, in the report of a program that runs several."""
    occurrences: int = 0
    """How many statements had that spelling, or 0 if that is not known. If it changes, all of them are pinned."""

    @property
    def name(self) -> str:
        return f"{os.path.basename(self.scope.file)}:{self.line}" if self.statement else self.scope.name


WHOLE_MODEL = Pin(Culprit("the whole model", "", 0, "model"))
"""The pin that records a fallback to FP32 which no narrower pin could replace."""


def portable(pins: Iterable[Pin]) -> list[Pin]:
    """Return the pins without duplicates, source text or the folders of this machine."""
    scopes = ((pin, replace(pin.scope, file=short_path(pin.scope.file), source="")) for pin in pins)
    return list(dict.fromkeys(replace(pin, scope=scope) for pin, scope in scopes))


@dataclass(frozen=True)
class Event:
    """A change of the precision in force. ``kind`` is "start", "schedule", "flags", "pin" or "fallback"."""

    step: int
    kind: str
    text: str


@dataclass(repr=False)
class Report:
    """What a guard or an audit found."""

    diverged: bool = False
    """Whether a difference from FP32 was confirmed."""
    checks: list[Check] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """The reasons for which checks were skipped, each once."""
    culprits: list[Culprit] = field(default_factory=list)
    """The functions and submodules that have to run in FP32."""
    message: str = ""
    """The text of the divergence warning."""
    events: list[Event] = field(default_factory=list)
    state: PrecisionState | None = None
    emulated: bool = False
    time_share: float | None = None
    """The share of the run's wall time that went to checks."""
    unchecked: list[str] = field(default_factory=list)
    """What ran in reduced precision and was not compared with FP32, in words."""
    sites: list[Site] = field(default_factory=list)
    """The lines at fault. ``culprits`` has the scopes around them."""
    fast_share: float | None = None
    """The share of the matmul and convolution work that stays in reduced precision once the fix is in."""
    pins: list[Pin] = field(default_factory=list)
    """The fix, for :func:`apply_pins` and the option ``pins``: what was pinned, or what a replay has shown to cure."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle may be older than some of the fields. The fix was then to mark the culprits whole.
        vars(self).update(vars(Report(pins=portable(map(Pin, state["culprits"])))) | state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a file, in the format that the suffix names.

        Args:
            path: A path that ends in ``.json``, in ``.html`` for one self-contained page, or in ``.png`` for a plot.

        Raises:
            ValueError: If the suffix names no format.
        """
        from ._report.files import save

        save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Report":
        """Read a report that was saved as JSON.

        Args:
            path: The path of the file.

        Returns:
            The report.

        Raises:
            ValueError: If the file is damaged, is not a report, or comes from a newer release.
        """
        from ._report.files import load

        return load(path)

    def __repr__(self) -> str:
        from ._report.text import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from ._report.page import as_fragment

        return as_fragment(self)
