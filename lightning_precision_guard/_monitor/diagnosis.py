"""Finds out whether precision is why a real step raised, or gave a loss that is not finite."""

from enum import Enum, auto
from typing import Literal

from .._check.check import CheckResult
from .._replay.signals import signals_deferred
from .._replay.step import Step
from .._utils.distributed import Aborted, RankGroup
from .._utils.errors import log, may_be_numerical
from .handler import FailedStep
from .run import PrecisionRun
from .scheduler import CheckScheduler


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


class Diagnosis:
    """Checks a step that has failed, whether or not a check was due, and has the run react to what it finds."""

    def __init__(self, run: PrecisionRun, scheduler: CheckScheduler) -> None:
        self._run = run
        self._scheduler = scheduler
        self._last_error: BaseException | None = None

    def may_explain(self, step: Step, error: BaseException) -> bool:
        """Return whether an exception of the real step is worth a replay."""
        is_new = error is not self._last_error
        return is_new and may_be_numerical(error) and self._can_replay(step, self._run.context.ranks.local())

    def _can_replay(self, step: Step, ranks: RankGroup) -> bool:
        lacks_shards = bool(step.replay.sharded) and not ranks.is_distributed
        return not (self._run.context.cannot_replay or step.call.cannot_replay or lacks_shards)

    def of_result(
        self, step: Step, ranks: RankGroup, kind: Literal["loss", "gradient"] = "loss", may_drop: bool = False
    ) -> Cause:
        """Diagnose a loss or a gradient that is not finite. With ``may_drop``, the caller can leave its batch out."""
        if not self._can_replay(step, ranks):
            return Cause.UNKNOWN
        try:
            is_news = ranks.any("news", self._scheduler.handler.wants_divergences(step.position.stage))
            result = self._check(step, ranks, None, is_news)
        except Exception as error:
            log.debug("A step that is not finite could not be explained.", exc_info=error)
            fails_in_fp32 = isinstance(error, Aborted) and not error.is_harmless
            return Cause.OTHER if fails_in_fp32 else Cause.UNKNOWN
        if not result.is_confirmed:
            # A check records no error for a value that is not finite in FP32 too.
            reading = result.check and (result.check.loss_error if kind == "loss" else result.check.grad_error)
            return Cause.OTHER if reading is None else Cause.UNKNOWN
        is_tf32 = result.divergence is not None and result.divergence.is_cured_by_flags
        self._react(step, ranks, result, None, may_drop and (is_tf32 or self._run.options.pins_or_falls_back))
        return Cause.TF32 if is_tf32 else Cause.PRECISION

    def of_exception(self, step: Step, failure: FailedStep, ranks: RankGroup | None = None) -> None:
        """Diagnose a step that raised. This rank does it alone, unless it is given ``ranks``."""
        handler = self._scheduler.handler
        self._last_error = failure.error
        fixes = handler.fixes
        suspect = handler.fix_to_blame(failure.error)
        if not (suspect and failure.obstacle is not None):
            ranks = ranks or self._run.context.ranks.local()
            try:
                result = self._check(step, ranks, failure.error, locates=True)
            except Exception as error:  # The step fails in FP32 too, or cannot be replayed. There is nothing to add.
                log.debug("A step that raised could not be explained.", exc_info=error)
            else:
                self._react(step, ranks, result, failure, drops_batch=False)
        if suspect and handler.fixes == fixes:
            handler.tell_of_types(failure.error, suspect)

    @signals_deferred()
    def _check(self, step: Step, ranks: RankGroup, error: BaseException | None, locates: bool) -> CheckResult:
        with self._run.flags_for(step.position.stage):
            check = self._scheduler.bound_check(step, ranks)
            return check(confirms="infinite", failure=error, locates=locates, other_flags=self._scheduler.flags_to_try)

    @signals_deferred()
    def _react(
        self, step: Step, ranks: RankGroup, result: CheckResult, failure: FailedStep | None, drops_batch: bool
    ) -> None:
        if result.divergence:
            self._scheduler.add_check(step, result.divergence.check)
            self._scheduler.conclude(step, ranks, result.divergence, failure, drops_batch)
