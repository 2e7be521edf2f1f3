"""Keeps a batch whose loss is not finite away from the weights."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..._utils.torch_private import after_backward, graph_nodes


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
