"""Finds out whether precision is why a real step raised, or gave a loss that is not finite."""

import re
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from typing import Literal, NamedTuple

from ..._check.check import CheckResult
from ..._replay.replayer import Replayer, ReplayHooks
from ..._replay.signals import signals_deferred
from ..._replay.step import Step
from ..._replay.variants import AS_IT_RAN
from ..._utils.distributed import Aborted, RankGroup
from ..._utils.errors import describe_error, log, may_be_numerical
from ..._utils.wording import listed
from ..checker import Checker
from ..context import RunContext
from ..precision import RunPrecision
from ..reaction import Reactor, Trouble
from ..steps import RealStep, StepBuilder
from ..tally import Tally
from .repeated_writes import RepeatedWrites

_HALF_TYPE = re.compile("BFloat16|Half|float16")


class Cause(Enum):
    """Why a step failed."""

    TF32 = auto()
    """The TF32 that the guard's policy allows."""
    PRECISION = auto()
    """Any other rounding."""
    OTHER = auto()
    """A cause other than precision: the result is not finite in FP32 either."""
    UNKNOWN = auto()
    """No known cause: the step cannot be replayed, or its replay does not fail."""


class Diagnosed(NamedTuple):
    """The result of a diagnosis."""

    cause: Cause
    is_cured: bool = False
    """Whether a cure was put in force."""


class Diagnosis:
    """Checks a step that has failed, whether or not a check was due, and has the run react to what it finds."""

    def __init__(
        self,
        context: RunContext,
        precision: RunPrecision,
        steps: StepBuilder,
        checker: Checker,
        reactor: Reactor,
        tally: Tally,
    ) -> None:
        self._options = context.options
        self._all_ranks = context.framework.ranks
        self._cannot_replay = context.framework.cannot_replay
        self._state = context.state
        self._messenger = context.messenger
        self._precision = precision
        self._steps = steps
        self._checker = checker
        self._reactor = reactor
        self._tally = tally
        self._last_error: BaseException | None = None

    def is_news(self, stage: str) -> bool:
        """Return whether a divergence that this rank found alone in this stage would be reported or cured."""
        return not self._reactor.unshared and self._reactor.wants_divergences(stage)

    def of_result(
        self,
        real_step: RealStep,
        ranks: RankGroup,
        kind: Literal["loss", "gradient"] = "loss",
        may_drop: bool = False,
    ) -> Diagnosed:
        """Diagnose a loss or a gradient that is not finite. With ``may_drop``, the caller can leave its batch out."""
        step = self._steps.build(real_step)
        if not self._can_replay(step, ranks):
            return Diagnosed(Cause.UNKNOWN)
        try:
            is_wanted = ranks.any("news", self._reactor.wants_divergences(step.position.stage))
            result = self._check(step, ranks, None, locates=is_wanted)
        except Exception as error:
            log.debug("A step that is not finite could not be explained.", exc_info=error)
            fails_in_fp32 = isinstance(error, Aborted) and not error.is_harmless
            return Diagnosed(Cause.OTHER if fails_in_fp32 else Cause.UNKNOWN)
        if not result.is_confirmed:
            # A check records no error for a value that is not finite in FP32 too.
            reading = result.check and (result.check.loss_error if kind == "loss" else result.check.grad_error)
            return Diagnosed(Cause.OTHER if reading is None else Cause.UNKNOWN)
        is_tf32 = result.divergence is not None and result.divergence.is_cured_by_flags
        drops_batch = may_drop and (is_tf32 or self._options.pins_or_falls_back)
        is_cured = self._react(step, ranks, result, Trouble(drops_batch=drops_batch))
        return Diagnosed(Cause.TF32 if is_tf32 else Cause.PRECISION, is_cured)

    def may_explain(self, real_step: RealStep, error: BaseException) -> bool:
        """Return whether an exception of the real step is worth a replay."""
        if error is self._last_error or not may_be_numerical(error):
            return False
        return real_step.call.can_run_again and not self._cannot_replay

    def of_late_exception(self, real_step: RealStep, error: BaseException) -> None:
        """Diagnose an exception on this rank alone, when it is too late to take the step again."""
        if self.may_explain(real_step, error):
            self.of_exception(real_step, error, "it failed after its forward pass", self._all_ranks.local())

    def of_exception(self, real_step: RealStep, error: BaseException, why_no_retry: str, ranks: RankGroup) -> bool:
        """Diagnose a step that raised, and return whether a cure was put in force.

        ``why_no_retry`` is empty if the step can be taken again.
        """
        self._last_error = error
        suspected_cure = self._cure_to_blame(error)
        is_cured = False
        if not (suspected_cure and why_no_retry):
            step = self._steps.build(real_step)
            try:
                result = self._check(step, ranks, error, locates=True)
            except Exception as failure:  # The step fails in FP32 too, or cannot be replayed. There is nothing to add.
                log.debug("A step that raised could not be explained.", exc_info=failure)
            else:
                is_cured = self._react(step, ranks, result, Trouble(has_raised=True, why_no_retry=why_no_retry))
        if suspected_cure and not is_cured:
            self._warn_of_types(error, suspected_cure)
        return is_cured

    @signals_deferred()
    def repeat_failure(self, real_step: RealStep, ranks: RankGroup, writes: RepeatedWrites) -> None:
        """Replay a step that has raised, before any cure, and show ``writes`` what it does until it raises."""
        # A check of logged values would give each metric an empty state of its own.
        step = self._steps.build(replace(real_step, call=replace(real_step.call, compares="outputs")))
        with suppress(Aborted), ranks.sync_errors(), self._precision.flags_for(step.position.stage):
            Replayer(step, ranks).run(AS_IT_RAN, hooks=ReplayHooks(at_end=writes.note))

    def _can_replay(self, step: Step, ranks: RankGroup) -> bool:
        lacks_shards = bool(step.replay.sharded) and not ranks.is_distributed
        return step.call.can_run_again and not (self._cannot_replay or lacks_shards)

    @signals_deferred()
    def _check(self, step: Step, ranks: RankGroup, error: BaseException | None, locates: bool) -> CheckResult:
        with self._precision.flags_for(step.position.stage):
            return self._checker.run_check(step, ranks, "infinite", locates, self._reactor.flags_to_try, error)

    @signals_deferred()
    def _react(self, step: Step, ranks: RankGroup, result: CheckResult, trouble: Trouble) -> bool:
        """React to the divergence of a result, if it has one, and return whether a cure was put in force."""
        if result.divergence is None:
            return False
        self._tally.add_check(step, result.divergence.check)
        return self._reactor.react(result.divergence, step.position, ranks, step, trouble)

    def _cure_to_blame(self, error: BaseException) -> str | None:
        """Name the cure in force if the real step's exception mentions a 16-bit type, or else return None.

        A cure can break a path through the code that its trial did not take.
        """
        if not _HALF_TYPE.search(str(error)):
            return None
        if self._state.fell_back:
            return "the fallback"
        if self._state.pins:
            return f"the pin of {listed([pin.name for pin in self._state.pins])}"
        return None

    def _warn_of_types(self, error: BaseException, cure: str) -> None:
        """Warn that a cure may have caused the step's exception by giving float32 in place of 16 bits."""
        with suppress(Warning):  # Nothing may replace the user's exception.
            self._messenger.warn_once(
                "types",
                f"the step raised {describe_error(error).rstrip('.')}. The cause may be {cure}, which gives "
                "float32 where there were 16 bits. Cast the operands of the failing line to one type.",
            )
