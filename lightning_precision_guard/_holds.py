"""Holds on the process-wide flags, which may nest and may overlap between threads."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from . import _flags
from ._policy import Policy, as_policy

_lock = threading.RLock()
_holds: list["Hold"] = []


class Hold:
    """Applies a policy from construction until :meth:`release`."""

    __slots__ = ("applied", "found")

    def __init__(self, policy: Policy) -> None:
        with _lock:
            self.found = _flags.snapshot()
            self.applied = _flags.under(self.found, policy)
            _holds.append(self)
            _flags.write(self.found, self.applied)

    @property
    def is_innermost(self) -> bool:
        return _holds[-1:] == [self]

    def release(self, untouched: bool = False) -> None:
        """Give the flags back as they were found. A second call does nothing.

        Args:
            untouched: Only other holds can have written the flags meanwhile, which saves reading them.
        """
        with _lock:
            if self not in _holds:
                return
            if _holds[-1] is self:
                _flags.write(self.applied if untouched else _flags.snapshot(), self.found)
            else:
                # A later hold is still in force, and takes over the duty to restore.
                _holds[_holds.index(self) + 1].found = self.found
            _holds.remove(self)


@contextmanager
def holding(policy: Policy) -> Iterator[None]:
    hold = Hold(policy)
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
    return holding(as_policy(policy))
