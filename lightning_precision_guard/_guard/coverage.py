"""Keeps track of the steps that rounded and were never compared with FP32."""

from collections import Counter

from .._replay.step import Step
from .._report.records import Check
from .._report.report import Report
from .._report.summary import UNCHECKED_LATE_LOSS, UNCHECKED_LOSS, UNCHECKED_LOSS_AT, UNEXPLAINED_LOSS, UNWATCHED_LOSS
from .report_writer import ReportWriter

_SKIPS_THAT_LEAVE_A_GAP = 2  # The last checks in a row. One skip may be chance, as when a batch fills the memory.


class Coverage:
    """What the checks of one run have covered. A gap may close, as when only the first check is skipped."""

    def __init__(self, report: Report) -> None:
        self.has_rounded_training = False
        self.has_unwatched_loss = False
        """Whether a loop of the user's own has run backward on a loss that no watched function returned."""
        self.has_recorded_loss = False
        """Whether a recording of such a loop has had its loss compared."""
        self.missed_losses: list[str] = []
        """The lines at which such a loop has run backward on a loss that no recording has compared."""
        self.has_unexplained_loss = False
        self._skips_since_check = Counter[str]()
        self._has_compared_loss = False
        self._had_compared_loss = any(check.stage == "train" and check.loss is not None for check in report.checks)
        self._compared_streams: set[str] = set()
        self._stages_of_skipped_streams: dict[str, str] = {}
        self._listed: list[str] = []

    def note_check(self, step: Step, check: Check) -> None:
        if (
            step.position.stage == "train" and step.call.compares == "outputs"
        ):  # The loop may call backward where no guard sees it.
            self.has_rounded_training = True
        if not _computes_training_loss(step):
            self._compared_streams.add(step.position.stream)
        elif check.loss_error is not None or (step.call.compares == "loss" and check.grad_error is not None):
            self._compared_streams.add(step.position.stream)
            self._has_compared_loss = True
            self._skips_since_check[step.position.stream] = 0

    def note_skip(self, step: Step) -> None:
        if _computes_training_loss(step):
            self._skips_since_check[step.position.stream] += 1
        if step.position.stage != "train" or _computes_training_loss(step):
            self._stages_of_skipped_streams[step.position.stream] = step.position.stage

    def write_to(self, writer: ReportWriter) -> None:
        """Bring ``report.unchecked`` up to date."""
        gaps = self._gaps()
        outdated = self._listed
        if self._has_compared_loss:  # An earlier run may have listed these.
            outdated = [*outdated, UNCHECKED_LOSS, UNCHECKED_LATE_LOSS]
        writer.update_unchecked(gaps, outdated)
        self._listed = gaps

    def _gaps(self) -> list[str]:
        """Describe what has run in reduced precision and has not been compared with FP32."""
        skipped = self._stages_of_skipped_streams
        stages = dict.fromkeys(skipped[stream] for stream in skipped if stream not in self._compared_streams)
        gaps = [f"the {stage} step, whose checks were skipped" for stage in stages if stage != "train"]
        lacks_loss = self.has_rounded_training and not (self._has_compared_loss or self._had_compared_loss)
        if self.has_unwatched_loss and not self.has_recorded_loss:
            gaps.insert(0, UNWATCHED_LOSS)
        elif "train" in stages or lacks_loss:
            gaps.insert(0, UNCHECKED_LOSS)
        elif max(self._skips_since_check.values(), default=0) >= _SKIPS_THAT_LEAVE_A_GAP:
            gaps.insert(0, UNCHECKED_LATE_LOSS)
        if self.has_recorded_loss:
            gaps += [f"{UNCHECKED_LOSS_AT} {place}" for place in self.missed_losses]
        if self.has_unexplained_loss:
            gaps.append(UNEXPLAINED_LOSS)
        return gaps


def _computes_training_loss(step: Step) -> bool:
    """Return whether this is a training step or watched function, and not a module's call or an epoch's metrics."""
    return step.position.stage == "train" and step.call.compares in ("loss", "result")
