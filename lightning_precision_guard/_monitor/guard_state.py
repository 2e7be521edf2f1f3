"""What a guard remembers, in a checkpoint and between runs."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from .._check.verdict import ErrorHistory, upgrade_history
from .._records import Check, Culprit, Event, Pin, Report, portable
from .._report.plain import from_plain, parse, to_plain

VERSION = 2
_MOST_CHECKS = 512
_OLD_CHECKS_PER_STAGE = 64
_MOST_NOTES = 64


@dataclass
class GuardState:
    """The report, the error histories and the fixes in force. The fields' names are those of the checkpoint."""

    report: Report = field(default_factory=Report)
    judges: dict[str, ErrorHistory] = field(default_factory=dict)
    pins: list[Pin] = field(default_factory=list)
    fell_back: bool = False
    model: str | None = None
    trained_policy: str | None = None
    trained_epoch: int = 0
    withdrew_tf32: bool = False
    """Whether the TF32 that the policy allows has been taken back. A stored state has this key only if so."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle of release 0.1, which holds this object with culprits in place of pins."""
        vars(self).update(state, pins=[Pin(pin) if isinstance(pin, Culprit) else pin for pin in state["pins"]])

    @property
    def has_cure(self) -> bool:
        """Whether the guard has changed the precision of the run."""
        return bool(self.pins) or self.fell_back or self.withdrew_tf32

    def new_among(self, pins: Iterable[Pin]) -> list[Pin]:
        """Return those of ``pins`` that are not yet in force."""
        return [pin for pin in pins if portable([pin])[0] not in portable(self.pins)]

    def add_pins(self, pins: Iterable[Pin]) -> None:
        self.pins += self.new_among(pins)
        self.add_to_fix(self.pins)

    def add_to_fix(self, pins: Iterable[Pin]) -> None:
        """Add pins to the report's fix, without recording them as in force."""
        self.report.pins = portable([*self.report.pins, *pins])

    def add_check(self, check: Check) -> None:
        """Add a check to the report, and thin out the older ones if there are too many."""
        checks = self.report.checks
        checks.append(check)
        if len(checks) > _MOST_CHECKS:
            checks[: -_MOST_CHECKS // 2] = _subsampled(checks[: -_MOST_CHECKS // 2])

    def add_event(self, event: Event) -> None:
        """Add an event to the report. Of many events, only the first and the last are kept."""
        self.report.events.append(event)
        del self.report.events[_MOST_NOTES // 2 : -_MOST_NOTES // 2]

    def add_skip(self, reason: str) -> bool:
        """Record why a check was skipped, and return whether the reason was added."""
        is_new = reason not in self.report.skipped and len(self.report.skipped) < _MOST_NOTES
        if is_new:
            self.report.skipped.append(reason)
        return is_new

    def add_unchecked(self, text: str) -> bool:
        """Record something that was not checked, and return whether it is new."""
        if is_new := text not in self.report.unchecked:
            self.report.unchecked.append(text)
        return is_new

    def to_state(self) -> dict[str, Any]:
        # The timing is left out, so that two runs from one seed write the same checkpoint.
        state = asdict(replace(self, report=Report()))
        if not self.withdrew_tf32:
            del state["withdrew_tf32"]
        return {"version": VERSION, **state, "report": to_plain(replace(self.report, time_share=None))}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "GuardState":
        if state.get("version") not in (1, VERSION):
            raise ValueError(
                f"The guard's saved state has format version {state.get('version')!r}, and this release reads "
                f"versions 1 to {VERSION}. Upgrade lightning-precision-guard."
            )
        try:
            state = {"withdrew_tf32": False, **state}
            if missing := [entry.name for entry in fields(cls) if entry.name not in state]:
                raise ValueError(f"{missing[0]} is missing")
            if state["version"] == 1:
                state = {**state, **_upgraded(parse(state, _Version1, ""))}
            return replace(parse({**state, "report": {}}, cls, ""), report=from_plain(state["report"]))
        except ValueError as error:
            raise ValueError(f"The guard's saved state is damaged: {error}.") from error


@dataclass
class _HistoryVersion1:
    """An error history as version 1 stored it."""

    sizes: dict[str, list[float]] = field(default_factory=dict)
    peak_gradient: float = 0.0
    suspicions: list[bool] = field(default_factory=list)


@dataclass
class _Version1:
    """The fields that have changed since version 1, in which a pin was always a whole scope."""

    judges: dict[str, _HistoryVersion1]
    pins: list[Culprit]


def _upgraded(old: _Version1) -> dict[str, Any]:
    judges = {stream: upgrade_history(asdict(history)) for stream, history in old.judges.items()}
    return {"judges": judges, "pins": [asdict(Pin(culprit)) for culprit in old.pins]}


def _subsampled(checks: list[Check]) -> list[Check]:
    """Return a subset of the checks that is spread evenly over their steps, and includes the first suspicious one."""
    span = max(check.step for check in checks) + 1
    spread = {(check.stage, check.step * _OLD_CHECKS_PER_STAGE // span): check for check in reversed(checks)}
    kept = {id(check) for check in (*spread.values(), next((check for check in checks if check.suspicious), None))}
    return [check for check in checks if id(check) in kept]
