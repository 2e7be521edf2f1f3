"""Notices a gradient scaler whose scale collapses."""

from typing import Any

from .base import Probe, ProbeTools

_POLL_EVERY = 16
_COLLAPSE = 2**-3


class LossScaleProbe(Probe):
    """Requests a check if the loss scale has fallen more than 8 times since the last poll.

    A scale that falls fast may be finding its level, or collapsing. A check tells which.
    """

    def __init__(self, tools: ProbeTools) -> None:
        super().__init__(tools)
        self._cadence = tools.cadence
        self._scale = 0.0
        self.next_update = 0

    def before_update(self, optimizer: Any, number: int, count: int) -> None:
        self.next_update = count + _POLL_EVERY  # Reading the scale waits for the device.
        scaler = self._framework.scaler()
        if scaler is None or not scaler.is_enabled():
            return
        before = self._scale
        self._scale = scaler.get_scale()
        if self._scale < _COLLAPSE * before:
            self._cadence.request_training_check()
