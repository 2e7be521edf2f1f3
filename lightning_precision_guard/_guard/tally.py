"""Counts the checks of a run, logs their readings, passes the results on, and sums them up at the end."""

from collections import Counter
from collections.abc import Callable

from .._replay.step import Position, Step
from .._report.records import WHOLE_MODEL, Check
from .._report.run_result import RunResult
from .._report.summary import UNCHECKED_FP8, closing_line
from .._utils.errors import USES_TRANSFORMER_ENGINE
from .context import RunContext
from .cost import Cost
from .coverage import Coverage
from .precision import RunPrecision
from .report_files import ReportFiles

_MOST_REASONS_NAMED = 3
_CURE_ENDS = " The fix ends with the run. For inference, pass its report or a checkpoint to apply_pins."
_WITHDRAWN = " TF32 was withdrawn from the run."


class Tally:
    """What the checks of one run have covered and cost.

    Args:
        context: The run's context.
        precision: The run's precision, whose state is logged with each reading.
        send_to_parent: Sends the guard's state to the process that spawned this one, if any. Rank 0 calls it.
    """

    def __init__(self, context: RunContext, precision: RunPrecision, send_to_parent: Callable[[], None]) -> None:
        self._context = context
        self._state = context.state
        self._writer = context.writer
        self._messenger = context.messenger
        self._precision = precision
        self._send_to_parent = send_to_parent
        self._checks_by_stage = Counter[str]()
        self._skips = 0
        # A short test after a fit must not replace the fit's figure.
        self._reports_cost = context.main_stage == "train" or context.state.report.time_share is None
        self.cost = Cost()
        self.coverage = Coverage(context.state.report)
        self.files = ReportFiles(context)
        self.latest_check: Check | None = None
        self.has_cured = False

    def add_check(self, step: Step, check: Check) -> None:
        self.coverage.note_check(step, check)
        self._writer.add_check(check)
        self._checks_by_stage[check.stage] += 1
        self.latest_check = check

    def add_skip(self, reason: str, step: Step | None, quietly: bool, is_harmless: bool) -> None:
        """Record that a check was due and could not be made, and warn once for each reason."""
        is_new = self._writer.add_skip(reason)
        self._skips += 1
        if USES_TRANSFORMER_ENGINE in reason:
            self._writer.add_unchecked(UNCHECKED_FP8)
        if step:
            self.coverage.note_skip(step)
        self.publish()
        if is_new and not quietly:
            text = f"a check was skipped: {reason}."
            if is_harmless:
                text += " Training is not affected."
            self._messenger.warn_once(reason, text)

    def note_cost(self) -> None:
        if self._reports_cost:
            self._writer.set_time_share(self.cost.share)

    def check_at(self, position: Position) -> Check | None:
        """Return the report's last check if it was made at this step and in this stage."""
        checks = self._state.report.checks
        is_here = checks and checks[-1].step == position.number and checks[-1].stage == position.stage
        return checks[-1] if is_here else None

    def log_and_publish(self, position: Position) -> None:
        """Log the TF32 state, with the readings of the check at this position if there is one, and publish."""
        check = self.check_at(position)
        readings = _readings(check) if check else {}
        self._precision.log(position.number, **readings)
        self.publish()

    def publish(self) -> None:
        """Bring the report up to date, and pass it to the processes that wait for it."""
        self.coverage.write_to(self._writer)
        if self._context.framework.ranks.rank == 0:
            self._send_to_parent()
        if on_result := self._context.settings.on_result:
            on_result(self._result())

    def _result(self) -> RunResult:
        framework = self._context.framework
        in_force = [WHOLE_MODEL] if self._state.fell_back else self._state.pins
        return RunResult(
            kind="loop" if framework.is_own_loop else self._context.main_stage,
            rank=framework.ranks.rank,
            model=framework.model_name or self._state.model,
            counts=dict(self._checks_by_stage),
            report=self._writer.own_part(),
            in_force=[pin.name for pin in in_force],
            withdrew_tf32=self._state.withdrew_tf32,
            report_path=self.files.report_path,
        )

    def finish(self, completed: bool) -> None:
        """Publish the final report and, if the run has completed, print its closing line."""
        self.note_cost()
        self.publish()
        self.files.update_report()
        if not completed:
            return
        if self._skips and not self.latest_check and self._context.main_stage != "predict":
            reasons = "; ".join(self._state.report.skipped[:_MOST_REASONS_NAMED])
            text = f"no check could be made, so this run was never compared with FP32: {reasons}."
            self._messenger.warn_once("unchecked", text)
        if self._context.options.shadow and self._context.settings.prints_closing_line:
            self._messenger.info(self._closing_line())

    def _closing_line(self) -> str:
        line = closing_line(self._state.report, self._checks_by_stage, self._skips, self.cost.share)
        if self._state.withdrew_tf32:
            return line + _WITHDRAWN
        if self.has_cured and self._context.main_stage == "train":
            return line + _CURE_ENDS
        return line


def _readings(check: Check) -> dict[str, float | None]:
    """Return the values of a check that go to the loggers."""
    if check.stage == "optimizer":
        return {"update_error": check.grad_error}
    worst_metric = max((check.metric_errors or {}).values(), default=None)
    if check.stage != "train":  # The loss and gradient curves are for training steps only.
        return {"metric_error": check.loss_error if worst_metric is None else worst_metric}
    return {
        "metric_error": worst_metric,
        "loss": check.loss,
        "loss_fp32": check.loss_fp32,
        "loss_error": check.loss_error,
        "grad_error": check.grad_error,
    }
