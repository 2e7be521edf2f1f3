"""The gradient of a replay under FSDP, of which each rank holds only its shards."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ..._utils.patching import assign
from ..._utils.torch_private import TENSOR_HOOKS, local_shard
from ..gradients import Backward, Gradient, comparable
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
            if isinstance(leaf, Tensor) and id(leaf) not in self._twins.ids:
                self._set_gradient_aside(leaf)
        factor = self._factor if self.depth == 1 else None
        with ExitStack() as undo:
            for owner, name in self._twins.reduction_switches if self.depth == 1 else ():
                assign(undo, owner, name, True)
            if factor is not None:
                self._scale_gradients(factor)
                undo.callback(self._scale_gradients, 1 / factor)
            engine(*arguments, allow_unreachable=True, accumulate_grad=True)
        self.ran = True

    def _set_gradient_aside(self, leaf: Tensor) -> None:
        """Prepare a leaf that FSDP does not shard. The journal puts its gradient and its hooks back."""
        self._before_write(leaf)
        key = self._keys.get(id(leaf))
        if key is not None and key not in self._weights:
            self._weights[key] = leaf
            leaf.grad = None
            if TENSOR_HOOKS["_post_accumulate_grad_hooks"].__get__(leaf):  # Such a hook may step an optimizer.
                TENSOR_HOOKS["_post_accumulate_grad_hooks"].__set__(leaf, {})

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

    def _take(self) -> Gradient:
        gradient = {key: comparable(weight.grad) for key, weight in self._weights.items() if weight.grad is not None}
        # Without entries a shard has no say in the norms, and some of torch's reductions refuse it.
        return {key: part for key, part in gradient.items() if part.numel()}
