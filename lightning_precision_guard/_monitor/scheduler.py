"""When to check, and what a check leaves in the report and the logs."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from .._check.check import CheckResult, count_work, depends_on_rounded_weights, run_check
from .._check.divergence import Divergence
from .._check.formats import format_name
from .._check.message import describe_gap
from .._check.verdict import ErrorHistory
from .._locate.scopes import WorkCount
from .._policy import Policy
from .._records import WHOLE_MODEL, Check
from .._replay.replayer import Adjustments
from .._replay.signals import signals_deferred
from .._replay.step import UPDATING_STAGES, Step
from .._report.summary import closing_line
from .._utils.distributed import Aborted, RankGroup
from .._utils.errors import PrecisionDivergenceError, describe_error, is_cuda_error, log
from .cost import Cost, giving_memory_back
from .coverage import Coverage
from .handler import DivergenceHandler, FailedStep
from .launch import RunRecord
from .run import PrecisionRun
from .schedule import ValidationSchedule, is_scheduled
from .unexplained_loss import UnexplainedLoss

_FOLLOW_UPS = 2
_MOST_STREAMS = 64
_CURE_ENDS = " The fix ends with the run. For inference, pass its report or a checkpoint to apply_pins."
_WITHDRAWN = " TF32 was withdrawn from the run."


class CheckScheduler:
    """Makes the checks of one run, and hands a divergence to its handler."""

    def __init__(self, run: PrecisionRun, publish: Callable[[], None]) -> None:
        self._run = run
        self._context = run.context
        self._saved = run.saved
        self._send = publish
        self.handler = DivergenceHandler(run)
        self._cost = Cost()
        self.coverage = Coverage(run.saved.report)
        self._adjustments: dict[str, Adjustments] = {}
        self._follow_ups: dict[str, int] = {}
        self.latest: Check | None = None
        self.needs_plain_steps = False
        """Whether a step has failed to replay together with its batch hooks."""
        self._validations = ValidationSchedule(run.options.check_every_n_steps)
        self._training_streams: set[str] = set()
        self._streams_in_doubt: set[str] = set()
        self._has_tried = False
        self._has_told_of_gap = False
        self._skips = 0
        self._counts = Counter[str]()
        self._earlier_events = len(run.saved.report.events)
        self._unexplained_loss = UnexplainedLoss(run)
        # A short test after a fit must not replace the fit's figure.
        self._reports_cost = run.main_stage == "train" or run.saved.report.time_share is None

    @property
    def ranks(self) -> RankGroup:
        return self._context.ranks

    def publish(self) -> None:
        """Bring the report up to date, and pass it to the process that waits for it, if there is one."""
        self.coverage.write_to(self._saved.report)
        self._send()

    def is_validation_due(self, stream: str, number: int, is_last: bool) -> bool:
        return self._validations.is_due(stream, number) or is_last or stream in self._streams_in_doubt

    def is_due(self, stage: str, stream: str, number: int, is_first: bool) -> bool:
        """Return whether this step is checked. All ranks agree."""
        every = self._run.options.check_every_n_steps
        follows_up = self._follow_ups.get(stream, 0) > 0
        if stage not in UPDATING_STAGES:
            return is_first or follows_up
        # A run that resumes from an unchecked one, or leaves FP32 by its schedule, should not wait 500 steps.
        is_overdue = every == "auto" and not (self._has_tried or self._saved.judges)
        return is_first and (
            follows_up or stream in self._streams_in_doubt or is_overdue or is_scheduled(number, every)
        )

    @signals_deferred()
    def check(self, step: Step, ranks: RankGroup | None = None) -> None:
        """Check a step, and react to the result.

        Only a divergence under ``on_divergence="raise"``, a warning that was turned into an error, and Ctrl-C
        propagate.
        """
        ranks = ranks or self._context.ranks
        self._has_tried = True
        self._follow_ups[step.position.stream] = self._follow_ups.get(step.position.stream, 0) - 1
        self._streams_in_doubt.discard(step.position.stream)
        if step.position.barrier and not ranks.try_barrier(step.position.barrier, step.position.expects_all_ranks):
            ranks = ranks.local()
        self._check_and_react(step, ranks)
        self._share_unexplained_loss(step.position.number, ranks)

    def _check_and_react(self, step: Step, ranks: RankGroup) -> None:
        if reason := self._context.cannot_replay or step.call.cannot_replay:
            return self.skip(reason, step) if step.precision.is_reduced else None
        try:
            divergence = self._check(step, ranks)
        except Aborted as aborted:
            if step.plain_step and aborted.is_harmless:
                self._saved.add_unchecked(f"the hooks and casts before the {step.position.stage} step")
                self.needs_plain_steps = True
                return self.check(
                    replace(
                        step.plain_step,
                        position=replace(
                            step.position, barrier=step.position.barrier and f"{step.position.barrier} again"
                        ),
                    )
                )
            if step.call.is_beside_steps and aborted.is_harmless:
                self._saved.add_unchecked(title_of(step))
                return None
            return self.skip(aborted.reason, step, is_harmless=aborted.is_harmless)
        except (Warning, PrecisionDivergenceError):  # The user turned warnings into errors, or asked for one.
            raise
        except Exception as error:
            log.debug("A check failed.", exc_info=error)
            reason = f"the guard raised {describe_error(error)}. Its debug log has the traceback"
            return self.skip(reason, step, is_harmless=not is_cuda_error(error))
        return self.conclude(step, ranks, divergence)

    def doubt_training(self) -> None:
        """Have the next training step checked. Call it on every rank."""
        self._streams_in_doubt |= self._training_streams

    @signals_deferred()
    def has_float32_matmuls(self, step: Step, work: WorkCount, ranks: RankGroup) -> bool:
        """Replay some work beside the steps, and return whether it has float32 matmuls that need checks.

        Work that cannot be replayed is listed as unchecked. Call it on every rank.
        """
        try:
            with self._cost.timing(step), self._run.flags_for(step.position.stage), giving_memory_back(step.device):
                is_checkable = not (self._context.cannot_replay or step.replay.sharded or count_work(step, ranks, work))
            is_checkable = not ranks.any("half", not is_checkable)
            if is_checkable:
                return ranks.any("work", work.fast)
        except Aborted as aborted:
            log.debug("%s could not be replayed: %s", title_of(step), aborted.reason)
        self._saved.add_unchecked(title_of(step))
        return False

    def tell_of_loss(self, message: str | None, step: int, ranks: RankGroup) -> bool:
        """Announce the first warning about 16-bit state that any rank has, and return whether there was one."""
        try:
            message = next(filter(None, ranks.all_gather("loss", message)), None)
            if message:
                self.handler.tell_of_loss(message, step, ranks)
        except Aborted:
            return False
        finally:
            self.publish()
        return bool(message)

    def _check(self, step: Step, ranks: RankGroup) -> Divergence | None:
        """Run and record a check. Return its divergence, or one that a rank has found alone earlier."""
        unshared = self.handler.unshared if ranks.is_distributed else None
        run = self._run
        own = (
            self.handler.wants_divergences(step.position.stage),
            f"policy '{run.state.policy}'",
            unshared,
            run.has_tf32,
        )
        wishes, policies, unshared_ones, has_tf32 = zip(*ranks.all_gather("check", own), strict=True)
        run.compare_ranks(list(policies))
        if ranks.is_distributed:
            run.agree_on_tf32(has_tf32)
        with self._cost.timing(step), self._run.flags_for(step.position.stage):
            check = self.bound_check(step, ranks)
            result = check(confirms="repeated", locates=any(wishes), other_flags=self.flags_to_try)
        self._learn_from(step, result)
        if not result.is_reduced:
            self._compare_scoring(step, ranks)
            return None
        if result.check is None and step.call.is_beside_steps:
            return None
        if result.check is None:
            self._saved.add_unchecked(f"the {step.position.stage} step, which gives nothing to compare")
            reason = f"the {step.position.stage} step returned and logged nothing to compare"
            self.skip(reason, step if step.position.stage == "train" else None, quietly=True)
            return None
        if not (step.precision.is_reduced or self.latest):
            self._context.info(f"the step lowers precision to {result.check.format} itself, so the shadow is on.")
        self.add_check(step, result.check)
        if step.position.stage == "train" and not step.call.is_beside_steps:
            self._training_streams.add(step.position.stream)
        elif result.check.suspicious and ranks is self._context.ranks and step.position.stage != "optimizer":
            self.doubt_training()  # The last training check may be 500 steps old.
            if any(wishes):
                self._streams_in_doubt.add(step.position.stream)
        if result.wants_follow_up and any(wishes):
            self._follow_ups[step.position.stream] = _FOLLOW_UPS if step.position.stage in UPDATING_STAGES else 1
        return result.divergence or next(filter(None, unshared_ones), None)

    @property
    def flags_to_try(self) -> Policy | None:
        """The flags that ``on_divergence="auto"`` would put in force, if it has any TF32 to withdraw."""
        return self._run.flags_after_withdrawal if self._run.options.on_divergence == "auto" else None

    def _compare_scoring(self, step: Step, ranks: RankGroup) -> None:
        """Replay an FP32 validation step under the training flags, and report if the two differ.

        Weights that were fitted in their rounded form can score differently in FP32.
        """
        run = self._run
        if (
            self._has_told_of_gap
            or step.position.stage != "validate"
            or step.call.is_beside_steps
            or not (run.is_reduced and self._training_streams)
        ):
            return
        with self._cost.timing(step), run.flags_for("train"):
            as_trained = replace(
                step,
                precision=replace(step.precision, is_reduced=True),
                position=replace(step.position, stream=f"{step.position.stream} as trained"),
            )
            result = self.bound_check(as_trained, ranks)(confirms="repeated", locates=False)
            is_real = result.is_confirmed and depends_on_rounded_weights(as_trained, ranks, run.options)
        if ranks is not self._context.ranks or result.check is None:
            return
        self._has_told_of_gap = is_real
        if is_real:
            self.handler.tell_of_gap(describe_gap(result.check), step.position.number, ranks)
        elif result.check.suspicious and not result.is_confirmed:
            self._streams_in_doubt.add(step.position.stream)
            self.doubt_training()

    def bound_check(self, step: Step, ranks: RankGroup) -> Callable[..., CheckResult]:
        """Return :func:`run_check` bound to the step, and to what earlier checks of its stream have shown."""
        run = self._run
        histories = self._saved.judges
        if len(histories) < _MOST_STREAMS:
            histories.setdefault(step.position.stream, ErrorHistory())
        cpu_bfloat16 = run.state.policy == "medium" and step.device.type == "cpu"
        format = format_name(step.precision.half, run.options.emulate, cpu_bfloat16)
        past = {
            "history": histories.get(step.position.stream),
            "adjustments": self._adjustments.get(step.position.stream),
        }
        check = giving_memory_back(step.device)(run_check)
        return partial(check, step, ranks, run.options, format, progress=self._context.info, **past)  # type: ignore[arg-type]

    def _learn_from(self, step: Step, result: CheckResult) -> None:
        if len(self._adjustments) < _MOST_STREAMS:
            self._adjustments[step.position.stream] = result.adjustments
        if result.needs_half:
            self._run.needs_half = True
        for text in result.unchecked:
            if self._saved.add_unchecked(text):
                self._context.info(f"{text}. The code around it is checked.")
        self._note_cost()
        if advice := self._cost.advice(step.position.number):
            self._context.info(advice)

    def skip(self, reason: str, step: Step | None = None, quietly: bool = False, is_harmless: bool = True) -> None:
        """Record that a check was due and could not be made, and warn once for each reason."""
        is_new = self._saved.add_skip(reason)
        self._has_tried = True
        self._skips += 1
        if step:
            self.coverage.note_skip(step)
        self.publish()
        if is_new and not quietly:
            assurance = " Training is not affected." if is_harmless else ""
            self._context.warn_once(reason, f"a check was skipped: {reason}.{assurance}")

    def add_check(self, step: Step, check: Check) -> None:
        self.coverage.note_check(step, check)
        self._saved.add_check(check)
        self._counts[check.stage] += 1
        self.latest = check

    def conclude(
        self,
        step: Step,
        ranks: RankGroup,
        divergence: Divergence | None,
        failure: FailedStep | None = None,
        drops_batch: bool = False,
    ) -> None:
        """Log the step's check, and react to its divergence if it has one."""
        checks = self._saved.report.checks
        check = (
            checks[-1]
            if checks and (checks[-1].step, checks[-1].stage) == (step.position.number, step.position.stage)
            else None
        )
        message = self.handler.react(divergence, step, ranks, failure, drops_batch) if divergence else None
        if divergence and ranks.is_distributed == self._context.ranks.is_distributed:
            self._follow_ups.clear()  # All ranks do this together, or some would wait in checks that others drop.
            if self._run.options.on_divergence == "pin" and step.position.stage in UPDATING_STAGES:
                self._streams_in_doubt.add(step.position.stream)  # The pins were chosen on one batch.
        if check or divergence:
            self._run.log(step.position.number, **(_readings(check) if check else {}))
        self.publish()
        if message:
            self.handler.announce(message, ranks, may_raise=failure is None)

    def react_to_unexplained_loss(self, kind: str, number: int, reason: str) -> None:
        self.coverage.has_unexplained_loss = True
        self._unexplained_loss.react(kind, number, reason)
        self.publish()

    def _share_unexplained_loss(self, number: int, ranks: RankGroup) -> None:
        if self._unexplained_loss.share(number, ranks):
            self.coverage.has_unexplained_loss = True
            self.publish()

    def share_divergence(self, step: Step, ranks: RankGroup) -> None:
        """Have all ranks react to what one of them has found alone. Call it on every rank."""
        with suppress(Aborted):
            if divergence := next(filter(None, ranks.all_gather("share", self.handler.unshared)), None):
                self.conclude(step, ranks, divergence)
        self._share_unexplained_loss(step.position.number, ranks)

    def _note_cost(self) -> None:
        if self._reports_cost:
            self._saved.report.time_share = self._cost.share

    def record(self) -> RunRecord:
        """Return what this run has found, without what earlier runs left in the guard's report."""
        report = self._saved.report
        run = self._run
        checks = report.checks[-self._counts.total() :] if self._counts else []
        own = replace(report, checks=checks, events=report.events[self._earlier_events :])
        if not self.handler.has_found:
            own = replace(own, diverged=False, message="", culprits=[], sites=[], fast_share=None)
        model = type(run.context.modules[0]).__qualname__ if run.context.modules else self._saved.model
        kind = "loop" if run.context.is_own_loop else run.main_stage
        in_force = [pin.name for pin in ([WHOLE_MODEL] if self._saved.fell_back else self._saved.pins)]
        return RunRecord(
            kind,
            self.ranks.rank,
            model,
            dict(self._counts),
            own,
            is_added=run.manager.is_added,
            in_force=in_force,
            withdrew_tf32=self._saved.withdrew_tf32,
            report_path=self.handler.files.report_path,
        )

    def finish(self, completed: bool) -> None:
        """Publish the final report and, if the run has completed, print its closing line."""
        self._note_cost()
        self.publish()
        self.handler.files.update_report()
        if completed and self._skips and not self.latest and self._run.main_stage != "predict":
            reasons = "; ".join(self._saved.report.skipped[:3])
            text = f"no check could be made, so this run was never compared with FP32: {reasons}."
            self._context.warn_once("unchecked", text)
        if completed and self._run.options.shadow and not self._context.launch:  # The command sums all runs up.
            line = closing_line(self._saved.report, self._counts, self._skips, self._cost.share)
            if self._saved.withdrew_tf32:
                line += _WITHDRAWN
            elif self.handler.fixes and self._run.main_stage == "train":
                line += _CURE_ENDS
            self._context.info(line)


def title_of(step: Step) -> str:
    """Return the name of work beside the steps, for ``report.unchecked``."""
    if step.call.compares == "update":
        return f"the update of {type(step.call.args[0]).__name__}"
    return "torchmetrics' compute on a whole epoch"


def _readings(check: Check) -> dict[str, float | None]:
    """Return the values of a check that go to the loggers."""
    worst_metric = max((check.metric_errors or {}).values(), default=None)
    if check.stage == "optimizer":
        return {"update_error": check.grad_error}
    if check.stage != "train":  # The loss and gradient curves are for training steps only.
        return {"metric_error": check.loss_error if worst_metric is None else worst_metric}
    names = ("loss", "loss_fp32", "loss_error", "grad_error")
    return {"metric_error": worst_metric, **{name: getattr(check, name) for name in names}}
