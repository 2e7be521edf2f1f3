"""What is watched beside the steps of a run: the optimizers, the scaler, 16-bit state and the metrics of an epoch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from .._flags.autocast import HALF_DTYPES
from .._locate.scopes import WorkCount
from .._replay.current import in_shadow
from .._replay.step import Step
from .._strict.modules import is_metric
from .._utils.distributed import RankGroup
from .._utils.errors import PrecisionDivergenceError, log
from .lost_updates import LOOKS, LostUpdates, named_tensors
from .run import PrecisionRun
from .scheduler import CheckScheduler
from .stalled_sums import SAMPLED_AFTER, StalledSums
from .updates import UpdateChecks

_T = TypeVar("_T")
_POLL_SCALE_EVERY = 16
_COLLAPSE = 2**-3


class BesideSteps:
    """The monitors of optimizer updates, the loss scale, 16-bit state and epoch metrics.

    An adapter calls the methods on every rank. ``describe(stage, **fields)`` returns a :class:`Step` of its framework.
    """

    def __init__(self, run: PrecisionRun, scheduler: CheckScheduler) -> None:
        self._run = run
        self._scheduler = scheduler
        self._updates: dict[int, UpdateChecks] = {}
        self._lost: LostUpdates | None = LostUpdates()
        self._count = -1
        self._last_number = -1
        self._scale = 0.0
        self._sums: dict[str, StalledSums] | None = {}
        self._batches: dict[str, int] = {}
        self._metrics_round: dict[str, bool] = {}
        self.callbacks: Sequence[object] = ()
        """The Trainer's callbacks, which may keep moving averages of the weights."""

    def before_update(
        self, optimizer: Any, optimizers: Any, scaler: Any, number: int, describe: Callable[..., Step]
    ) -> None:
        """Run the monitors that are due before an optimizer's step. Call it when the gradients are ready."""
        run = self._run
        if number != self._last_number:
            self._count = self._count + 1
            self._last_number = number
            if self._count in LOOKS:
                self._look_for_lost_updates(optimizers, number)
            if scaler is not None and self._count % _POLL_SCALE_EVERY == 0:
                self._poll(scaler)
        if id(optimizer) not in self._updates:
            self._updates[id(optimizer)] = UpdateChecks(optimizer, self._scheduler)
        if not (checks := self._updates[id(optimizer)]).is_needed or in_shadow():
            return
        if self._rounds_in("optimizer") and not (run.is_strict("train") or run.context.casts_weights):
            try:
                checks.before_update(optimizer, number, describe)
            except (Warning, PrecisionDivergenceError):
                raise
            except Exception as error:  # Lightning takes any object with a `step` for an optimizer.
                log.debug("An optimizer could not be checked.", exc_info=error)
                checks.is_needed = False
                run.saved.add_unchecked(f"the update of {type(optimizer).__name__}")

    def _rounds_in(self, stage: str) -> bool:
        """Return whether a stage runs under TF32, with the shadow on."""
        return self._run.any_tf32 and self._run.is_fast(stage) and not self._run.why_no_shadow()

    def _look_for_lost_updates(self, optimizers: Any, number: int) -> None:
        if (lost := self._lost) is None or not self._run.options.shadow or self._run.context.cannot_replay:
            return
        roots = self._run.context.modules
        owners: dict[str, object] = {str(index) * (len(roots) > 1): root for index, root in enumerate(roots)}
        tensors = _or_none(lambda: named_tensors(owners | {type(one).__name__: one for one in self.callbacks})) or {}
        if any(tensor.dtype in HALF_DTYPES for tensor in tensors.values()):
            message = _or_none(lambda: lost.look(tensors, optimizers, self._count, number))
            if self._scheduler.tell_of_loss(message, number, self._ranks_at(f"update/{number}")):
                self._lost = None

    def _ranks_at(self, place: str) -> RankGroup:
        """Return all ranks if they all reach ``place``, or else this rank alone.

        A rank without batches never arrives.
        """
        ranks = self._run.context.ranks
        return ranks if ranks.try_barrier(place, patient=True) else ranks.local()

    def _poll(self, scaler: Any) -> None:
        """Request a check if the loss scale has fallen more than 8 times since the last poll.

        A scale that falls fast may be finding its level, or collapsing. A check tells which.
        """
        if scaler.is_enabled() and self._run.options.shadow:
            before = self._scale
            self._scale = scaler.get_scale()
            if self._scale < _COLLAPSE * before:
                self._scheduler.doubt_training()

    def after_batch(self, stage: str, index: int) -> None:
        """Count a batch, and sample the 16-bit running sums if that is due."""
        self._batches[stage] = index + 1
        if index + 1 in SAMPLED_AFTER and self._sums is not None and self._run.options.shadow:
            if index + 1 == SAMPLED_AFTER[0]:
                self._sums[stage] = StalledSums(self._run.context.modules)
            if stage in self._sums:
                _or_none(self._sums[stage].note)

    def before_epoch_end(self, stage: str, number: int, was_checked: bool, describe: Callable[..., Step]) -> None:
        """Share any cure between the ranks, look for stalled sums, and check the metrics' ``compute``.

        Call it while the metrics still hold the epoch's state.
        """
        if self._run.can_cure and self._run.context.ranks.is_distributed:
            self._share_cures(stage, number, describe)
        sums = self._sums.pop(stage, None) if self._sums else None
        if stage == "train":
            was_checked = self._scheduler.is_validation_due("train metrics", number, is_last=False)
        checks_metrics = was_checked and self._has_metrics_to_check(stage)
        if not (checks_metrics or (sums and sums.has_samples)):
            return
        ranks = self._ranks_at(f"end of {stage}/{number}")
        message = _or_none(lambda: sums.look(self._batches[stage], stage, number)) if sums else None
        if self._scheduler.tell_of_loss(message, number, ranks):
            self._sums = None
        if checks_metrics:
            self._check_metrics(stage, ranks, describe)

    def _share_cures(self, stage: str, number: int, describe: Callable[..., Step]) -> None:
        """Have all ranks adopt a cure that only one has needed, so that the next checkpoint holds it."""
        if (ranks := self._ranks_at(f"cures of {stage}/{number}")).is_distributed:
            step = describe(stage, function=_nothing, args=(), kwargs={}, compares="metrics")
            self._scheduler.share_divergence(step, ranks)

    def _has_metrics_to_check(self, stage: str) -> bool:
        modules = (module for root in self._run.context.modules for module in root.modules())
        rounds = self._rounds_in("epoch_end") and not self._run.is_strict(stage)
        return rounds and self._metrics_round.get(stage, True) and any(map(is_metric, modules))

    def _check_metrics(self, stage: str, ranks: RankGroup, describe: Callable[..., Step]) -> None:
        step = describe(stage, function=_nothing, args=(), kwargs={}, stream=f"{stage} metrics")
        call = replace(step.call, compares="metrics", needs_grad=False)
        position = replace(step.position, has_next=False, is_final=True)
        step = replace(step, call=call, position=position, precision=replace(step.precision, half=None))
        if stage not in self._metrics_round:
            self._metrics_round[stage] = self._scheduler.has_float32_matmuls(step, WorkCount(), ranks)
        if self._metrics_round[stage]:
            self._scheduler.check(step, ranks)


def _nothing() -> None:
    pass


def _or_none(look: Callable[[], _T]) -> _T | None:
    """Call ``look``, and return None if it raises. An error of the guard's own must not end the run."""
    try:
        return look()
    except Exception as error:
        log.debug("16-bit state could not be examined.", exc_info=error)
        return None
