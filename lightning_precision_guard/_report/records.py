"""What the guard finds, as plain data. The public records set ``__module__``, so that pickles name no private file."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .._utils.user_code import cell_of, portable_path
from .precision_state import PrecisionState

CulpritKind = Literal["function", "module", "model"]
EventKind = Literal["start", "schedule", "flags", "pin", "fallback"]
STORED_IF_SET = {"stored_if_set": True}
"""The metadata of a field that is left out of a stored record while it has its default."""


@dataclass(frozen=True)
class Limit:
    """The largest error that passes in one check.

    Args:
        value: The relative error.
        reason: Why the limit is above the tolerance. Empty where the two are equal.

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import audit
        >>> report = audit(lambda x: (x @ x).sum(), torch.ones(8, 8), loss_tolerance=0.02)
        >>> report.checks[0].limits["loss"]
        Limit(value=0.02, reason='')
    """

    __module__ = "lightning_precision_guard"

    value: float
    reason: str = ""


@dataclass(frozen=True)
class Check:
    """One step replayed as trained and in strict FP32. Errors are relative, and None where they do not apply.

    Args:
        step: The number of the training step.
        stage: The stage, such as "train" or "validate".
        loss: The loss as trained.
        loss_fp32: The loss in FP32.
        loss_error: The error of the loss.
        grad_error: The error of the whole gradient, or of an optimizer's update.
        metric_errors: The error of each other value, by name.
        loss_tolerance: The tolerance for the loss.
        grad_tolerance: The tolerance for the gradient.
        metric_tolerance: The tolerance for a value that has none of its own.
        suspicious: Whether an error was over its tolerance, and more than harmless rounding explains.
        format: The name of what was compared with FP32, such as "TF32" or "bf16".
        rank: The rank with the worst errors, which this record holds.
        batch_share: The share of the batch that was replayed. It is under 1 where memory did not suffice for all of it.
        limits: The limit of "loss", of "gradient" and of each of ``metric_errors``. A metric with one of the first two
            names has "logged " before it.

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import audit
        >>> [check] = audit(lambda x: (x @ x).sum(), torch.ones(8, 8)).checks
        >>> check.loss_fp32, check.loss_error, check.suspicious
        (512.0, 0.0, False)
    """

    __module__ = "lightning_precision_guard"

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
    format: str = "TF32"
    rank: int = 0
    batch_share: float = 1.0
    limits: dict[str, Limit] = field(default_factory=dict, hash=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"limits": {}} | state)  # A pickle may be older than that field.


@dataclass(frozen=True)
class Culprit:
    """A function or submodule that has to run in FP32.

    Args:
        name: The function's name, or the submodule's name in the model.
        file: The file that defines it. For one of torch's layers, the file that calls it.
        line: The line in that file.
        kind: "function" or "module". A pin's scope may also be the whole "model".
        target: Its entry for ``strict_functions`` or ``strict_modules``. None for a function that no dotted path
            reaches.
        source: Its source text, starting at ``line``.

    Examples:
        >>> from lightning_precision_guard import Culprit, Report
        >>> report = Report(culprits=[Culprit("head", "model.py", 12, kind="module", target="head")])
        >>> [culprit.target for culprit in report.culprits if culprit.kind == "module"]  # For strict_modules.
        ['head']
    """

    __module__ = "lightning_precision_guard"

    name: str
    file: str
    line: int
    kind: CulpritKind = "function"
    target: str | None = None
    source: str = ""


@dataclass(frozen=True)
class Site:
    """A line of code at fault.

    Args:
        file: The file.
        line: The line's number.
        source: Its text, without indentation. Empty where the code has no source.
        operation: What rounds there, such as "matmul" or "cast". It is "call" for the user's line that leads into a
            library.
        reason: Why the rounding does harm. Empty where the replays' numbers do not show it.

    Examples:
        >>> from lightning_precision_guard import Site
        >>> site = Site("model.py", 14, "gram = x @ x.T", operation="matmul")
        >>> print(f"{site.file}:{site.line}: {site.source}")
        model.py:14: gram = x @ x.T
    """

    __module__ = "lightning_precision_guard"

    file: str
    line: int
    source: str
    operation: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Pin:
    """A statement, or a whole function or submodule, that the guard keeps in FP32.

    Args:
        scope: What is pinned, or the function that holds the statement.
        statement: The statement's text, in a spelling that does not depend on layout or comments. None for the whole
            scope.
        occurrence: The statement's index among the function's statements of that spelling.
        line: Where the statement was when it was pinned.
        overrides_casts: Whether 16-bit casts, factories and autocast inside it are undone too, which ``strict_fp32``
            does not do.
        narrows: Whether the statement's results go back to 16 bits, for code that cannot take float32.
        model: The class of the model that the pin is for, in the report of a program that runs several.
        occurrences: How many statements had that spelling, or 0 if that is not known. If it changes, all of them are
            pinned.
        spared_calls: The calls in the statement that are made before it and stay fast, one on each line.
        widens: Whether it may give float32 where there were 16 bits. While it is in force, such a value can still be
            written into a 16-bit tensor.

    Examples:
        >>> from lightning_precision_guard import Culprit, Pin
        >>> scope = Culprit("similarity", "model.py", 12)
        >>> Pin(scope).name
        'similarity'
        >>> Pin(scope, "gram = x @ x.T", line=14).name
        'model.py:14'
    """

    __module__ = "lightning_precision_guard"

    scope: Culprit
    statement: str | None = None
    occurrence: int = 0
    line: int = 0
    overrides_casts: bool = False
    narrows: bool = False
    model: str | None = None
    occurrences: int = 0
    spared_calls: str = field(default="", metadata=STORED_IF_SET)
    widens: bool = field(default=False, metadata=STORED_IF_SET)

    @property
    def name(self) -> str:
        """The file and the line of a pinned statement, or else the name of the scope."""
        file = cell_of(self.scope.file) or os.path.basename(self.scope.file)
        return f"{file}:{self.line}" if self.statement else self.scope.name


WHOLE_MODEL = Pin(Culprit("the whole model", "", 0, "model"))
"""The pin that records a fallback to FP32 which no narrower pin could replace."""


def portable(pins: Iterable[Pin]) -> list[Pin]:
    """Return the pins without duplicates, source text or the folders of this machine."""
    stripped = []
    for pin in pins:
        scope = replace(pin.scope, file=portable_path(pin.scope.file), source="")
        stripped.append(replace(pin, scope=scope))
    return list(dict.fromkeys(stripped))


@dataclass(frozen=True)
class Event:
    """A change of the precision in force."""

    step: int
    kind: EventKind
    text: str


@dataclass(repr=False)
class ReportData:
    """The fields of a report, which are all that a renderer needs. The public ``Report`` says what they mean."""

    diverged: bool = False
    checks: list[Check] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    culprits: list[Culprit] = field(default_factory=list)
    message: str = ""
    events: list[Event] = field(default_factory=list)
    state: PrecisionState | None = None
    emulated: bool = False
    time_share: float | None = None
    unchecked: list[str] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    fast_share: float | None = None
    pins: list[Pin] = field(default_factory=list)
