"""What all parts of one run share."""

from dataclasses import dataclass

from .._options import Options
from .framework import Framework, RunSettings
from .messenger import Messenger
from .report_writer import ReportWriter
from .state import GuardState


@dataclass(frozen=True)
class RunContext:
    """The settings, the framework and the saved state of a run, and its ways to tell the user."""

    settings: RunSettings
    framework: Framework
    main_stage: str
    """What the run is for: "train", "validate", "test" or "predict"."""
    state: GuardState
    writer: ReportWriter
    messenger: Messenger

    @property
    def options(self) -> Options:
        return self.settings.options
