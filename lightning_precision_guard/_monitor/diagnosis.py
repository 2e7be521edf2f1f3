"""Finds out whether precision is why a real step raised, or gave a loss that is not finite."""

from enum import Enum, auto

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
    """It is not finite in FP32 either."""
    UNKNOWN = auto()
    """The step cannot be replayed, or its replay does not fail."""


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
        lacks_shards = bool(step.sharded) and not ranks.is_distributed
        return not (self._run.context.cannot_replay or step.cannot_replay or lacks_shards)

    def of_loss(self, step: Step, ranks: RankGroup, may_drop: bool) -> Cause:
        """Diagnose a loss that is not finite. ``may_drop`` says that the caller can leave its batch out."""
        if not self._can_replay(step, ranks):
            return Cause.UNKNOWN
        return self._diagnose(step, ranks, None, may_drop)

    def of_exception(self, step: Step, failure: FailedStep, ranks: RankGroup | None = None) -> None:
        """Diagnose a step that raised. This rank does it alone, unless it is given ``ranks``."""
        handler = self._scheduler.handler
        self._last_error = failure.error
        fixes = handler.fixes
        suspect = handler.fix_to_blame(failure.error)
        if not (suspect and failure.obstacle is not None):
            self._diagnose(step, ranks or self._run.context.ranks.local(), failure, may_drop=False)
        if suspect and handler.fixes == fixes:
            handler.tell_of_types(failure.error, suspect)

    @signals_deferred()
    def _diagnose(self, step: Step, ranks: RankGroup, failure: FailedStep | None, may_drop: bool) -> Cause:
        scheduler = self._scheduler
        raised = failure.error if failure else None
        try:
            with self._run.flags_for(step.stage):
                check = scheduler.bound_check(step, ranks)
                result = check(confirms="infinite", failure=raised, other_flags=scheduler.flags_to_try)
        except Exception as error:
            log.debug("A failed step could not be explained.", exc_info=error)
            fails_in_fp32 = isinstance(error, Aborted) and not error.is_harmless
            return Cause.OTHER if fails_in_fp32 else Cause.UNKNOWN
        if result.divergence is None:
            is_finite_in_fp32 = result.check is not None and result.check.loss_error is not None
            return Cause.UNKNOWN if is_finite_in_fp32 else Cause.OTHER
        is_tf32 = result.divergence.is_cured_by_flags
        drops_batch = may_drop and (is_tf32 or self._run.options.pins_or_falls_back)
        scheduler.add_check(step, result.divergence.check)
        scheduler.conclude(step, ranks, result.divergence, failure, drops_batch)
        return Cause.TF32 if is_tf32 else Cause.PRECISION
