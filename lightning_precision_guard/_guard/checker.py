"""Makes a check, records its result, and hands a divergence on."""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from enum import Enum, auto
from typing import Literal, NamedTuple

from .._check.check import CheckResult, count_work, depends_on_rounded_weights, run_check
from .._check.divergence import Divergence
from .._check.formats import format_name
from .._check.message import describe_gap
from .._check.verdict import ErrorHistory
from .._locate.scopes import WorkCount
from .._policy import Policy
from .._replay.gradients import Gradient
from .._replay.replayer import Adjustments, Replayer, ReplayHooks
from .._replay.signals import signals_deferred
from .._replay.step import HOOK, Position, Step
from .._replay.variants import STRICT
from .._report.records import Check
from .._utils.distributed import Aborted, RankGroup
from .._utils.errors import PrecisionDivergenceError, describe_error, is_cuda_error, log
from .cadence import Cadence
from .context import RunContext
from .cost import giving_memory_back
from .failures.unexplained_loss import UnexplainedLoss
from .precision import RunPrecision
from .reaction import NO_TROUBLE, Reactor, Trouble
from .tally import Tally

_MOST_STREAMS = 64


class Checked(Enum):
    """How far a step has been checked."""

    NOT_AT_ALL = auto()
    NEEDS_OTHER_WAY = auto()
    """This way of computing the step again does not work for it."""
    COMPARED = auto()
    CURED = auto()
    """It has diverged, and a cure is now in force."""


class _RankStatus(NamedTuple):
    """What each rank tells the others at the start of a check."""

    wants_divergences: bool
    policy: str
    has_tf32: bool
    unshared: Divergence | None


