"""Notices a loss that is not finite, without letting the device run idle."""

import math
from typing import Generic, TypeVar

import torch
from torch import Tensor

from .._utils.dispatcher import no_dispatch_modes, no_function_modes

_Call = TypeVar("_Call")


class FiniteWatch(Generic[_Call]):
    """Keeps the call that made a loss on CUDA until the loss has reached the host."""

    def __init__(self) -> None:
        self.in_transit: tuple[Tensor, torch.cuda.Event, _Call] | None = None

    def watch(self, loss: Tensor | None, call: _Call) -> _Call | None:
        """The call whose loss is not finite, if any: this one on a CPU, and the one before it on CUDA."""
        if loss is None or type(loss) is not Tensor:
            return None
        if loss.is_cpu:
            return None if _is_finite(loss) else call
        if not loss.is_cuda or torch.cuda.is_current_stream_capturing():
            return None
        copy, arrived = loss.detach().to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(loss.device))
        earlier = self.settle()
        self.in_transit = copy, arrived, call
        return earlier

    def settle(self) -> _Call | None:
        """Wait for the last loss alone, and return its call if it is not finite. Work queued after it runs on."""
        if self.in_transit is None or torch.cuda.is_current_stream_capturing():
            return None
        (copy, arrived, call), self.in_transit = self.in_transit, None
        arrived.synchronize()
        return None if _is_finite(copy) else call


def _is_finite(on_host: Tensor) -> bool:
    with no_function_modes(), no_dispatch_modes():  # A mode that traces the step must not take this for a part of it.
        return math.isfinite(on_host.item())
