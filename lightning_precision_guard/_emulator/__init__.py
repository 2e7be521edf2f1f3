"""Makes any device round like a GPU that has TF32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

from .._flags.override import BlockPolicyName, overriding
from .._policy import Policy, as_block_policy
from .._utils.choices import choose
from .._utils.force_eager import force_eager
from .mode import Emulator
from .op_flags import tracking_origins
from .rounding import ROUNDINGS, CachingRounding


def emulate_tf32(
    policy: BlockPolicyName | Policy = "tf32", rounding: Literal["nearest", "truncate"] = "nearest"
) -> AbstractContextManager[None]:
    """Inside a ``with`` block, round the operands of every operation that a GPU may run in TF32.

    Each operation reads torch's CUDA flags when it runs, as on a GPU, so strict regions work inside the block.
    It covers this thread and the backward passes that it starts. Compiled code runs eagerly meanwhile.

    Args:
        policy: The policy to apply in the block. "inherit" keeps the flags as they are.
        rounding: "nearest" (ties away from zero) as in NVIDIA's libraries, or "truncate" as in Triton and on AMD's
            MI300. In nested blocks the innermost wins.

    Returns:
        A context manager that emulates TF32 while it is entered.

    Raises:
        ValueError: If the policy or the rounding is unknown, or the policy needs a guard.

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import emulate_tf32
        >>> ids = torch.full((2, 2), 2049.0)
        >>> (ids @ torch.eye(2))[0, 0].item()
        2049.0
        >>> with emulate_tf32():
        ...     print((ids @ torch.eye(2))[0, 0].item())
        2050.0
    """
    return _emulating(as_block_policy(policy), choose("rounding", rounding, ROUNDINGS))


@contextmanager
def _emulating(policy: Policy, rounding: str) -> Iterator[None]:
    with overriding(policy), force_eager, tracking_origins, Emulator(CachingRounding(rounding)):
        yield
