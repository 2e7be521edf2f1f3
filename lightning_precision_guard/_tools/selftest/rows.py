"""What the selftest finds, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["pass", "note", "inconclusive", "fail"]


@dataclass(frozen=True)
class Result:
    """What one test returns."""

    status: Status
    detail: str
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    """A test's result as it is printed. The fields are those of the JSON."""

    name: str
    status: Status
    detail: str
    figures: dict[str, float]
    warnings: list[str]
    seconds: float
