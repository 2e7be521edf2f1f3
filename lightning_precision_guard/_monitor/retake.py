"""Runs a step again that raised because of precision, once the cure is in force."""

import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import torch

from .._replay.step import Step
from .._strict.region import call_strictly
from .._utils.errors import log
from .._utils.patching import assign, replace_all
from .._utils.torch_private import BEFORE_DDP_FORWARD, collectives_started
from .carried_state import CarriedState
from .diagnosis import Diagnosis
from .handler import FailedStep
from .run import PrecisionRun
from .scheduler import CheckScheduler
from .step_start import ModelParts, RealStep, StepStart

_T = TypeVar("_T")
_HAS_UPDATED = "it had already begun a backward pass or an optimizer's step, which must not happen twice"
_HAS_OVERWRITTEN = "it had already overwritten its batch"
_HAS_COMMUNICATED = "it had already communicated with the other ranks, which have gone on"


class Retakes:
    """Runs the real steps of a run that cures its divergences, and retries one that a cure can save."""

    def __init__(self, run: PrecisionRun, scheduler: CheckScheduler, diagnosis: Diagnosis) -> None:
        self._run = run
        self._scheduler = scheduler
        self._diagnosis = diagnosis
        self._traffic = _Traffic(run.manager.undo) if run.context.ranks.is_distributed else None
        self.updates = 0
        """The number of backward passes and optimizer steps so far."""
        self.carried_state = CarriedState(())
        """The model's carried state as it was after the latest check."""
        self._parts = ModelParts(())
        self._listed_at = scheduler.latest
        self._writes_batches = False

    def take(self, attempt: Callable[[], _T], arguments: Any, real_step: RealStep) -> _T:
        """Call ``attempt``, and once more if it raises and a cure is found. Otherwise its first exception stands."""
        context = self._run.context
        updates = self.updates
        traffic = self._traffic
        try:
            if self._parts.roots != context.modules or self._listed_at is not self._scheduler.latest:
                self._list_parts()
            real_step.start = StepStart(context.device, self._parts, arguments, self._writes_batches)
        except Exception as error:  # Such as a lack of memory for the copies, which must not end the run.
            log.debug("The start of a step could not be noted.", exc_info=error)
        if (start := real_step.start) is None:
            return attempt()
        collectives = traffic.own_collectives if traffic else 0
        forwards = dict(traffic.forwards) if traffic else {}
        try:
            result = call_strictly(attempt, (), {}) if self._scheduler.handler.awaits_fallback else attempt()
        except Exception as error:
            failure = error
        else:
            self._writes_batches = self._writes_batches or bool(start.written)
            return result
        if not self._diagnosis.may_explain(step := real_step.describe(), failure):
            raise failure
        obstacle = _HAS_UPDATED if self.updates != updates else _HAS_OVERWRITTEN if start.has_lost_arguments else None
        end = StepStart(context.device, self._parts, arguments, self._writes_batches)
        start.restore()
        if self._cure(failure, step, obstacle, bool(traffic and traffic.own_collectives != collectives)):
            traceback.clear_frames(failure.__traceback__)  # The frames keep the activations alive.
            with ExitStack() as undo:
                if traffic:
                    assign(undo, traffic, "repeats", traffic.forwards - Counter(forwards))
                try:
                    return call_strictly(attempt, (), {}) if self._scheduler.handler.awaits_fallback else attempt()
                except Exception as error:
                    log.debug("The step raised again.", exc_info=error)
            with suppress(Warning):  # Nothing may replace the user's exception.
                self._run.context.warn_once("retake", "the step raised again with the fix in force.")
        end.restore()
        raise failure

    def _list_parts(self) -> None:
        """List the model's parts anew. This follows each check, since a model may grow."""
        self._parts = ModelParts(self._run.context.modules)
        self._listed_at = self._scheduler.latest
        self.carried_state = CarriedState(self._parts.modules)

    def _cure(self, failure: Exception, step: Step, obstacle: str | None, has_communicated: bool) -> bool:
        """Diagnose a step that raised, and return whether a fix was put in force, so that it can be taken again.

        Ranks that have failed at the same place decide together.
        """
        ranks = self._run.context.ranks
        handler = self._scheduler.handler
        place = (
            f"failure/{step.position.stream}/{step.position.number}/{bool(obstacle)}/{collectives_started()}"
            if self._traffic
            else ""
        )
        is_joint = ranks.try_barrier(place)
        if has_communicated and not is_joint:
            obstacle = obstacle or _HAS_COMMUNICATED
        fixes = handler.fixes
        self._diagnosis.of_exception(step, FailedStep(failure, obstacle), ranks if is_joint else None)
        return handler.fixes > fixes


class _Traffic:
    """Tells the collectives of a step from those that DDP makes before it, and keeps DDP from repeating its own."""

    def __init__(self, undo: ExitStack) -> None:
        self.forwards, self.repeats = Counter[int](), Counter[int]()
        """For each DDP module, the forward passes that it has begun, and those of them that a retake begins again."""
        self._by_ddp = 0
        undo.callback(replace_all([(*BEFORE_DDP_FORWARD, self._counting)]))

    @property
    def own_collectives(self) -> int:
        return collectives_started() - self._by_ddp

    def _counting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable
        def before_forward(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.repeats[id(ddp)] > 0:
                self.repeats[id(ddp)] -= 1
                ddp.require_forward_param_sync = False
            self.forwards[id(ddp)] += 1
            before = collectives_started()
            result = original(ddp, *args, **kwargs)
            self._by_ddp += collectives_started() - before
            return result

        return before_forward
