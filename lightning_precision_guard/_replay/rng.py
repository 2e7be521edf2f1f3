"""The global random streams, and draws that do not depend on the dtype."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._flags.autocast import HALF_DTYPES
from .._utils.dispatcher import Mode, call_unchanged, is_higher_order
from .._utils.torch_private import tree_leaves, tree_map_only, written_arguments

_OTHER_FLOATS = (*HALF_DTYPES, torch.float64)
# Fused kernels, which replays run without dropout, and draws of whole numbers.
_NOT_DRAWS = ("rnn", "lstm", "gru", "attention", "randint", "randperm")


@dataclass
class RandomState:
    """The global random streams, with that of one accelerator."""

    python: Any
    numpy: Any
    cpu: Tensor
    accelerators: dict[torch.device, Tensor]

    @classmethod
    def capture(cls, device: torch.device) -> "RandomState":
        devices = [device] if device.type not in ("cpu", "meta") else []
        accelerators = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), accelerators)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        for device, state in self.accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)


class RandomFork:
    """Lets a replay draw from the global streams, those of all CUDA devices included, and puts them back."""

    def __init__(self, device: torch.device) -> None:
        self._others = RandomState.capture(torch.device("cpu") if device.type == "cuda" else device)
        generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._cuda = [(generator, generator.graphsafe_get_state()) for generator in generators]

    def begin(self) -> None:
        # `set_state` and `set_offset` would make cuDNN reseed the dropout of its RNNs, which has a state of its own.
        for generator, _ in self._cuda:
            generator.graphsafe_set_state(generator.clone_state())

    def restore(self) -> None:
        self._others.restore()
        for generator, state in self._cuda:
            generator.graphsafe_set_state(state)


class Float32Draws(Mode):
    """Draws all random numbers in float32. One seed gives others in another type, which would read as an error."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if dtype := _drawn_type(func, args, kwargs):
            return _draw_in_float32(func, args, kwargs, dtype)
        return call_unchanged(func, args, kwargs)


def _drawn_type(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
    """The type in which the operation would draw, if that is a float other than float32."""
    name = func.__name__
    if is_higher_order(func) or torch.Tag.nondeterministic_seeded not in func.tags:
        return None
    if any(word in name for word in _NOT_DRAWS):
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
