"""Holds on the process-wide flags, which may nest and may overlap between threads."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from .._policy import Policy, as_block_policy
from .._utils.torch_private import has_compiled_code
from . import switches

overrides_lock = threading.RLock()
_overrides: list["FlagOverride"] = []


class FlagOverride:
    """Applies a policy from construction until :meth:`release`."""

    __slots__ = ("applied", "found")

    def __init__(self, policy: Policy) -> None:
        with overrides_lock:
            self.found = switches.snapshot()
            self.applied = switches.under(self.found, policy)
            _overrides.append(self)
            switches.write(self.found, self.applied)

    @property
    def is_innermost(self) -> bool:
        return _overrides[-1:] == [self]

    def release(self, untouched: bool = False) -> None:
        """Give the flags back as they were found. A second call does nothing.

        ``untouched`` says that only other holds can have written the flags meanwhile, which saves reading them.
        """
        with overrides_lock:
            if self not in _overrides:
                return
            current = self.applied if untouched and not switches.overdue else switches.snapshot()
            if _overrides[-1] is self:
                switches.write(current, self.found)
            else:
                # A later hold is still in force, and takes over the duty to restore.
                _overrides[_overrides.index(self) + 1].found = self.found
            _overrides.remove(self)


@contextmanager
def overriding(policy: Policy) -> Iterator[None]:
    hold = FlagOverride(policy)
    try:
        yield
    finally:
        hold.release()


def precision_policy(policy: str | Policy) -> AbstractContextManager[None]:
    """Apply a precision policy inside a ``with`` block, and restore torch's flags on every way out.

    Backward reads the flags when it runs, so call it inside the block. Enter the block outside compiled code.

    Args:
        policy: "tf32", "fp32", "medium", "inherit" or a :class:`Policy`.
    """
    caller = sys._getframe(1)
    return _applying(as_block_policy(policy), (caller.f_code.co_filename, caller.f_lineno))


_places_that_recompiled: set[tuple[str, int]] = set()


@contextmanager
def _applying(policy: Policy, place: tuple[str, int]) -> Iterator[None]:
    before = switches.read()
    with overriding(policy):
        # Once for each place, as a block in a loop finds its own graphs from then on.
        if place not in _places_that_recompiled and drop_stale_graphs(before):
            _places_that_recompiled.add(place)
        yield


def drop_stale_graphs(before: switches.Flags) -> bool:
    """Have compiled code compile anew if cuDNN's flag alone has turned strict. Returns whether it has to.

    Dynamo guards on the matmul flag only, so CUDA graphs and Triton templates would keep their TF32 convolutions.
    """
    now = switches.read()
    is_stale = now.matmul == before.matmul and (before.policy.conv, now.policy.conv) == ("tf32", "fp32")
    if is_stale := is_stale and has_compiled_code():
        torch.compiler.reset()
    return is_stale
