"""Keeps a batch whose loss or gradient is not finite away from the weights."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from operator import attrgetter, is_not, itemgetter
from typing import Any

import torch
from torch import Tensor

from ..._utils.torch_private import after_backward, graph_nodes, local_shard, norms

_IS_GIVEN = partial(is_not, None)
_KIND = attrgetter("__class__", "layout", "device")


def mute_backward(loss: Tensor, weights: Sequence[Tensor], undo: ExitStack) -> None:
    """Have the backward pass of ``loss`` give only zeros.

    The pass still runs, since the other ranks wait for its collectives. Gradients of earlier batches are kept.
    """
    if loss.grad_fn is None:
        return
    for node in graph_nodes([loss]):
        if not hasattr(node, "variable"):  # The node of a weight serves later batches too.
            node.register_hook(lambda gradients, _: tuple(map(_zeros_like, gradients)))

    def mute_weights(gradients: object) -> None:
        """Zero the gradients that reach the weights, until this backward pass ends.

        The weights inside a reentrant checkpoint get their gradients from a graph that does not exist yet.
        """
        for weight in weights:
            if weight.requires_grad:
                undo.enter_context(weight.register_hook(_zeros_like))
        after_backward(undo.close)

    loss.grad_fn.register_prehook(mute_weights)


def _zeros_like(gradient: Tensor | None) -> Any:
    return None if gradient is None else torch.zeros_like(gradient)


def zero_gradients(weights: Iterable[Tensor]) -> None:
    """Undo a backward pass that has already run. Zeros, unlike None, suit a gradient scaler and every optimizer."""
    for weight in weights:
        if weight.grad is not None:
            weight.grad.detach().zero_()


def size_of_gradients(optimizer: Any) -> Tensor | None:
    """Return a number that is finite only if all of an optimizer's gradients are, or None if none can be read."""
    # This runs at every step, so it leaves its loops to built-in functions for speed.
    weights = chain.from_iterable(map(itemgetter("params"), getattr(optimizer, "param_groups", ())))
    gradients = list(filter(_IS_GIVEN, map(attrgetter("grad"), weights)))
    if not gradients or (gradients[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    device = gradients[0].device
    if set(map(_KIND, gradients)) == {(Tensor, torch.strided, device)}:
        return torch.stack(norms(gradients)).sum()
    sizes = [torch.linalg.vector_norm(part).to(device) for part in _plain_parts(gradients)]
    return torch.stack(sizes).sum() if sizes else None


def are_gradients_finite(weights: Iterable[Tensor]) -> bool:
    gradients = (weight.grad for weight in weights if weight.grad is not None)
    return all(part.isfinite().all() for part in _plain_parts(gradients))


def _plain_parts(gradients: Iterable[Tensor]) -> list[Tensor]:
    """Return the local, dense entries of some gradients."""
    parts = (part.coalesce().values() if part.is_sparse else part for part in map(local_shard, gradients))
    return [part for part in parts if type(part) is Tensor and part.layout == torch.strided]
