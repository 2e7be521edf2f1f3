"""Overrides of the process-wide flags, which may nest and may overlap between threads."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Literal

import torch

from .._policy import SWITCHES, Policy, as_block_policy, switches_set_to
from .._utils.frames import calling_frame
from .._utils.torch_private import has_compiled_code
from . import switches

BlockPolicyName = Literal["tf32", "fp32", "medium", "inherit", "high", "highest", "ieee"]
"""The policies that a ``with`` block can apply. The last three are torch's words for "tf32" and "fp32"."""

_SPAN = attrgetter("span")

overrides_lock = threading.RLock()
_overrides: list["FlagOverride"] = []


class FlagOverride:
    """An override that applies a policy to the flags from construction until :meth:`release`.

    Args:
        policy: The policy, with no "auto" in it.
        span: "run" for a guard's policy, "part" for a guard's override during a part of its run, and "block" for any
            other. A part does not turn on a switch that a block inside the run keeps off, as in
            ``with strict_fp32(): fabric.backward(loss)``.
    """

    __slots__ = ("applied", "found", "policy", "span")

    def __init__(self, policy: Policy, span: Literal["block", "run", "part"] = "block") -> None:
        with overrides_lock:
            self.found = switches.snapshot()
            if span == "part" and "block" in map(_SPAN, _overrides) and (blocks := _blocks_inside_run()):
                policy = _limited_by(blocks, policy)
            self.policy = policy
            self.span = span
            self.applied = switches.under(self.found, policy.matmul, policy.conv)
            _overrides.append(self)
            for setter, arguments in switches.writes_between(self.found, self.applied):
                setter(*arguments)

    @property
    def is_innermost(self) -> bool:
        return bool(_overrides) and _overrides[-1] is self

    def release(self, untouched: bool = False) -> None:
        """Restore the flags as they were found. A second call does nothing.

        ``untouched`` says that only other overrides can have written the flags meanwhile, which saves reading them.
        """
        with overrides_lock:
            if self not in _overrides:
                return
            current = self.applied if untouched and not switches.overdue else switches.snapshot()
            if _overrides[-1] is self:
                for setter, arguments in switches.writes_between(current, self.found):
                    setter(*arguments)
            else:
                # A later override is still in force, so that one will restore what this one found.
                later = _overrides[_overrides.index(self) + 1]
                later.found = self.found
            _overrides.remove(self)


def _blocks_inside_run() -> list[FlagOverride]:
    """Return the open blocks that were entered after the start of the guard's run."""
    blocks = []
    for override in reversed(_overrides):
        if override.span == "run":
            break
        if override.span == "block":
            blocks.append(override)
    return blocks


def _limited_by(blocks: list[FlagOverride], policy: Policy) -> Policy:
    """Turn off each of a policy's switches that one of the blocks keeps off."""
    kept_off = {switch for block in blocks for switch in switches_set_to(block.policy, "fp32")}
    matmul, conv = ("fp32" if switch in kept_off else getattr(policy, switch) for switch in SWITCHES)
    return Policy(matmul, conv)


@contextmanager
def overriding(policy: Policy, span: Literal["block", "part"] = "block") -> Iterator[None]:
    """Apply a policy to the flags inside the block. :class:`FlagOverride` explains ``span``."""
    override = FlagOverride(policy, span)
    try:
        yield
    finally:
        override.release()


def precision_policy(policy: BlockPolicyName | Policy) -> AbstractContextManager[None]:
    """Apply a precision policy inside a ``with`` block, and restore torch's flags on every way out.

    Backward reads the flags when it runs, so call it inside the block. Enter the block outside compiled code.

    Args:
        policy: "tf32", "fp32", "medium", "inherit" or a :class:`Policy`.

    Returns:
        A context manager that applies the policy while it is entered.

    Raises:
        ValueError: If the policy is unknown, or needs a guard, as "auto" and "tf32-train" do.

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import precision_policy
        >>> with precision_policy("tf32"):
        ...     print(torch.get_float32_matmul_precision())
        ...     with precision_policy("fp32"):
        ...         print(torch.get_float32_matmul_precision())
        high
        highest
    """
    caller = calling_frame()
    return _applying(as_block_policy(policy), (caller.f_code.co_filename, caller.f_lineno))


_places_that_recompiled: set[tuple[str, int]] = set()


@contextmanager
def _applying(policy: Policy, place: tuple[str, int]) -> Iterator[None]:
    """Apply a policy for the block at ``place``, and drop the compiled graphs that would ignore it."""
    before = switches.read().policy
    with overriding(policy):
        # Graphs are dropped only once for each place, as a block in a loop reuses its own graphs from then on.
        if place not in _places_that_recompiled and drop_stale_graphs(before, switches.read().policy):
            _places_that_recompiled.add(place)
        yield


def drop_stale_graphs(before: Policy, now: Policy) -> bool:
    """Reset compiled code if cuDNN's flag alone has turned strict, and return whether it was reset.

    Dynamo guards on the matmul flag only, so CUDA graphs and Triton templates would keep their TF32 convolutions.
    """
    keeps_matmul = (before.matmul == "fp32") == (now.matmul == "fp32")
    turns_conv_off = before.conv == "tf32" and now.conv == "fp32"
    is_stale = keeps_matmul and turns_conv_off and has_compiled_code()
    if is_stale:
        torch.compiler.reset()
    return is_stale
