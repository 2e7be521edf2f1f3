"""Which reduced format a step runs in."""

from collections.abc import Sequence

import torch
from torch import nn

from .._flags.autocast import HALF_DTYPES
from .._replay.sharding import gathered_dtype, sharded_parts


def half_weight_type(modules: Sequence[nn.Module]) -> torch.dtype | None:
    """Return the 16-bit type that any of the weights has or is gathered in, or None."""
    dtypes: list[torch.dtype | None] = [weight.dtype for module in modules for weight in module.parameters()]
    dtypes += map(gathered_dtype, sharded_parts(modules))
    return next((dtype for dtype in dtypes if dtype in HALF_DTYPES), None)


def format_name(half: torch.dtype | None, emulated: bool, cpu_bfloat16: bool = False) -> str:
    """Return the name that messages and records give to a reduced format."""
    if half:
        return "bf16" if half == torch.bfloat16 else "fp16"
    if emulated:
        return "TF32 (emulated)"
    return "bf16 matmuls" if cpu_bfloat16 else "TF32"
