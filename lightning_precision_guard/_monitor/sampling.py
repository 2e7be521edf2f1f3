"""Small samples of large tensors, and the spacing of 16-bit numbers."""

import torch
from torch import Tensor

from .._utils.torch_private import local_shard

_SAMPLE = 4096


def sample(tensor: Tensor) -> Tensor:
    """A copy, in at least float32, of the same evenly spread elements at each call."""
    flat = local_shard(tensor.detach()).reshape(-1)
    return flat[:: len(flat) // _SAMPLE | 1].to(torch.promote_types(flat.dtype, torch.float32), copy=True)


def spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance from each value to the next that ``dtype`` holds."""
    info = torch.finfo(dtype)
    return info.eps * values.abs().clamp(min=info.smallest_normal).log2().floor().exp2()
