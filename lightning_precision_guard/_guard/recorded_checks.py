"""Checks steps from their recordings, once their backward pass is over."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from .._recording import trust
from .._recording.playback import Playback
from .._replay.step import Call, Compared, Position, Step
from .._utils.distributed import Aborted
from .checker import Checked, Checker
from .context import RunContext
from .decide import DROPPED
from .failures.loss_watch import LossWatch
from .reaction import Trouble
from .steps import RealStep, StepBuilder


class RecordedChecks:
    """Hands a playback to the checker, and gives the batch of a step that is cured its FP32 gradient."""

    def __init__(self, context: RunContext, steps: StepBuilder, checker: Checker, losses: LossWatch) -> None:
        self._framework = context.framework
        self._writer = context.writer
        self._messenger = context.messenger
        self._steps = steps
        self._checker = checker
        self._losses = losses

    def check(self, playback: Playback, position: Position, compares: Compared, has_other_way: bool = False) -> Checked:
        """Check a recorded step. Call it on every rank that has recorded one.

        The real step has run by now. That way no second graph is kept beside its own, and no pin comes between a
        checkpoint and its recomputation.
        """
        trains = position.stage == "train"
        call = Call(playback, compares=compares, needs_grad=trains, verify=partial(trust.verify, playback))
        # A rank may have nothing to check, as when its step returns None.
        barrier = f"recorded/{position.barrier or position.number}/{position.part}"
        step = self._steps.build(RealStep(call, replace(position, barrier=barrier), playback.autocast_dtype))
        step = self._steps.with_hooks_and_casts(step, None) if self._checker.replays_hooks_and_casts else step
        can_recompute = self._is_whole_gradient(position)
        trouble = Trouble(has_gradients=trains and not (can_recompute or self._framework.has_engine))
        checked = self._checker.check(step, has_other_way=has_other_way, trouble=trouble)
        if checked in (Checked.COMPARED, Checked.CURED):
            self._name_gaps(playback)
        if checked is Checked.CURED and trains:
            self._losses.replace_gradients(self._fp32_gradient(step) if can_recompute else {})
        return checked

    def _is_whole_gradient(self, position: Position) -> bool:
        """Return whether the weights' gradients come from this backward pass alone, and are not scaled."""
        framework = self._framework
        is_first = position.starts == "step" and position.part == 0
        return (
            is_first
            and framework.ranks.world_size == 1
            and not (framework.scaler() or framework.has_engine or framework.sharded)
        )

    def _fp32_gradient(self, step: Step) -> dict[int, Tensor]:
        """Return what a step's backward pass would have given in FP32, or nothing if that cannot be computed."""
        try:
            gradient = self._checker.fp32_gradient(step)
        except Aborted as aborted:
            self._messenger.info(f"the batch could not be computed with the cure: {aborted.reason}. {DROPPED}")
            return {}
        return {key: part / self._framework.accumulated_batches() for key, part in gradient.items()}

    def _name_gaps(self, playback: Playback) -> None:
        for place in dict.fromkeys(gap.place for gap in playback.gaps):
            text = f"what is computed for {place} where a recording cannot see it"
            if self._writer.add_unchecked(text):
                self._messenger.info(f"{text} is not checked. The code after it is.")
