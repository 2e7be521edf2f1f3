"""What ``precision-guard run`` asks of every guard in the program that it starts, and what they report back."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .._records import Report
from .._report.plain import from_plain, to_plain
from .._utils.io import write_atomically

LAUNCH_VARIABLE = "_PRECISION_GUARD_LAUNCH"


@dataclass
class RunRecord:
    """What one fit, validation, test, prediction or Fabric loop found on one rank."""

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


@dataclass(frozen=True)
class Launch:
    """The command's settings. They reach every rank through the environment."""

    folder: str
    """The folder in which each run writes its record."""
    max_steps: int | None = None
    emulate: bool = False
    working_folder: str = field(default_factory=os.getcwd)

    @staticmethod
    def current() -> "Launch | None":
        return Launch(**json.loads(text)) if (text := os.environ.get(LAUNCH_VARIABLE)) else None

    @property
    def environment(self) -> Mapping[str, str]:
        return {LAUNCH_VARIABLE: json.dumps(asdict(self))}

    @property
    def stop_file(self) -> Path:
        """The file that a rank creates when it ends the program at ``max_steps``."""
        return Path(self.folder, "stopped")

    def new_record_file(self) -> Path:
        return Path(self.folder, f"{time.time_ns():020}-{os.getpid()}.json")

    def records(self) -> list[RunRecord]:
        """Read the records of all runs, in the order in which the runs began."""
        stored = (json.loads(path.read_bytes()) for path in sorted(Path(self.folder).glob("*.json")))
        return [RunRecord(**{**plain, "report": from_plain(plain["report"])}) for plain in stored]


def write_record(path: Path, record: RunRecord) -> None:
    with suppress(OSError):
        if path.parent.is_dir():  # A process may outlive the command, or run on another machine.
            write_atomically(path, json.dumps({**vars(record), "report": to_plain(record.report)}).encode())
