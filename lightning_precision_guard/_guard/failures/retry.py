"""Runs a step again that raised because of precision, once the cure is in force."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

from ..._strict.region import call_strictly
from ..._utils.errors import log
from ..._utils.torch_private import collectives_started
from ..context import RunContext
from ..reaction import Reactor
from ..steps import RealStep
from ..tally import Tally
from .carried_state import CarriedState
from .ddp_collectives import DdpCollectives
from .diagnosis import Diagnosis
from .repeated_writes import RepeatedWrites
from .step_start import ModelParts, StepStart

_T = TypeVar("_T")
_HAS_UPDATED = "it had already begun a backward pass or an optimizer's step, which must not happen twice"
_HAS_OVERWRITTEN = "it had already overwritten its batch"
_HAS_COMMUNICATED = "it had already communicated with the other ranks, which have gone on"


class Retries:
    """Runs the real steps of a run that cures its divergences, and retries one that a cure can save."""

    def __init__(
        self, context: RunContext, diagnosis: Diagnosis, reactor: Reactor, tally: Tally, undo: ExitStack
    ) -> None:
        self._framework = context.framework
        self._messenger = context.messenger
        self._diagnosis = diagnosis
        self._reactor = reactor
        self._tally = tally
        follows_ddp = context.options.may_cure and context.framework.ranks.is_distributed
        self._ddp = DdpCollectives(undo) if follows_ddp else None
        self._parts = ModelParts(())
        self._check_when_listed = tally.latest_check
        self._steps_write_batches = False
        self.updates = 0
        """The number of backward passes and optimizer steps so far."""
        self.carried_state = CarriedState(())
        """The model's carried state as it was after the latest check."""

    def run(self, attempt: Callable[[], _T], step: RealStep) -> _T:
        """Call ``attempt``, and once more if it raises and a cure is found. Otherwise its first exception stands."""
        arguments = (step.call.args, step.call.kwargs)
        try:
            if self._parts.roots != self._framework.modules or self._check_when_listed is not self._tally.latest_check:
                self._list_parts()
            start = StepStart(self._framework.device, self._parts, arguments, self._steps_write_batches)
        except Exception as error:  # Such as a lack of memory for the copies, which must not end the run.
            log.debug("The start of a step could not be noted.", exc_info=error)
        else:
            step.start = start
        if step.start is None:
            return attempt()

        updates_before = self.updates
        ddp_before = self._ddp.counts() if self._ddp else None
        try:
            result: _T = call_strictly(attempt, (), {}) if self._reactor.awaits_fallback else attempt()
        except Exception as error:
            failure = error
        else:
            self._steps_write_batches = self._steps_write_batches or bool(start.written)
            return result

        if not self._diagnosis.may_explain(step, failure):
            raise failure
        why_no_retry = ""
        if self.updates != updates_before:
            why_no_retry = _HAS_UPDATED
        elif start.has_lost_arguments:
            why_no_retry = _HAS_OVERWRITTEN
        has_communicated = bool(self._ddp and ddp_before and self._ddp.has_step_communicated(ddp_before))
        end = StepStart(self._framework.device, self._parts, arguments, self._steps_write_batches)
        start.restore()
        writes = RepeatedWrites(start.is_argument)
        if self._find_cure(step, failure, why_no_retry, has_communicated, writes):
            traceback.clear_frames(failure.__traceback__)  # The frames keep the activations alive.
            with ExitStack() as undo:
                undo.callback(writes.take_back)
                writes.skip_logged_values(self._framework, undo)
                if self._ddp and ddp_before:
                    self._ddp.skip_repeated_broadcasts(ddp_before, undo)
                try:
                    result = call_strictly(attempt, (), {}) if self._reactor.awaits_fallback else attempt()
                except Exception as error:
                    log.debug("The step raised again.", exc_info=error)
                else:
                    return result
            with suppress(Warning):  # Nothing may replace the user's exception.
                self._messenger.warn_once("retry", "the step raised again with the fix in force.")
        end.restore()
        raise failure

    def _list_parts(self) -> None:
        """List the model's parts anew. This follows each check, since a model may grow."""
        self._parts = ModelParts(self._framework.modules)
        self._check_when_listed = self._tally.latest_check
        self.carried_state = CarriedState(self._parts.modules)

    def _find_cure(
        self, step: RealStep, failure: Exception, why_no_retry: str, has_communicated: bool, writes: RepeatedWrites
    ) -> bool:
        """Diagnose a step that raised, and return whether a cure was put in force, so that it can be taken again.

        Ranks that have failed at the same place decide together. ``writes`` is shown what the attempt has written.
        """
        ranks = self._framework.ranks
        if ranks.is_distributed:
            position = step.position
            place = f"failure/{position.stream}/{position.number}/{bool(why_no_retry)}/{collectives_started()}"
            if not ranks.try_barrier(place):
                ranks = ranks.local()
                if has_communicated and not why_no_retry:
                    why_no_retry = _HAS_COMMUNICATED
        if not why_no_retry:
            self._diagnosis.repeat_failure(step, ranks, writes)
        return self._diagnosis.of_exception(step, failure, why_no_retry, ranks)
