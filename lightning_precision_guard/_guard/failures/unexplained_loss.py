"""Reacts to a training loss that is not finite, where no replay can show whether precision is the cause."""

from contextlib import suppress

from ..._utils.distributed import Aborted, RankGroup
from ..context import RunContext
from ..decide import DROPPED, WITHDRAWN
from ..precision import RunPrecision
from ..tally import Tally


class UnexplainedLoss:
    """Warns of the dropped batch, and withdraws the policy's TF32, since the guard answers for that."""

    def __init__(self, context: RunContext, precision: RunPrecision, tally: Tally) -> None:
        self._all_ranks = context.framework.ranks
        self._messenger = context.messenger
        self._precision = precision
        self._tally = tally
        self._unshared: str | None = None
        """The warning that this rank has yet to pass to the others."""

    def react(self, kind: str, step: int, reason: str) -> None:
        """React on this rank. ``kind`` is "loss" or "gradient", and ``reason`` says why the cause is not known."""
        ranks = self._all_ranks
        where = f"at step {step} on rank {ranks.rank}" if ranks.world_size > 1 else f"at step {step}"
        text = f"the {kind} {where} is not finite. Precision may be the cause, but {reason}. {DROPPED}"
        self._tally.coverage.has_unexplained_loss = True
        if ranks.is_distributed:
            self._unshared = self._unshared or text
            if self._precision.flags_after_withdrawal:
                self._precision.withdraw_tf32_alone()
        else:
            self._withdraw_and_warn(text, step)
        self._tally.publish()

    def share(self, step: int, ranks: RankGroup) -> None:
        """Have all ranks follow one that has reacted alone. Call it on every rank."""
        if not (ranks.is_distributed and self._precision.can_cure):
            return
        with suppress(Aborted):
            if text := next(filter(None, ranks.all_gather("unexplained loss", self._unshared)), None):
                self._unshared = None
                self._tally.coverage.has_unexplained_loss = True
                self._withdraw_and_warn(text, step)
                self._tally.publish()

    def _withdraw_and_warn(self, text: str, step: int) -> None:
        if self._precision.flags_after_withdrawal:
            self._precision.withdraw_tf32(step)
            text += f" To be safe, {WITHDRAWN}"
        self._messenger.warn_once("unexplained loss", text)
