"""Writes the files that a divergence leaves: the report and, if asked for, the failing step."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

from .._check.divergence import Divergence
from .._check.failure_file import save_failure
from .._replay.step import Step
from .._report.files import REPORT_FILE
from .._utils.distributed import RankGroup
from .._utils.errors import describe_error
from .._utils.io import exists, is_url
from .context import RunContext


class ReportFiles:
    """The files of one run. Each method that saves returns the lines to add to the warning."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.report_path: str | None = None

    def save_report(self, ranks: RankGroup) -> str:
        """Save the report on rank 0, or on this rank if it is alone in ``ranks``. Call it on all of ``ranks``."""
        line = ""
        if ranks.rank == 0 or not ranks.is_distributed:
            self.report_path = self.report_path or self._choose_report_path()
            line = self.update_report()
        return str(ranks.all_gather("report file", line)[0])

    def update_report(self) -> str:
        """Save the report again, if it has been saved before."""
        if self.report_path is None:
            return ""
        return _attempt("report", self.report_path, self._context.state.report.save)

    def save_all(self, divergence: Divergence, step: Step | None, ranks: RankGroup) -> str:
        """Save the report, and the failing step on the rank that has it. Call it on every rank."""
        lines = self.save_report(ranks)
        if self._context.options.save_failure and step and _can_save(step, divergence):
            prefix = ranks.all_gather("folder", self._logger_prefix())[0]
            path = f"{prefix or ''}precision_failure.pt"
            line = ""
            if divergence.check.rank == ranks.rank:
                line = _attempt("failing step", path, partial(save_failure, step.plain_step or step, divergence.flags))
            lines += "".join(ranks.all_gather("failure file", line))
        return lines

    def _logger_prefix(self) -> str | None:
        framework = self._context.framework
        if framework.ranks.rank == 0:
            with suppress(Exception):  # A logger may ask its server for its folder.
                return framework.output.file_prefix()
        return None

    def _choose_report_path(self) -> str | None:
        """Choose the logger's folder, or else a name in the root folder that no other run has taken."""
        if (prefix := self._logger_prefix()) is not None:
            return prefix + REPORT_FILE
        folder = self._context.framework.output.root_folder
        if not is_url(folder):  # The program may change its working folder, as a sweep does between trials.
            folder = os.path.abspath(folder)
        if folder == self._context.settings.folder_without_report:
            return None
        stem, suffix = os.path.splitext(os.path.join(folder, REPORT_FILE))
        paths = (f"{stem}-v{version}{suffix}" if version else stem + suffix for version in count())
        with suppress(OSError):  # The attempt to write will say what is wrong with the folder.
            return next(path for path in paths if not exists(path))
        return stem + suffix


def _can_save(step: Step, divergence: Divergence) -> bool:
    """Return whether this is the step that diverged, and a file can hold all that it needs."""
    is_same_step = divergence.check.step == step.position.number
    is_recording = step.call.verify is not None
    return is_same_step and not (step.replay.sharded or step.call.is_beside_steps or is_recording)


def _attempt(what: str, path: str, write: Callable[[str], None]) -> str:
    """Write a file, and return a line for the warning that gives its path or the error."""
    try:
        write(path)
    except Exception as error:
        return f"\n  {what}: could not be written to {path} ({describe_error(error)})"
    return f"\n  {what}: {path}"
