"""Rounding float32 operands to the ten mantissa bits of TF32."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Round = Callable[[Tensor], Tensor]

DTYPES = (torch.float32, torch.complex64)
_DROPPED_BITS = 13


def nearest(tensor: Tensor) -> Tensor:
    """Ties go away from zero, as in cuBLAS."""
    return _rounded(tensor, 1 << (_DROPPED_BITS - 1))


def truncate(tensor: Tensor) -> Tensor:
    """Toward zero, as in Triton and on AMD's MI300."""
    return _rounded(tensor, 0)


ROUNDINGS: dict[str, Round] = {"nearest": nearest, "truncate": truncate}


def _rounded(tensor: Tensor, increment: int) -> Tensor:
    if tensor.is_conj():
        return _rounded(tensor.conj(), increment).conj()
    # The strides of an operand choose the kernel and the result's memory format, so they are kept.
    result = target = torch.empty_like(tensor)
    if tensor.is_complex():
        tensor, target = torch.view_as_real(tensor), torch.view_as_real(result)
    # Some NaNs would turn into zero or infinity below. The canonical one does not.
    torch.nan_to_num(tensor, math.nan, math.inf, -math.inf, out=target)
    bits = target.view(torch.int32)
    if increment:
        bits.add_(increment)
    bits.bitwise_and_(-(1 << _DROPPED_BITS))
    return result
