"""Tells the collectives of a step from those that DDP makes before it, and keeps a retry from repeating DDP's."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from ..._utils.force_eager import eagerly
from ..._utils.patching import assign, replace_all
from ..._utils.torch_private import BEFORE_DDP_FORWARD, collectives_started


class CollectiveCounts(NamedTuple):
    """The counts at one moment."""

    by_steps: int
    """The collectives that DDP has not made itself."""
    forwards: Counter[int]
    """For each DDP module, the forward passes that it has begun."""


class DdpCollectives:
    """Counts what DDP does before each forward pass, until ``undo`` closes.

    DDP broadcasts its buffers there. A rank that made that broadcast twice would wait for ever for the others.
    """

    def __init__(self, undo: ExitStack) -> None:
        self._forwards = Counter[int]()
        self._repeated_forwards = Counter[int]()
        self._by_ddp = 0
        undo.callback(replace_all([(*BEFORE_DDP_FORWARD, self._counting)]))

    def counts(self) -> CollectiveCounts:
        return CollectiveCounts(collectives_started() - self._by_ddp, self._forwards.copy())

    def has_step_communicated(self, before: CollectiveCounts) -> bool:
        """Return whether any code but DDP's has started a collective since ``before``."""
        return self.counts().by_steps != before.by_steps

    def skip_repeated_broadcasts(self, before: CollectiveCounts, undo: ExitStack) -> None:
        """Leave out the broadcast of each forward pass that has been begun since ``before``, when it is begun again."""
        assign(undo, self, "_repeated_forwards", self._forwards - before.forwards)

    def _counting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def before_forward(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._repeated_forwards[id(ddp)] > 0:
                self._repeated_forwards[id(ddp)] -= 1
                ddp.require_forward_param_sync = False
            self._forwards[id(ddp)] += 1
            before = collectives_started()
            result = original(ddp, *args, **kwargs)
            self._by_ddp += collectives_started() - before
            return result

        return eagerly(before_forward)
