"""What ``precision-guard run`` asks of every guard in the program that it starts, and where they report back."""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .._report.run_result import RunResult
from .._utils.result_file import ResultFile

LAUNCH_VARIABLE = "_PRECISION_GUARD_LAUNCH"


@dataclass(frozen=True)
class Launch:
    """The command's settings. They reach every rank through the environment."""

    folder: str
    """The folder in which each run writes its result."""
    max_steps: int | None = None
    emulate: bool = False
    working_folder: str = field(default_factory=os.getcwd)

    @staticmethod
    def current() -> "Launch | None":
        """Return the settings of the command that has started this program, if one has."""
        text = os.environ.get(LAUNCH_VARIABLE)
        return Launch(**json.loads(text)) if text else None

    @property
    def environment(self) -> Mapping[str, str]:
        return {LAUNCH_VARIABLE: json.dumps(asdict(self))}

    @property
    def stop_file(self) -> Path:
        """The file that a rank creates when it ends the program at ``max_steps``."""
        return Path(self.folder, "stopped")

    def new_result_file(self) -> ResultFile:
        return ResultFile(Path(self.folder, f"{time.time_ns():020}-{os.getpid()}.json"))

    def results(self) -> list[RunResult]:
        """Read the results of all runs, in the order in which the runs began."""
        stored = (ResultFile(path).read() for path in sorted(Path(self.folder).glob("*.json")))
        return [RunResult.from_plain(plain) for plain in stored if plain]
