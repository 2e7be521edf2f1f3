"""What a guard remembers, in a checkpoint and between runs."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from .._check.verdict import ErrorHistory, upgrade_history
from .._report.plain import parse, pins_to_plain, to_plain
from .._report.records import Culprit, Pin, portable
from .._report.report import Report, from_plain

VERSION = 2


@dataclass
class GuardState:
    """The report, the error histories and the cures in force. The fields' names are those of the checkpoint."""

    report: Report = field(default_factory=Report)
    judges: dict[str, ErrorHistory] = field(default_factory=dict)
    """The error history of each stream. Use it as ``histories``."""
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
    def histories(self) -> dict[str, ErrorHistory]:
        """The error history of each stream."""
        return self.judges

    @property
    def has_cure(self) -> bool:
        """Whether the guard has changed the precision of the run."""
        return bool(self.pins) or self.fell_back or self.withdrew_tf32

    def to_state(self) -> dict[str, Any]:
        state = asdict(replace(self, report=Report()))
        if not self.withdrew_tf32:
            del state["withdrew_tf32"]
        # The timing is left out, so that two runs from one seed write the same checkpoint.
        report = to_plain(replace(self.report, time_share=None))
        return {"version": VERSION, **state, "report": report, "pins": pins_to_plain(self.pins)}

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
            without_report: GuardState = parse({**state, "report": {}}, cls, "")
            return replace(without_report, report=from_plain(state["report"]))
        except ValueError as error:
            raise ValueError(f"The guard's saved state is damaged: {error}.") from error


def new_pins(pins: Iterable[Pin], in_force: Iterable[Pin]) -> list[Pin]:
    """Return those of ``pins`` that are not in force yet."""
    known = portable(in_force)
    return [pin for pin in pins if portable([pin])[0] not in known]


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
    histories = {stream: upgrade_history(asdict(history)) for stream, history in old.judges.items()}
    return {"judges": histories, "pins": [asdict(Pin(culprit)) for culprit in old.pins]}
