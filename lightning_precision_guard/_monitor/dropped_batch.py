"""Keeps a batch whose loss is not finite away from the weights and the buffers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.torch_private import after_backward, graph_nodes

_LARGEST_BUFFER = 2**18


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
        """The weights inside a reentrant checkpoint get their gradients from a graph that does not exist yet."""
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


class SavedBuffers:
    """Copies of small buffers, such as BatchNorm's statistics, which one NaN in a forward pass would spoil for good."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._copies: list[tuple[nn.Module, str, Tensor]] = []
        for module in modules:
            for name, buffer in module.named_buffers(recurse=False):
                is_plain = type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.is_meta
                if is_plain and buffer.is_floating_point() and buffer.numel() <= _LARGEST_BUFFER:
                    self._copies.append((module, name, buffer.detach().clone()))

    def repair(self, undo: ExitStack) -> None:
        """Give each element that is no longer finite its saved value, until ``undo`` closes."""
        for buffer, saved in self._spoiled():
            # Through `data`, so that a graph which has saved the buffer does not take it for overwritten.
            elements = buffer.data
            undo.callback(elements.copy_, elements.clone())
            elements.copy_(torch.where(elements.isfinite(), elements, saved.to(elements)))

    def _spoiled(self) -> Iterator[tuple[Tensor, Tensor]]:
        for module, name, saved in self._copies:
            buffer = getattr(module, name, None)
            is_comparable = isinstance(buffer, Tensor) and buffer.shape == saved.shape and not buffer.is_inference()
            if is_comparable and buffer is not None and (saved.isfinite().to(buffer.device) & ~buffer.isfinite()).any():
                yield buffer, saved
