"""Rounding float32 operands to the ten mantissa bits of TF32."""

import math

import torch
from torch import Tensor


def to_tf32(tensor: Tensor, rounding: str) -> Tensor:
    if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
        return tensor
    rounded = torch.nan_to_num(tensor, math.nan, math.inf, -math.inf)
    bits = rounded.view(torch.int32)
    if rounding == "nearest":
        bits.add_(1 << 12)
    bits.bitwise_and_(-(1 << 13))
    return rounded
