"""The gradient of a replay under FSDP, of which each rank holds only its shards."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ..._utils.patching import patch
from ..._utils.torch_private import local_shard
from ..gradients import Backward, Gradient
from ..thread_state import unwatched
from .twins import Twins


class ShardedBackward(Backward):
    """The runner of real backward passes, in which FSDP's hooks leave the ranks' mean gradient on the twins."""

    def __init__(self, twins: Twins, *args: Any) -> None:
        super().__init__(*args)
        self._twins = twins
        self._weights = dict(twins.of_weights)
        """The tensors that get a gradient, by the id of the real weight."""

    def _differentiate(self, engine: Callable[..., Any], arguments: tuple[Any, ...], leaves: list[Any]) -> None:
        for leaf in leaves:
            if id(leaf) in self._keys:  # A weight that FSDP does not shard has a twin too, from the journal.
                self._weights[self._keys[id(leaf)]] = leaf
            elif isinstance(leaf, Tensor):
                self._before_write(leaf)
        factor = self._factor if self.depth == 1 else None
        with ExitStack() as undo:
            for owner, name, value in self._twins.reduction_switches if self.depth == 1 else ():
                patch(undo, owner, name, value)
            if factor is not None:
                self._scale_gradients(factor)
                undo.callback(self._scale_gradients, 1 / factor)
            engine(*arguments, allow_unreachable=True, accumulate_grad=True)
        self.ran = True
        for key, weight in self._weights.items():  # The step may go on to clear them.
            # A shard without entries has no say in the norms, and some of torch's reductions refuse it.
            if weight.grad is not None and local_shard(weight.grad).numel():
                self._gradient[key] = weight.grad

    def _scale_gradients(self, factor: Tensor) -> None:
        """Multiply the gradients by a factor. They are kept unscaled between passes, as the step may clip them."""
        with unwatched():
            for weight in self._weights.values():
                if weight.grad is not None:
                    local_shard(weight.grad).mul_(factor.to(weight.grad.device))

    def gradient(self) -> tuple[Gradient, Tensor]:
        gradient, size = super().gradient()
        # A small part is a view, which would keep the gradient of its whole module alive.
        return {key: part if hasattr(part, "is_folded") else part.clone() for key, part in gradient.items()}, size
