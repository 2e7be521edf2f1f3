"""What a guard remembers, in a checkpoint and between runs."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from .._check.verdict import ErrorHistory
from .._records import Check, Culprit, Event, Report
from .._report.plain import from_plain, parse, to_plain

VERSION = 1
_MOST_CHECKS = 512
_OLD_CHECKS_PER_STAGE = 64
_MOST_NOTES = 64


@dataclass
class GuardState:
    """The report, the error histories and the fixes in force. The fields' names are those of the checkpoint."""

    report: Report = field(default_factory=Report)
    judges: dict[str, ErrorHistory] = field(default_factory=dict)
    pins: list[Culprit] = field(default_factory=list)
    fell_back: bool = False
    model: str | None = None
    trained_policy: str | None = None
    trained_epoch: int = 0

    def add_check(self, check: Check) -> None:
        checks = self.report.checks
        checks.append(check)
        if len(checks) > _MOST_CHECKS:
            checks[: -_MOST_CHECKS // 2] = _subsampled(checks[: -_MOST_CHECKS // 2])

    def add_event(self, event: Event) -> None:
        self.report.events.append(event)
        del self.report.events[_MOST_NOTES // 2 : -_MOST_NOTES // 2]

    def add_skip(self, reason: str) -> bool:
        """Whether the reason is new."""
        is_new = reason not in self.report.skipped and len(self.report.skipped) < _MOST_NOTES
        if is_new:
            self.report.skipped.append(reason)
        return is_new

    def to_state(self) -> dict[str, Any]:
        # Without the timing, so that two runs from one seed write the same checkpoint.
        state = asdict(replace(self, report=Report()))
        return {"version": VERSION, **state, "report": to_plain(replace(self.report, time_share=None))}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "GuardState":
        if state.get("version") != VERSION:
            raise ValueError(
                f"The guard's saved state has format version {state.get('version')!r}, and this release reads "
                f"version {VERSION}. Upgrade lightning-precision-guard."
            )
        try:
            if missing := [entry.name for entry in fields(cls) if entry.name not in state]:
                raise ValueError(f"{missing[0]} is missing")
            return replace(parse({**state, "report": {}}, cls, ""), report=from_plain(state["report"]))
        except ValueError as error:
            raise ValueError(f"The guard's saved state is damaged: {error}.") from error


def _subsampled(checks: list[Check]) -> list[Check]:
    """Checks evenly spread over the same steps, and the first sign of trouble."""
    span = max(check.step for check in checks) + 1
    spread = {(check.stage, check.step * _OLD_CHECKS_PER_STAGE // span): check for check in reversed(checks)}
    kept = {id(check) for check in (*spread.values(), next((check for check in checks if check.suspicious), None))}
    return [check for check in checks if id(check) in kept]
