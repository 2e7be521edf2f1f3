"""Notices a loss that is not finite, without ever waiting for the device."""

import ctypes
from typing import Any

import torch
from torch import Tensor

# A number is infinite or NaN exactly when all bits of its exponent are set.
_EXPONENTS: dict[torch.dtype, tuple[Any, int]] = {
    torch.float32: (ctypes.c_uint32, 0x7F800000),
    torch.float64: (ctypes.c_uint64, 0x7FF << 52),
    torch.float16: (ctypes.c_uint16, 0x7C00),
    torch.bfloat16: (ctypes.c_uint16, 0x7F80),
}


def _is_broken(number: Tensor) -> bool:
    """Reads host memory directly, which a dispatch mode or a sync debugger cannot take for a synchronisation."""
    word, exponent = _EXPONENTS[number.dtype]
    return word.from_address(number.data_ptr()).value & exponent == exponent


class FiniteWatch:
    def __init__(self) -> None:
        self._in_transit: tuple[Tensor, Any] | None = None

    def sees_trouble(self, loss: Tensor | None = None) -> bool:
        """On a CPU the answer is about ``loss``. On CUDA it is about the last loss whose copy has arrived."""
        trouble = False
        if self._in_transit and self._in_transit[1].query():
            trouble, self._in_transit = _is_broken(self._in_transit[0]), None
        if type(loss) is not Tensor or loss.dtype not in _EXPONENTS:
            return trouble
        if loss.is_cpu:
            return _is_broken(loss)
        if loss.is_cuda and not self._in_transit and not torch.cuda.is_current_stream_capturing():
            copy, arrived = loss.detach().to("cpu", non_blocking=True), torch.cuda.Event()
            arrived.record(torch.cuda.current_stream(loss.device))
            self._in_transit = copy, arrived
        return trouble
