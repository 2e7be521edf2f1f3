"""The paths that ``--watch`` names, and what the program's processes report of each."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

_WATCH_VARIABLE = "_PRECISION_GUARD_WATCH"
_STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")


class Progress(IntEnum):
    """How far a process has got with a path. Of several processes, the one that got furthest counts."""

    NOT_IMPORTED = 0
    NOT_FOUND = 1
    NOT_CALLED = 2
    CALLED = 3


class PathOutcome(NamedTuple):
    """What has become of a path."""

    progress: Progress
    problem: str = ""
    """The rest of a sentence that starts with the path."""


def parse_path(text: str) -> str:
    """Return a path with dots only, as ``module:function`` is accepted too, or raise ``ValueError``."""
    first, *rest = text.replace(":", ".").split(".")
    # The name of a script, such as 01-train, need not be an identifier.
    is_dotted = bool(first and rest) and all(name.isidentifier() for name in rest)
    names_a_file = "/" in first or os.sep in first or rest[:1] == ["py"]
    if not is_dotted or names_a_file:
        raise ValueError(
            f"--watch {text!r} is not a dotted path. Give one such as package.module.Class.method, "
            "or train.step for a function in train.py."
        )
    return ".".join([first, *rest])


class WatchRequest(NamedTuple):
    """The paths to watch. They reach every process through the environment."""

    paths: Sequence[str]
    folder: str
    """The folder in which each process writes its outcomes."""

    @staticmethod
    def current() -> "WatchRequest | None":
        """Return the request of the command that has started this program, if it has made one."""
        text = os.environ.get(_WATCH_VARIABLE)
        return WatchRequest(*json.loads(text)) if text else None

    @property
    def environment(self) -> Mapping[str, str]:
        if not self.paths:
            return {}
        search_path = filter(None, [_STARTUP_FOLDER, os.environ.get("PYTHONPATH")])
        return {_WATCH_VARIABLE: json.dumps(self), "PYTHONPATH": os.pathsep.join(search_path)}

    def report(self, path: str, outcome: PathOutcome) -> None:
        """Tell the command of an outcome. The latest of each kind replaces the earlier ones, from any process."""
        with suppress(OSError):  # A process may outlive the command, or run on another machine.
            self._file(path, outcome.progress).write_text(outcome.problem, encoding="utf-8")

    def problems(self) -> list[str]:
        """Return a sentence for each path whose function no process has called."""
        outcomes = {path: self._best_outcome(path) for path in self.paths}
        return [f"{path} {outcome.problem}" for path, outcome in outcomes.items() if outcome.progress < Progress.CALLED]

    def _best_outcome(self, path: str) -> PathOutcome:
        for progress in reversed(Progress):
            with suppress(FileNotFoundError):
                return PathOutcome(progress, self._file(path, progress).read_text(encoding="utf-8"))
        first_name = path.partition(".")[0]
        return PathOutcome(Progress.NOT_IMPORTED, f"was never imported: the program did not import {first_name!r}")

    def _file(self, path: str, progress: Progress) -> Path:
        return Path(self.folder, f"watch-{self.paths.index(path)}.{progress.name.lower()}")
