"""What one run has found, for a summary of several runs."""

from dataclasses import dataclass, field
from typing import Any

from .plain import to_plain
from .report import Report, from_plain


@dataclass
class RunResult:
    """What one fit, validation, test, prediction or loop found on one rank."""

    kind: str
    """Its main stage, or "loop"."""
    rank: int
    model: str | None
    counts: dict[str, int] = field(default_factory=dict)
    """The number of checks in each stage. The report may keep only some of them."""
    report: Report = field(default_factory=Report)
    is_added: bool = True
    """Whether the guard was added from outside. False for a guard of the program's own."""
    in_force: list[str] = field(default_factory=list)
    """The names of its pins, or only that of the whole model after a fallback."""
    withdrew_tf32: bool = False
    report_path: str | None = None
    """The path of the report that the run has saved itself, if any."""

    def to_plain(self) -> dict[str, Any]:
        return {**vars(self), "report": to_plain(self.report)}

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "RunResult":
        return RunResult(**{**plain, "report": from_plain(plain["report"])})
