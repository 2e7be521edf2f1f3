"""Makes any device round like a GPU that has TF32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from .._choices import choose
from .._eager import eagerly
from .._holds import holding
from .._policy import Policy, as_policy
from ._mode import Emulator

__all__ = ["emulate_tf32"]


def emulate_tf32(policy: str | Policy = "tf32", rounding: str = "nearest") -> AbstractContextManager[None]:
    """Round the operands of every operation that a GPU may run in TF32."""
    return _emulating(as_policy(policy), choose("rounding", rounding, ("nearest", "truncate")))


@contextmanager
def _emulating(policy: Policy, rounding: str) -> Iterator[None]:
    with holding(policy), eagerly(), Emulator(rounding):
        yield
