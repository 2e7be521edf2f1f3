"""The global random streams, and draws that do not depend on the dtype."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._autocast import HALF_DTYPES
from .._dispatcher import call_unchanged
from .._torch_private import TorchDispatchMode, tree_leaves, tree_map_only, written_arguments

_OTHER_FLOATS = (*HALF_DTYPES, torch.float64)


@dataclass
class RandomState:
    python: Any
    numpy: Any
    cpu: Tensor
    accelerators: dict[torch.device, Tensor]
    cuda_positions: dict[torch.device, tuple[int, int]] = field(default_factory=dict)
    """The seed and the offset."""

    @classmethod
    def capture(cls, device: torch.device) -> "RandomState":
        devices = {device} if device.type not in ("cpu", "meta") else set()
        if torch.cuda.is_initialized():
            devices.add(torch.device("cuda", torch.cuda.current_device()))
        accelerators = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}
        cuda = {device: _cuda_generator(device) for device in devices if device.type == "cuda"}
        positions = {device: (generator.initial_seed(), generator.get_offset()) for device, generator in cuda.items()}
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), accelerators, positions)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        for device, state in self.accelerators.items():
            position = self.cuda_positions.get(device)
            if position and position[0] == _cuda_generator(device).initial_seed():
                # Setting the whole state would also reseed the dropout of cuDNN's RNNs, which has a state of its own.
                _cuda_generator(device).set_offset(position[1])
            else:
                torch.get_device_module(device).set_rng_state(state, device)


def _cuda_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


@contextmanager
def draws_in_float32() -> Iterator[None]:
    """One seed gives other numbers in other dtypes and in fused attention. That would read as a precision error."""
    with _Float32Draws(), sdpa_kernel(SDPBackend.MATH):
        yield


class _Float32Draws(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if dtype := _drawn_type(func, args, kwargs):
            return _draw_in_float32(func, args, kwargs, dtype)
        return call_unchanged(func, args, kwargs)


def _drawn_type(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
    """The type in which the operation would draw, if that is a float other than float32."""
    name = func.__name__
    if torch.Tag.nondeterministic_seeded not in func.tags or "rnn" in name or name.startswith(("randint", "randperm")):
        return None
    dtypes = (tensor.dtype for tensor in tree_leaves((kwargs.get("out"), args)) if isinstance(tensor, Tensor))
    dtype = kwargs.get("dtype") or next(dtypes, torch.get_default_dtype())
    return dtype if dtype in _OTHER_FLOATS else None


def _draw_in_float32(func: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    operands, options = tree_map_only(Tensor, lambda t: t.float() if t.dtype in _OTHER_FLOATS else t, (args, kwargs))
    if "device" in kwargs or "dtype" in kwargs:
        options["dtype"] = torch.float32
    result = func(*operands, **options)
    # Besides its result an operation may write to an argument, as RReLU does to its noise.
    for real, wide in zip(
        written_arguments(func, args, kwargs), written_arguments(func, operands, options), strict=True
    ):
        if isinstance(real, Tensor) and real is not wide:
            (real if real.shape == wide.shape else real.resize_(wide.shape)).copy_(wide)
            result = real if result is wide else result
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.dtype == torch.float32 else t, result)
