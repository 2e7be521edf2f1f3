"""Carries out the reaction to a divergence: the cure, the report, the files and the warning."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from .._check.divergence import Divergence
from .._check.message import describe
from .._policy import FP32, Policy
from .._replay.step import UPDATING_STAGES, Position, Step
from .._report.records import WHOLE_MODEL, Check, Event, Pin
from .._utils.distributed import Aborted, RankGroup
from .._utils.errors import PrecisionDivergenceError
from .cadence import Cadence
from .context import RunContext
from .decide import FALLING_BACK, WITHDRAWN, Cure, Decision, Finding, Situation, action_for, decide, decide_alone
from .marks import RunMarks
from .precision import RunPrecision
from .state import new_pins
from .tally import Tally


class Trouble(NamedTuple):
    """What has gone wrong in the real step, for a divergence that was found after it."""

    has_raised: bool = False
    why_no_retry: str = ""
    """Why a step that has raised cannot be taken again. Empty if it can."""
    drops_batch: bool = False
    has_gradients: bool = False


NO_TROUBLE = Trouble()


class _RankNews(NamedTuple):
    """What each rank tells the others before they decide together."""

    has_diverged: bool
    has_foreseen: bool
    has_announced: bool
    own_pins: tuple[Pin, ...]
    needs_half: bool


class Reactor:
    """Gathers the facts about a divergence, has :func:`decide` weigh them, and does what it says."""

    def __init__(
        self, context: RunContext, precision: RunPrecision, marks: RunMarks, cadence: Cadence, tally: Tally
    ) -> None:
        self._options = context.options
        self._explains_every_stage = context.settings.explains_every_stage
        self._all_ranks = context.framework.ranks
        self._state = context.state
        self._writer = context.writer
        self._messenger = context.messenger
        self._precision = precision
        self._marks = marks
        self._cadence = cadence
        self._tally = tally
        self._stages_explained: set[str] = set()
        self._has_only_warned = False
        self._has_told_only_of_logs = False
        self._why_no_cure = ""
        self._own_pins: tuple[Pin, ...] = ()
        self.unshared: Divergence | None = None
        """A divergence that this rank found alone. The others learn of it at the next check of all ranks."""
        self.awaits_fallback = False
        """Whether this rank runs its steps in FP32 until the other ranks learn of its divergence."""
        self.needs_half = False
        """Whether a kernel refuses float32, so that the step cannot run wholly in FP32."""

    def wants_divergences(self, stage: str) -> bool:
        """Return whether a new divergence in this stage would be reported or cured.

        The answer may differ between ranks after a check that only some of them made.
        """
        if not self._state.report.diverged:
            return True
        if self._explains_every_stage and stage not in self._stages_explained:
            return True
        if stage in UPDATING_STAGES and self._has_told_only_of_logs:
            return True
        if self._options.on_divergence == "auto":  # What still differs after a withdrawal is reported too.
            return (self._precision.can_cure or self._state.withdrew_tf32) and not self._has_only_warned
        return self._options.on_divergence != "warn" and not self._why_no_cure

    @property
    def flags_to_try(self) -> Policy | None:
        """The flags that ``on_divergence="auto"`` would put in force, if it has any TF32 to withdraw."""
        return self._precision.flags_after_withdrawal if self._options.on_divergence == "auto" else None

    def react(
        self,
        divergence: Divergence,
        position: Position,
        ranks: RankGroup,
        step: Step | None = None,
        trouble: Trouble = NO_TROUBLE,
    ) -> bool:
        """React to a divergence, and return whether a cure was put in force. Call it on all of ``ranks``.

        Args:
            divergence: What was found.
            position: Where the run is now.
            ranks: The ranks that know of the divergence.
            step: The step that is being checked, if any. It is saved if it is the one that diverged.
            trouble: What has gone wrong in the real step.
        """
        finding = self._finding(divergence, position, trouble)
        self._writer.has_diverged = True
        self._has_only_warned |= action_for(finding, self._options.on_divergence) == "warn"
        self._stages_explained.add(position.stage)
        if self._is_alone_in(ranks):
            decision = self._react_alone(divergence, finding)
        else:
            decision = self._react_together(divergence, finding, ranks, step)
            self._cadence.cancel_follow_ups()  # Only together, or some would wait in checks that others have dropped.
            if decision.cure and decision.cure.kind == "pin":
                self._confirm_on_other_batches(position, ranks)
        self._tally.log_and_publish(position)
        self._tell(decision, ranks, may_raise=not trouble.has_raised)
        return decision.cure is not None

    def _confirm_on_other_batches(self, position: Position, ranks: RankGroup) -> None:
        """Have the stream's next steps checked, as the pins were chosen on one batch."""
        self._cadence.request_check(position.stream)
        with suppress(Aborted):
            if position.stage not in UPDATING_STAGES and not ranks.any("last batch", not position.has_next):
                self._cadence.request_follow_ups(position)

    def share(self, position: Position, ranks: RankGroup) -> None:
        """Have all ranks react to what one of them has found alone. Call it on every rank."""
        with suppress(Aborted):
            if divergence := next(filter(None, ranks.all_gather("share", self.unshared)), None):
                self.react(divergence, position, ranks)

    def _is_alone_in(self, ranks: RankGroup) -> bool:
        """Return whether the job has other ranks, which ``ranks`` leaves out."""
        return self._all_ranks.is_distributed and not ranks.is_distributed

    def _finding(self, divergence: Divergence, position: Position, trouble: Trouble) -> Finding:
        search = divergence.search
        description = describe(
            divergence,
            self._options,
            several_ranks=self._all_ranks.world_size > 1,
            training_agrees=_training_agrees(self._state.report.checks),
        )
        return Finding(
            description,
            position.stage,
            position.number,
            harms_training=divergence.harms_training,
            is_cured_by_flags=divergence.is_cured_by_flags,
            culprits=tuple(culprit.name for culprit in search.culprits),
            lines=frozenset((site.file, site.line) for site in search.sites),
            has_fix=search.fix is not None,
            pins=tuple(divergence.pins),
            whole_step_pins=tuple(search.whole_step.pins) if search.whole_step else (),
            why_no_fallback=_why_no_fallback(divergence),
            **trouble._asdict(),
        )

    def _react_together(
        self, divergence: Divergence, finding: Finding, ranks: RankGroup, step: Step | None
    ) -> Decision:
        report = self._state.report
        has_foreseen = report.message == finding.description
        own_news = _RankNews(report.diverged, has_foreseen, self.unshared is not None, self._own_pins, self.needs_half)
        news: list[_RankNews] = ranks.all_gather("reaction", own_news)
        decision = decide(finding, self._situation(news))
        if decision.report_message is None:
            return decision
        self.unshared = None
        self._own_pins = ()
        self.awaits_fallback = False
        self._why_no_cure = decision.why_no_cure
        self._has_told_only_of_logs = decision.has_told_only_of_logs
        self._writer.set_diverged(decision.report_message)
        self._writer.add_cause(divergence.search, decision.keeps_earlier_causes)
        if decision.cure:
            self._cure(decision.cure, finding.step)
        if self._options.on_divergence == "pin":
            self._marks.pin(new_pins((pin for rank in news for pin in rank.own_pins), self._state.pins), finding.step)
        if not decision.saves_files:
            self._tally.files.update_report()
            return decision
        paths = self._tally.files.save_all(divergence, step, ranks)
        return replace(decision, message=decision.message + paths) if decision.notice == "divergence" else decision

    def _situation(self, news: list[_RankNews]) -> Situation:
        report = self._state.report
        return Situation(
            self._options.on_divergence,
            # A rank that has diverged alone must decide as the others do, or their collectives would differ.
            has_diverged=all(rank.has_diverged for rank in news),
            report_message=report.message,
            known_lines=frozenset((site.file, site.line) for site in report.sites),
            pins=tuple(self._state.pins),
            withdrew_tf32=self._state.withdrew_tf32,
            has_told_only_of_logs=self._has_told_only_of_logs,
            why_no_cure=self._why_no_cure,
            needs_half=any(rank.needs_half for rank in news),
            was_foreseen=any(rank.has_foreseen for rank in news),
            was_announced=any(rank.has_announced for rank in news),
            explains_every_stage=self._explains_every_stage,
        )

    def _cure(self, cure: Cure, step: int) -> None:
        """Put a cure in force on all ranks, and save it."""
        self._tally.has_cured = True
        for history in self._state.histories.values():  # The suspicions so far are about the run without the cure.
            history.votes.clear()
        self._marks.pin(cure.pins, step)
        if cure.kind == "withdrawal":
            self._precision.withdraw_tf32(step)
        elif cure.kind == "pin":
            self._writer.add_event(Event(step, "pin", cure.event))
        else:
            if cure.needs_whole_model:
                self._writer.add_to_fix([WHOLE_MODEL])
            self._marks.prepare_fallback(step)
            self._precision.fall_back(step)
            self._writer.set_nothing_fast()

    def _react_alone(self, divergence: Divergence, finding: Finding) -> Decision:
        """React to a divergence that only this rank has found.

        The run may end before the next check of all ranks, so this rank's report records it at once.
        """
        decision = decide_alone(finding, self._options.on_divergence, self._own_pins)
        is_new = self.unshared is None
        if not (self.unshared and self.unshared.is_cured_by_flags):  # The others have to withdraw TF32 too.
            self.unshared = divergence
        if decision.cure:
            self._cure_alone(decision.cure, finding.step)
        if not self._state.report.diverged:
            self._writer.set_diverged(decision.message)
            self._writer.add_cause(divergence.search, keeps_earlier=False)
        ends_run = finding.has_raised and decision.cure is None
        if ends_run or (is_new and self._all_ranks.claim_once("warn")):
            path = self._tally.files.save_report(self._all_ranks.local())
            return replace(decision, message=decision.message + path)
        return replace(decision, notice="none")

    def _cure_alone(self, cure: Cure, step: int) -> None:
        """Put a cure in force on this rank without saving it.

        The saved state decides which collectives a rank makes, so it has to stay the same on all ranks.
        """
        self._tally.has_cured = True
        if cure.kind == "withdrawal":
            self._precision.withdraw_tf32_alone()
        elif cure.kind == "pin":
            self._own_pins += cure.pins
            self._marks.pin_unsaved(cure.pins, step)
        else:
            self.awaits_fallback = True

    def report_lost_updates(self, message: str | None, step: int, ranks: RankGroup) -> bool:
        """Warn of 16-bit state that loses its updates, if any rank has a message, and return whether one had.

        No replay shows such a loss, and no pin helps. Call it on all of ``ranks``.
        """
        try:
            message = next(filter(None, ranks.all_gather("lost updates", message)), None)
            if message and self._options.pins_or_falls_back:
                message += "\n  action: none. Neither a pin nor a fallback changes the type of a stored tensor."
            if message:
                self._report(message, step, ranks)
        except Aborted:
            return False
        finally:
            self._tally.publish()
        return bool(message)

    def report_scoring_gap(self, message: str, step: int, ranks: RankGroup) -> None:
        """Warn that the weights score differently in FP32 than as trained, and switch to FP32 if the run cures."""
        flags = self._precision.flags_after_withdrawal
        withdrawal_gives_fp32 = flags is not None and replace(flags, train_only=False) == FP32
        if self._options.pins_or_falls_back:
            self._writer.add_to_fix([WHOLE_MODEL])
            self._precision.fall_back(step)
            message += f"\n  action: {FALLING_BACK}"
        elif self._precision.can_cure and withdrawal_gives_fp32:
            self._precision.withdraw_tf32(step)
            message += f"\n  action: {WITHDRAWN}"
        self._report(message, step, ranks)

    def _report(self, message: str, step: int, ranks: RankGroup) -> None:
        """Record and announce a divergence that has no line at fault."""
        report = self._state.report
        has_earlier_message = report.diverged and report.message
        self._writer.set_diverged(f"{report.message}\n{message}" if has_earlier_message else message)
        self._precision.log(step)
        self._announce(message + self._tally.files.save_report(ranks), ranks, may_raise=True)

    def _tell(self, decision: Decision, ranks: RankGroup, may_raise: bool) -> None:
        if decision.notice == "divergence":
            self._announce(decision.message, ranks, may_raise)
        elif decision.notice == "warning":
            self._messenger.warn_once("fallback", decision.message)
        elif decision.notice == "info":
            self._messenger.info(decision.message)

    def _announce(self, message: str, ranks: RankGroup, may_raise: bool) -> None:
        """Issue the divergence warning, or raise it under ``on_divergence="raise"``.

        ``may_raise`` is False while the user's own exception is propagating, which nothing may replace. A rank that is
        alone does not raise either, as the others would wait for it.
        """
        is_alone = self._is_alone_in(ranks)
        if self._options.on_divergence == "raise" and may_raise and not is_alone:
            raise PrecisionDivergenceError(message)
        if self._all_ranks.rank == 0 or is_alone:
            self._messenger.warn_of_divergence(message, may_raise)


def _training_agrees(checks: list[Check]) -> bool:
    """Return whether the latest check of training compared the gradient, and found nothing."""
    latest = next((check for check in reversed(checks) if check.stage == "train"), None)
    return latest is not None and latest.grad_error is not None and not latest.suspicious


def _why_no_fallback(divergence: Divergence) -> str:
    if divergence.is_in_triton:
        return "Triton does not follow torch's flags"
    if divergence.half_weights:
        return "The weights are 16-bit"
    if divergence.has_own_autocast:
        return "The program opens an autocast of its own"
    if divergence.search.needs_override and not divergence.search.whole_step:
        return "The step needs its own casts"
    return ""
