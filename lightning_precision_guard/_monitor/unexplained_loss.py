"""Reacts to a training loss that is not finite, where no replay can show whether precision is the cause."""

from contextlib import suppress

from .._utils.distributed import Aborted, RankGroup
from .handler import DROPPED, WITHDRAWN
from .run import PrecisionRun


class UnexplainedLoss:
    """Warns of the dropped batch, and withdraws the policy's TF32, since the guard answers for that."""

    def __init__(self, run: PrecisionRun) -> None:
        self._run = run
        self._unshared: str | None = None
        """The warning that this rank has yet to pass to the others."""

    def react(self, kind: str, step: int, reason: str) -> None:
        """React on this rank. ``kind`` is "loss" or "gradient", and ``reason`` says why the cause is not known."""
        run = self._run
        ranks = self._run.context.ranks
        where = f"at step {step} on rank {ranks.rank}" if ranks.world_size > 1 else f"at step {step}"
        text = f"the {kind} {where} is not finite. Precision may be the cause, but {reason}. {DROPPED}"
        if not ranks.is_distributed:
            self._withdraw_and_warn(text, step)
            return
        self._unshared = self._unshared or text
        if run.flags_after_withdrawal:
            run.withdraw_tf32_alone()

    def share(self, step: int, ranks: RankGroup) -> bool:
        """Have all ranks follow one that has reacted alone, and return whether one had. Call it on every rank."""
        if not (ranks.is_distributed and self._run.can_cure):
            return False
        with suppress(Aborted):
            if text := next(filter(None, ranks.all_gather("unexplained loss", self._unshared)), None):
                self._unshared = None
                self._withdraw_and_warn(text, step)
                return True
        return False

    def _withdraw_and_warn(self, text: str, step: int) -> None:
        if self._run.flags_after_withdrawal:
            self._run.withdraw_tf32(step)
            text += f" To be safe, {WITHDRAWN}"
        self._run.context.warn_once("unexplained loss", text)
