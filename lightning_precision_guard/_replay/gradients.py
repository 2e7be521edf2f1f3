"""The gradient of a replay, and its distance from the reference's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._flags.autocast import no_autocast
from .._utils.patching import assign
from .._utils.torch_private import local_shard, norms, subtract_from, tree_leaves

Gradient = dict[int, Tensor]
"""By the id of the real weight."""

# Above this size each gradient is compared and freed as it arrives, so that two whole gradients never coexist.
_STREAM_ABOVE = 2**16
_WORTH_A_HOOK = 2**10
_WORTH_THINNING = 2**14
_THINNING = 13  # A prime that divides few layers' sizes, so that the sample covers all rows and columns.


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
        self._left_by_step: Gradient = {}
        self._factor: Tensor | None = None
        self.ran = False
        self._done_by_step: set[Any] = set()

    def watch_direct_calls(self, undo: ExitStack) -> None:
        """Reentrant checkpoints and ``loss.backward()`` in a step write to the ``grad`` of every leaf in reach."""
        real_backward, set_aside = torch.autograd.backward, {id(weight) for weight in self._weights.values()}

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            roots = [root for root in tree_leaves(tensors) if isinstance(root, Tensor)]
            for node in _nodes(roots):
                self._done_by_step.add(node)
                leaf = getattr(node, "variable", None)
                if leaf is not None and id(leaf) not in set_aside:
                    set_aside.add(id(leaf))
                    assign(undo, leaf, "grad", None)
            real_backward(tensors, *args, **kwargs)
            self._hold_on()

        self._real_backward = real_backward
        assign(undo, torch.autograd, "backward", backward)

    def run(self, loss: Tensor, *, last: bool, retain_graph: bool = False) -> None:
        weights = {key: weight for key, weight in self._weights.items() if weight.requires_grad}
        if (last and loss.grad_fn in self._done_by_step) or not (loss.requires_grad and weights):
            self.ran = self.ran or bool(self._done_by_step)
            return
        with no_autocast(), ExitStack() as undo:
            if self._scale:
                loss, self._factor = self._scale(loss), self._scale(torch.ones((), device=loss.device))
                self._multiply_gradients(self._factor)
            if any("Checkpoint" in type(node).__name__ for node in _nodes([loss])):  # It refuses `inputs`.
                torch.autograd.backward(loss, retain_graph=retain_graph)
            else:
                if last and self._reference and sum(map(Tensor.numel, weights.values())) > _STREAM_ABOVE:
                    for key, weight in weights.items():
                        if weight.numel() >= _WORTH_A_HOOK:
                            undo.enter_context(weight.register_post_accumulate_grad_hook(partial(self._compare, key)))
                self._real_backward(loss, inputs=list(weights.values()), retain_graph=retain_graph)
        self.ran = True
        if not last:
            if self._factor is not None:  # The step may clip them, which has to come out as in the unscaled replay.
                self._multiply_gradients(1 / self._factor)
                self._factor = None
            self._hold_on()

    def _multiply_gradients(self, factor: Tensor) -> None:
        for weight in self._weights.values():
            if weight.grad is not None:
                weight.grad.detach().mul_(factor.to(weight.device))

    def _hold_on(self) -> None:
        """A step that optimizes by hand may go on to call ``self.zero_grad()``."""
        self._left_by_step.update((key, w.grad) for key, w in self._weights.items() if w.grad is not None)

    def gradient(self) -> Gradient:
        return {key: found for key in self._weights if (found := self._take(key)) is not None}

    def distance(self) -> Tensor:
        reference, own = self._reference or {}, self.gradient()
        missing = [tensor for key, tensor in reference.items() if key not in own and key not in self._distances]
        shared = [key for key in own if key in reference]
        alike = {key: own[key] for key in shared if _are_alike(own[key], reference[key])}
        if alike:
            subtract_from(list(alike.values()), [reference[key] for key in alike])
        own.update({key: _difference(own[key], reference[key]) for key in shared if key not in alike})
        return norm([*own.values(), *missing, *self._distances.values()])

    def _compare(self, key: int, weight: Tensor) -> None:
        if self._reference and key in self._reference and (gradient := self._take(key)) is not None:
            self._distances[key] = torch.linalg.vector_norm(_entries(_difference(gradient, self._reference[key])))

    def _take(self, key: int) -> Tensor | None:
        weight, left = self._weights[key], self._left_by_step.pop(key, None)
        gradient = left if weight.grad is None else weight.grad
        if gradient is None:
            return None
        weight.grad = None
        if gradient.requires_grad:
            gradient = gradient.detach()
        gradient = local_shard(gradient)
        if gradient.layout not in (torch.strided, torch.sparse_coo):
            gradient = gradient.to_dense()
        if gradient.element_size() < 4:
            gradient = gradient.float()
        return gradient if self._factor is None else gradient.div_(self._factor.to(gradient.device))


def subsample(gradient: Gradient) -> None:
    """Keep a sample of each large tensor. Distances from the gradient are then estimates, good to a few percent."""
    for key, tensor in gradient.items():
        if tensor.numel() >= _WORTH_THINNING and not tensor.is_sparse:
            gradient[key] = _sample(tensor)


def _sample(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[::_THINNING] * _THINNING**0.5


def _are_alike(own: Tensor, reference: Tensor) -> bool:
    return own.shape == reference.shape and not (own.is_sparse or reference.is_sparse)


def _difference(own: Tensor, reference: Tensor) -> Tensor:
    if own.is_sparse and reference.is_sparse:
        return own.to(reference.dtype) - reference
    own = own.to_dense()
    return (own if own.shape == reference.shape else _sample(own)).sub_(reference)


def _entries(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def norm(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(())
    device, parts = tensors[0].device, norms(list(map(_entries, tensors)))
    return torch.linalg.vector_norm(torch.stack([part if part.device == device else part.to(device) for part in parts]))


def _nodes(roots: list[Tensor]) -> Iterator[Any]:
    pending: list[Any] = [root.grad_fn for root in roots]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [child for child, _ in node.next_functions]