class Checker:
    """Makes the checks of one run, and remembers what each stream of steps has shown."""

    def __init__(
        self,
        context: RunContext,
        precision: RunPrecision,
        cadence: Cadence,
        tally: Tally,
        reactor: Reactor,
        unexplained_loss: UnexplainedLoss,
    ) -> None:
        self._options = context.options
        self._framework = context.framework
        self._state = context.state
        self._writer = context.writer
        self._messenger = context.messenger
        self._precision = precision
        self._cadence = cadence
        self._tally = tally
        self._reactor = reactor
        self._unexplained_loss = unexplained_loss
        self._adjustments: dict[str, Adjustments] = {}
        self._has_found_scoring_gap = False
        self.latest_result: CheckResult | None = None
        """The result of the latest check that compared anything. It holds no divergence."""
        self.replays_hooks_and_casts = True
        """Whether checks include the batch hooks and casts before a step. False once such a replay has failed."""

    @signals_deferred()
    def check(
        self, step: Step, ranks: RankGroup | None = None, has_other_way: bool = False, trouble: Trouble = NO_TROUBLE
    ) -> Checked:
        """Check a step, and react to the result.

        Only a divergence under ``on_divergence="raise"``, a warning that was turned into an error, and Ctrl-C
        propagate.

        Args:
            step: The step.
            ranks: The ranks that check it. The default is all that come.
            has_other_way: Whether the caller can compute the step in another way, so that a failed replay is no skip.
            trouble: What a reaction has to know of the real step, if that has already run.
        """
        position = step.position
        ranks = ranks or self._framework.ranks
        self._cadence.note_attempt(position.stream)
        expects_all_ranks = position.expects_all_ranks or bool(step.replay.sharded)
        if position.barrier and not ranks.try_barrier(position.barrier, expects_all_ranks):
            ranks = ranks.local()
        checked = Checked.NOT_AT_ALL
        if not self._framework.cannot_replay:
            checked = self._check_and_react(step, ranks, has_other_way, trouble)
        elif step.precision.is_reduced:
            self.skip(self._framework.cannot_replay, step)
        self._unexplained_loss.share(position.number, ranks)
        return checked

    def _check_and_react(self, step: Step, ranks: RankGroup, has_other_way: bool, trouble: Trouble) -> Checked:
        earlier_check = self._tally.latest_check
        try:
            divergence = self._compare_with_fp32(step, ranks)
        except Aborted as aborted:
            return self._after_failed_replay(step, aborted, has_other_way)
        except (Warning, PrecisionDivergenceError):  # The user turned warnings into errors, or asked for one.
            raise
        except Exception as error:
            log.debug("A check failed.", exc_info=error)
            reason = f"the guard raised {describe_error(error)}. Its debug log has the traceback"
            self.skip(reason, step, is_harmless=not is_cuda_error(error))
            return Checked.NOT_AT_ALL
        if divergence:
            is_cured = self._reactor.react(divergence, step.position, ranks, step, trouble)
            return Checked.CURED if is_cured else Checked.COMPARED
        if self._tally.check_at(step.position):
            self._tally.log_and_publish(step.position)
        else:
            self._tally.publish()
        return Checked.NOT_AT_ALL if self._tally.latest_check is earlier_check else Checked.COMPARED

    def _after_failed_replay(self, step: Step, aborted: Aborted, has_other_way: bool) -> Checked:
        """Check the step without its hooks and casts if it has such a form, and otherwise say what is unchecked."""
        position = step.position
        log.debug("A step of %r could not be replayed: %s", position.stream, aborted.reason)
        if step.plain_step and aborted.is_harmless:
            self._writer.add_unchecked(f"the hooks and casts before the {position.stage} step")
            self.replays_hooks_and_casts = False
            if position.barrier:
                position = replace(position, barrier=f"{position.barrier} again")
            return self.check(replace(step.plain_step, position=position), has_other_way=has_other_way)
        if has_other_way and aborted.is_harmless and not aborted.out_of_memory:
            return Checked.NEEDS_OTHER_WAY
        if step.call.is_beside_steps and aborted.is_harmless:
            self._writer.add_unchecked(step.call.title)
        else:
            self.skip(aborted.reason, step, is_harmless=aborted.is_harmless)
        return Checked.NOT_AT_ALL

    def skip(self, reason: str, step: Step | None = None, quietly: bool = False, is_harmless: bool = True) -> None:
        """Record that a check was due and could not be made."""
        self._cadence.note_attempt()
        self._tally.add_skip(reason, step, quietly, is_harmless)

    def _compare_with_fp32(self, step: Step, ranks: RankGroup) -> Divergence | None:
        """Run and record a check. Return its divergence, or one that a rank has found alone earlier."""
        statuses = self._exchange_status(step.position.stage, ranks)
        is_wanted = any(status.wants_divergences for status in statuses)
        with self._timed_under_flags(step, step.position.stage):
            result = self.run_check(step, ranks, "repeated", locates=is_wanted, other_flags=self._reactor.flags_to_try)
        self._learn_from(step, result)
        if not result.is_reduced:
            self._look_for_scoring_gap(step, ranks)
            return None
        if result.check is None:
            self._note_nothing_to_compare(step)
            return None
        if not (step.precision.is_reduced or self._tally.latest_check):
            self._messenger.info(f"the step lowers precision to {result.check.format} itself, so the shadow is on.")
        self._tally.add_check(step, result.check)
        self.latest_result = result._replace(divergence=None)
        self._plan_next_checks(step, ranks, result.check, is_wanted)
        if result.wants_follow_up and is_wanted:
            self._cadence.request_follow_ups(step.position)
        return result.divergence or next((status.unshared for status in statuses if status.unshared), None)

    def _exchange_status(self, stage: str, ranks: RankGroup) -> list[_RankStatus]:
        """Return the status of every rank, and bring their views of TF32 into line."""
        own = _RankStatus(
            wants_divergences=self._reactor.wants_divergences(stage),
            policy=f"policy '{self._precision.measured.policy}'",
            has_tf32=self._precision.has_tf32,
            unshared=self._reactor.unshared if ranks.is_distributed else None,
        )
        statuses: list[_RankStatus] = ranks.all_gather("check", own)
        self._precision.compare_ranks([status.policy for status in statuses])
        if ranks.is_distributed:
            self._precision.agree_on_tf32(status.has_tf32 for status in statuses)
        return statuses

    def _timed_under_flags(self, step: Step, stage: str) -> AbstractContextManager[object]:
        """Return a context that has the flags of a stage, and whose time counts as the cost of checks."""
        with ExitStack() as stack:
            stack.enter_context(self._tally.cost.timing(step))
            stack.enter_context(self._precision.flags_for(stage))
            return stack.pop_all()

    def run_check(
        self,
        step: Step,
        ranks: RankGroup,
        confirms: Literal["repeated", "infinite"],
        locates: bool,
        other_flags: Policy | None = None,
        failure: BaseException | None = None,
    ) -> CheckResult:
        """Call :func:`run_check` with what earlier checks of the step's stream have shown."""
        stream = _history_key(step.position)
        histories = self._state.histories
        if len(histories) < _MOST_STREAMS:
            histories.setdefault(stream, ErrorHistory())
        is_cpu_bfloat16 = self._precision.measured.policy == "medium" and step.device.type == "cpu"
        with giving_memory_back(step.device):
            return run_check(
                step,
                ranks,
                self._options,
                format_name(step.precision.half, self._options.emulate, is_cpu_bfloat16),
                confirms=confirms,
                history=histories.get(stream),
                adjustments=self._adjustments.get(stream),
                failure=failure,
                locates=locates,
                other_flags=other_flags,
                progress=self._messenger.info,
            )

    @signals_deferred()
    def fp32_gradient(self, step: Step) -> Gradient:
        """Return the gradient of a step that has just been checked, in FP32. Raises :class:`Aborted` if that fails."""
        ranks = self._framework.ranks
        replayer = Replayer(step, ranks, self._adjustments.get(_history_key(step.position)) or Adjustments())
        with ranks.sync_errors():
            return replayer.run(STRICT, hooks=ReplayHooks(keeps_whole_gradient=True)).gradient

    def _learn_from(self, step: Step, result: CheckResult) -> None:
        """Keep what a check has shown about the step itself, whatever its verdict."""
        if len(self._adjustments) < _MOST_STREAMS:
            self._adjustments[_history_key(step.position)] = result.adjustments
        self._reactor.needs_half |= result.needs_half
        for text in result.unchecked:
            if self._writer.add_unchecked(text):
                self._messenger.info(f"{text}. The code around it is checked." if result.is_reduced else f"{text}.")
        self._tally.note_cost()
        if advice := self._tally.cost.advice(step.position.number):
            self._messenger.info(advice)

    def _note_nothing_to_compare(self, step: Step) -> None:
        if step.position.stage == HOOK:
            self._writer.add_unchecked(step.call.title)
        if step.call.is_beside_steps:
            return
        stage = step.position.stage
        self._writer.add_unchecked(f"the {stage} step, which gives nothing to compare")
        reason = f"the {stage} step returned and logged nothing to compare"
        self.skip(reason, step if stage == "train" else None, quietly=True)

    def _plan_next_checks(self, step: Step, ranks: RankGroup, check: Check, is_wanted: bool) -> None:
        """After a suspicious evaluation, ask for a check of training, whose last one may be 500 steps old."""
        position = step.position
        if position.stage == "train" and not step.call.is_beside_steps:
            self._cadence.training_streams.add(position.stream)
        elif check.suspicious and position.stage != "optimizer" and ranks is self._framework.ranks:
            self._cadence.request_training_check()
            if is_wanted:
                self._cadence.request_check(position.stream)

    def _look_for_scoring_gap(self, step: Step, ranks: RankGroup) -> None:
        """Replay an FP32 validation step under the training flags, and report if the two differ.

        Weights that were fitted in their rounded form can score differently in FP32.
        """
        position = step.position
        is_validation_step = position.stage == "validate" and not step.call.is_beside_steps
        has_trained_rounded = self._precision.is_reduced and self._cadence.training_streams
        if self._has_found_scoring_gap or not (is_validation_step and has_trained_rounded):
            return
        as_trained = replace(
            step,
            position=replace(position, stream=f"{position.stream} as trained"),
            precision=replace(step.precision, is_reduced=True),
        )
        with self._timed_under_flags(step, "train"):
            result = self.run_check(as_trained, ranks, "repeated", locates=False)
            is_gap = result.is_confirmed and depends_on_rounded_weights(as_trained, ranks, self._options)
        if ranks is not self._framework.ranks or result.check is None:
            return
        self._has_found_scoring_gap = is_gap
        if is_gap:
            self._reactor.report_scoring_gap(describe_gap(result.check), position.number, ranks)
        elif result.check.suspicious and not result.is_confirmed:
            self._cadence.request_check(position.stream)
            self._cadence.request_training_check()

    @signals_deferred()
    def has_float32_matmuls(self, step: Step, work: WorkCount, ranks: RankGroup) -> bool:
        """Replay some work beside the steps, and return whether it has float32 matmuls that need checks.

        Work that cannot be replayed, or that uses 16 bits, is listed as unchecked. Call it on every rank.
        """
        try:
            with self._timed_under_flags(step, step.position.stage), giving_memory_back(step.device):
                framework = self._framework
                updates_shards = step.call.compares == "update" and (step.replay.sharded or framework.has_engine)
                is_uncheckable = framework.cannot_replay or updates_shards or count_work(step, ranks, work)
            if not ranks.any("half", is_uncheckable):
                return ranks.any("work", work.fast)
        except Aborted as aborted:
            log.debug("%s could not be replayed: %s", step.call.title, aborted.reason)
        self._writer.add_unchecked(step.call.title)
        return False

    def share_cures(self, position: Position, ranks: RankGroup) -> None:
        """Have all ranks adopt a cure that only one of them has needed. Call it on every rank."""
        self._reactor.share(position, ranks)
        self._unexplained_loss.share(position.number, ranks)


def _history_key(position: Position) -> str:
    """Return the name under which the checks of such steps are remembered."""
    return f"{position.stream} part {position.part}" if position.part else position.stream
