"""Small samples of large tensors, and the spacing of 16-bit numbers."""

import torch
from torch import Tensor

from ..._utils.torch_private import local_shard

_SAMPLE = 4096


def sample(tensor: Tensor) -> Tensor:
    """Copy evenly spread elements of a tensor, in at least float32. Each call picks the same elements."""
    flat = local_shard(tensor.detach()).reshape(-1)
    return flat[:: len(flat) // _SAMPLE | 1].to(torch.promote_types(flat.dtype, torch.float32), copy=True)


def spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the distance from each value to the next one that ``dtype`` can hold."""
    info = torch.finfo(dtype)
    return info.eps * values.abs().clamp(min=info.smallest_normal).log2().floor().exp2()
