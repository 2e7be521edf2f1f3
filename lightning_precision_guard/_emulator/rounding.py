"""Rounding float32 operands to the ten mantissa bits of TF32."""

import math

import torch
from torch import Tensor

from .._utils.dispatcher import no_dispatch_modes

ROUNDINGS = ("nearest", "truncate")
DTYPES = (torch.float32, torch.complex64)

# Tensors, because torch takes longer to wrap a number than to round a small operand.
with no_dispatch_modes():
    _HALF_UNIT, _KEPT_BITS = (torch.tensor(bits, dtype=torch.int32, device="cpu") for bits in (2**12, -(2**13)))


class Rounding:
    """To nearest with ties away from zero, as in cuBLAS, or toward zero, as in Triton and on AMD's MI300."""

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
        self._write(tensor, tensor)
        return tensor

    def _write(self, source: Tensor, target: Tensor) -> None:
        # Some NaNs would turn into zero or infinity below. The canonical one does not.
        bits = torch.nan_to_num(source, math.nan, math.inf, -math.inf, out=target).view(torch.int32)
        if self._to_nearest:
            bits.add_(_HALF_UNIT)
        bits.bitwise_and_(_KEPT_BITS)
