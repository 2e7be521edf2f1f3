"""The gradient of a replay, and its distance from the reference's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._autocast import no_autocast
from .._patches import assign
from .._torch_private import norms, subtract_from, tree_leaves

Gradient = dict[int, Tensor]
"""By the id of the real weight."""

# Above this size each gradient is compared and freed as it arrives, so that two whole gradients never coexist.
_STREAM_ABOVE = 2**18
_WORTH_A_HOOK = 2**10


class Backward:
    """Runs one replay's backward passes. They reach only the copied weights.

    Args:
        weights: The copies, by the id of their original.
        reference: The gradient to measure the distance from, or None to keep this one.
        scale: Applies the run's loss scaling.
    """

    def __init__(
        self, weights: dict[int, Tensor], reference: Gradient | None, scale: Callable[[Tensor], Tensor] | None
    ) -> None:
        self._weights, self._reference, self._scale = weights, reference, scale
        self._distances: dict[int, Tensor] = {}
        self._scaled = False
        self.ran = False
        self.done_by_step: list[Tensor] = []

    def watch_direct_calls(self, undo: ExitStack) -> None:
        """Reentrant checkpoints and ``loss.backward()`` in a step write to the ``grad`` of every leaf in reach."""
        real_backward, set_aside = torch.autograd.backward, {id(weight) for weight in self._weights.values()}

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            roots = [root for root in tree_leaves(tensors) if isinstance(root, Tensor)]
            for node in _nodes(roots):
                leaf = getattr(node, "variable", None)
                if leaf is not None and id(leaf) not in set_aside:
                    set_aside.add(id(leaf))
                    assign(undo, leaf, "grad", None)
            self.done_by_step += roots
            real_backward(tensors, *args, **kwargs)

        self._real_backward = real_backward
        assign(undo, torch.autograd, "backward", backward)

    def run(self, loss: Tensor, *, last: bool, retain_graph: bool = False) -> None:
        weights = {key: weight for key, weight in self._weights.items() if weight.requires_grad}
        if any(loss is root for root in self.done_by_step) or not (loss.requires_grad and weights):
            self.ran = self.ran or bool(self.done_by_step)
            return
        with no_autocast(), ExitStack() as undo:
            if self._scale:
                loss, self._scaled = self._scale(loss), True
            if any("Checkpoint" in type(node).__name__ for node in _nodes([loss])):  # It refuses `inputs`.
                torch.autograd.backward(loss, retain_graph=retain_graph)
            else:
                if last and self._reference and sum(map(Tensor.numel, weights.values())) > _STREAM_ABOVE:
                    for key, weight in weights.items():
                        if weight.numel() >= _WORTH_A_HOOK:
                            undo.enter_context(weight.register_post_accumulate_grad_hook(partial(self._compare, key)))
                self._real_backward(loss, inputs=list(weights.values()), retain_graph=retain_graph)
        self.ran = True

    def gradient(self) -> Gradient:
        return {key: self._take(weight) for key, weight in self._weights.items() if weight.grad is not None}

    def distance(self) -> Tensor:
        reference, own = self._reference or {}, self.gradient()
        if shared := [key for key in own if key in reference]:
            subtract_from([own[key] for key in shared], [reference[key] for key in shared])
        missing = [tensor for key, tensor in reference.items() if key not in own and key not in self._distances]
        return norm([*own.values(), *missing, *self._distances.values()])

    def _compare(self, key: int, weight: Tensor) -> None:
        if self._reference and key in self._reference and weight.grad is not None:
            self._distances[key] = torch.linalg.vector_norm(self._take(weight).sub_(self._reference[key]))

    def _take(self, weight: Any) -> Tensor:
        gradient, weight.grad = weight.grad.detach(), None
        if gradient.layout != torch.strided:
            gradient = gradient.to_dense()
        if gradient.element_size() < 4:
            gradient = gradient.float()
        return (
            gradient.div_(self._scale(torch.ones((), device=gradient.device)))
            if self._scaled and self._scale
            else gradient
        )


def norm(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(())
    device = tensors[0].device
    return torch.linalg.vector_norm(torch.stack([part.to(device) for part in norms(tensors)]))


def _nodes(roots: list[Tensor]) -> Iterator[Any]:
    pending: list[Any] = [root.grad_fn for root in roots]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [child for child, _ in node.next_functions]
