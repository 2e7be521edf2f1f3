"""What a probe is, and what it may use."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ..._utils.distributed import RankGroup
from ..._utils.errors import log
from ..cadence import Cadence
from ..checker import Checker
from ..context import RunContext
from ..precision import RunPrecision
from ..reaction import Reactor
from ..steps import StepBuilder
from ..tally import Tally

_T = TypeVar("_T")


@dataclass(frozen=True)
class ProbeTools:
    """The parts of a run that probes use."""

    context: RunContext
    precision: RunPrecision
    steps: StepBuilder
    cadence: Cadence
    checker: Checker
    reactor: Reactor
    tally: Tally


class Probe:
    """Watches something that no single step shows. A subclass overrides the events that it needs.

    The run calls each event on every rank that gets there.
    """

    next_update: float = math.inf
    """The ``count`` from which :meth:`before_update` is called, so that a probe that waits costs a step nothing."""

    def __init__(self, tools: ProbeTools) -> None:
        self._framework = tools.context.framework

    def before_update(self, optimizer: Any, number: int, count: int) -> None:
        """Act before an optimizer's step, when its gradients are ready.

        Args:
            optimizer: The optimizer.
            number: The number of the training step.
            count: The number of this run's earlier steps that had an update.
        """

    def after_batch(self, stage: str, index: int) -> None:
        """Act after a batch of a run that has 16-bit weights or autocast."""

    def before_epoch_end(self, stage: str, number: int) -> None:
        """Act at the end of a loader, while the metrics still hold its state."""

    def _ranks_at(self, place: str) -> RankGroup:
        """Wait at a barrier named ``place``, and return the group of all ranks, or of this one if some do not come.

        A rank that has no batches never gets to the barrier.
        """
        ranks = self._framework.ranks
        return ranks if ranks.try_barrier(place, patient=True) else ranks.local()


def result_or_none(look: Callable[[], _T]) -> _T | None:
    """Call ``look``, and return None if it raises. An error of the guard's own must not end the run."""
    try:
        return look()
    except Exception as error:
        log.debug("16-bit state could not be examined.", exc_info=error)
        return None
