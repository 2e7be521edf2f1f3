"""Rounds float32 operands to the ten mantissa bits of TF32."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.dispatcher import no_dispatch_modes
from .._utils.torch_private import current_backward_id, current_node, sequence_number, version

ROUNDINGS = ("nearest", "truncate")
DTYPES = (torch.float32, torch.complex64)
_NODES = frozenset({"MmBackward0", "AddmmBackward0", "BmmBackward0"})
_WORTH_KEEPING = 2**14

# These are tensors, because torch takes longer to wrap a number than to round a small operand.
with no_dispatch_modes():
    _HALF_UNIT = torch.tensor(2**12, dtype=torch.int32, device="cpu")
    _KEPT_BITS = torch.tensor(-(2**13), dtype=torch.int32, device="cpu")


class Rounding:
    """A callable that rounds a tensor to TF32.

    "nearest" rounds ties away from zero, as in cuBLAS. "truncate" rounds toward zero, as in Triton and on AMD's MI300.
    """

    def __init__(self, name: str) -> None:
        self._to_nearest = name == "nearest"

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.is_conj():
            return self(tensor.conj()).conj()
        # The strides of an operand choose the kernel and the result's memory format, so they are kept.
        result = torch.empty_like(tensor)
        if tensor.is_complex():
            self._write(torch.view_as_real(tensor), torch.view_as_real(result))
        else:
            self._write(tensor, result)
        return result

    def in_place(self, tensor: Tensor) -> Tensor:
        """Round a real tensor in its own memory, and return it."""
        self._write(tensor, tensor)
        return tensor

    def _write(self, source: Tensor, target: Tensor) -> None:
        # Some NaNs would turn into zero or infinity below. The canonical one does not.
        bits = torch.nan_to_num(source, math.nan, math.inf, -math.inf, out=target).view(torch.int32)
        if self._to_nearest:
            bits.add_(_HALF_UNIT)
        bits.bitwise_and_(_KEPT_BITS)


class _Kept(NamedTuple):
    """A recently rounded operand, with its result."""

    occasion: tuple[int, int]
    """The id of the backward pass, and the number of the node."""
    version: int
    source: Tensor
    rounded: Tensor


class CachingRounding(Rounding):
    """A rounding that caches the running node's last operands, as a matmul's backward uses its gradient twice."""

    _kept: tuple[_Kept, ...] = ()

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.numel() < _WORTH_KEEPING:
            return super().__call__(tensor)
        node = current_node()
        if node is None or node.name() not in _NODES or not _can_be_cached(tensor):
            self._kept = ()
            return super().__call__(tensor)
        occasion = current_backward_id(), sequence_number(node)
        recent = [kept for kept in self._kept if kept.occasion == occasion]
        for kept in recent:
            if kept.version != version(tensor):
                continue
            if tensor.is_set_to(kept.source):
                return kept.rounded
            if tensor.mT.is_set_to(kept.source):
                return kept.rounded.mT
        rounded = super().__call__(tensor)
        self._kept = (*recent[-2:], _Kept(occasion, version(tensor), tensor, rounded))
        return rounded


def _can_be_cached(tensor: Tensor) -> bool:
    # With gradients on, this may be a checkpoint's forward code, whose writes are not all counted in a version.
    return tensor.is_cpu and tensor.dim() > 1 and not tensor.is_complex() and not torch.is_grad_enabled()
