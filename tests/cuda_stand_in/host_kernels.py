"""Registers kernels that only CUDA has. They are written for the CPU, and ``native/kernels.cpp`` adopts them."""

from collections.abc import Callable

import torch

_library = torch.library.Library("aten", "IMPL")


def register(**kernels: Callable) -> None:
    for name, kernel in kernels.items():
        _library.impl(name, _unobserved(kernel), "CPU")


def _unobserved(kernel: Callable) -> Callable:
    def call(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return kernel(*args, **kwargs)

    return call


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """CUDA's fused kernels compute in float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def dropout_factors(shape: torch.Size, p: float, seed: int) -> torch.Tensor:
    """What dropout multiplies by. A backward kernel makes them again from the seed."""
    kept = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32) >= p
    return kept.float() * (1 / (1 - p) if p < 1 else 0)
