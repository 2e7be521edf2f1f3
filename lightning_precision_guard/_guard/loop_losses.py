"""Tells the losses of a loop of the user's own apart, so that the schedule cannot miss one of them for good."""

import os
from collections import Counter
from typing import NamedTuple

from .._utils.frames import nearest_frame
from .._utils.user_code import is_plumbing
from .tally import Tally

_MOST_ATTEMPTS = 4


class _Loss(NamedTuple):
    """A loss, as far as it can be known without a recording."""

    last_stream: str | None
    """The stream of the last training call before its backward pass."""
    place: str
    """The line that runs its backward pass."""


class LoopLosses:
    """The losses that have been compared with FP32, and those that the checks have missed.

    A generator that trains in every fifth step, for example, may never do so in a step that is due.
    """

    def __init__(self, tally: Tally) -> None:
        self._coverage = tally.coverage
        self._publish = tally.publish
        self._compared: set[_Loss] = set()
        self._missed: dict[_Loss, str | None] = {}
        """The stream of the first call that has led to each loss."""
        self._attempts = Counter[_Loss]()
        self._first_stream: str | None = None
        self._last_stream: str | None = None
        self._follows_backward = True

    def note_call(self, stream: str) -> None:
        """Note a call of the model for training."""
        self._last_stream = stream
        if self._follows_backward:
            self._follows_backward = False
            self._first_stream = stream

    def note_backward(self) -> None:
        """Note a backward pass that is about to run. Its loss counts as missed until it is compared."""
        self._follows_backward = True
        loss = self._present_loss()
        if loss not in self._compared:
            self._missed[loss] = self._first_stream
            self._update_coverage()

    def note_comparison(self) -> None:
        """Note that the loss of the backward pass that has just run was compared."""
        loss = self._present_loss()
        if loss not in self._compared:
            self._compared.add(loss)
            self._missed.pop(loss, None)
            self._coverage.has_recorded_loss = True
            self._update_coverage()
            self._publish()

    def take_attempt(self, stream: str) -> int | None:
        """Count an extra recording and return its number, if a call of this stream leads to a missed loss."""
        if not self._compared:  # The schedule has yet to make its first check, or the loop cannot be recorded.
            return None
        for loss, first_stream in list(self._missed.items()):
            if first_stream == stream and self._attempts[loss] < _MOST_ATTEMPTS:
                self._attempts[loss] += 1
                return self._attempts[loss]
        return None

    def _present_loss(self) -> _Loss:
        frame = nearest_frame(lambda frame: not is_plumbing(frame.f_code.co_filename))
        place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "an unknown line"
        return _Loss(self._last_stream, place)

    def _update_coverage(self) -> None:
        self._coverage.missed_losses = list(dict.fromkeys(loss.place for loss in list(self._missed)))
