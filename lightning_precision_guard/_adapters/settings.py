"""Chooses the settings of a run, from how its guard came into the program and how the program was started."""

import os
from dataclasses import replace
from functools import cache

from .._guard import RunSettings
from .._options import Options
from .._report.run_result import RunResult
from .._utils.result_file import ResultFile
from .launch import Launch


def settings_for(options: Options, is_added: bool) -> RunSettings:
    """Return the settings for a guard's next run.

    Args:
        options: The guard's options.
        is_added: Whether the guard came from ``PRECISION_GUARD``, so that the program knows nothing of it.
    """
    settings = RunSettings(options, leaves_flags_to_program=is_added, allows_absent_modules=is_added)
    launch = Launch.current()
    if launch is None:
        return settings

    @cache
    def result_file_of(process: int) -> ResultFile:
        """Return the file of one process. A guard that was opened before a fork has a run in each child."""
        return launch.new_result_file()

    def send(result: RunResult) -> None:
        result_file_of(os.getpid()).write(replace(result, is_added=is_added).to_plain())

    # The command sums all runs up itself, in one closing line, one report and one fix for all stages.
    return replace(
        settings,
        options=_as_preflight(options, is_added) if launch.emulate else options,
        explains_every_stage=True,
        prints_closing_line=False,
        folder_without_report=launch.working_folder,
        on_result=send,
    )


def _as_preflight(options: Options, is_added: bool) -> Options:
    """Return the options under ``precision-guard run --emulate``, which withdraws nothing so as to see every fault."""
    if options.on_divergence == "auto" and not is_added:  # An added guard has the command's own choice.
        options = replace(options, on_divergence="warn")
    return replace(options, emulate=True)
