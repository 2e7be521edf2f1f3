"""Convolutions as cuDNN computes them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .rounding import Rounding

_CHANNELS_LAST = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}


def is_native_depthwise(inputs: Tensor, weight: Tensor, transposed: bool, groups: int) -> bool:
    """Return whether torch would use its own depthwise kernel, which has no TF32."""
    depthwise = groups > 1 and not transposed and weight.shape[1:2] == (1,)
    return depthwise and not (_looks_channels_last(inputs) or _looks_channels_last(weight))


def _looks_channels_last(tensor: Tensor) -> bool:
    """Return whether torch would guess from the strides that a tensor is channels-last.

    That guess accepts slices, and takes an ambiguous tensor for contiguous.
    """
    order = _CHANNELS_LAST.get(tensor.dim())
    if order is None or tensor.stride(1) == 0 or tensor.numel() == 0:
        return False
    extent = tensor.stride(1)
    for dim in order:
        if tensor.stride(dim) < extent or (dim == 0 and extent == tensor.stride(1)):
            return False
        extent = tensor.stride(dim) * tensor.size(dim)
    return True


def backward(
    kernel: Callable[..., Any], tf32: Rounding, gradient: Tensor, inputs: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Compute the gradients of a convolution's input, weight and bias, with TF32 operands for the first two."""
    *settings, (for_inputs, for_weight, for_bias) = rest
    inputs_gradient = weight_gradient = bias_gradient = None
    if for_inputs or for_weight:
        rounded_gradient = tf32(gradient)
        # The inputs are an operand only of the weight's gradient, and the weight only of theirs.
        inputs = tf32(inputs) if for_weight else inputs
        weight = tf32(weight) if for_inputs else weight
        wanted = [for_inputs, for_weight, False]
        inputs_gradient, weight_gradient, _ = kernel(rounded_gradient, inputs, weight, *settings, wanted)
    if for_bias:
        # The bias gradient is a plain sum, so its operand is not rounded.
        bias_gradient = torch.sum(gradient, (0, *range(2, gradient.dim())))
    return inputs_gradient, weight_gradient, bias_gradient
