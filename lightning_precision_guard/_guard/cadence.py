"""Decides which steps are checked. Faults grow as training proceeds, so "auto" starts dense and thins out."""

from collections import Counter
from typing import Literal

from .._replay.step import HOOK, UPDATING_STAGES, Position
from .state import GuardState

_DENSE_UNTIL = 256
_SPARSE_EVERY = 500
_FIRST_EVALUATIONS = 8
_TRAINING_FOLLOW_UPS = 2
_EVALUATION_FOLLOW_UPS = 1


class Cadence:
    """The schedule of checks, and the further checks that a doubtful reading asks for.

    All ranks have to make the same calls, so that they agree on which steps are checked.
    """

    def __init__(self, every: int | Literal["auto"], state: GuardState) -> None:
        self._every = every
        self._state = state
        self._has_tried_a_check = False
        self._follow_ups = Counter[str]()
        self.has_follow_ups = False
        """Whether any stream awaits a follow-up."""
        self._requested_streams: set[str] = set()
        self._evaluations = Counter[str]()
        self._last_checked_evaluation: dict[str, int] = {}
        self.training_streams: set[str] = set()
        """The streams in which a training step has been checked."""
        self.quiet_steps = range(0)
        """Some coming steps that the schedule leaves out. Testing a step against them takes no Python call."""
        self.has_checked_evaluation = False
        """Whether an evaluation was due since this was last reset."""

    def is_due(self, position: Position) -> bool:
        """Return whether to check the step at this position. Call it once for each step, as it counts evaluations."""
        follows_up = self._follow_ups.get(position.stream, 0) > 0
        if position.stage in UPDATING_STAGES:
            if position.starts is None:
                return False
            # A run that resumes from an unchecked one, or leaves FP32 by its schedule, should not wait 500 steps.
            is_overdue = self._every == "auto" and not (self._has_tried_a_check or self._has_earlier_checks())
            is_requested = position.stream in self._requested_streams
            is_scheduled = position.number not in self.quiet_steps and self.is_scheduled(position.number)
            return follows_up or is_requested or is_overdue or is_scheduled
        if position.starts is None:
            return follows_up
        if position.starts == "step":  # A teacher, say, is called without gradients in every training step.
            return follows_up or self.is_scheduled(position.number)
        is_due = self.is_evaluation_due(position.stream, position.number) or position.starts == "last evaluation"
        self.has_checked_evaluation |= is_due and position.stage != HOOK
        return is_due or follows_up

    def _has_earlier_checks(self) -> bool:
        """Return whether the saved state has any check of a step. Those of hooks differ between the ranks."""
        return any(not stream.startswith(HOOK) for stream in self._state.histories)

    def may_be_due(self, position: Position) -> bool:
        """Return whether the step at this position could be checked, without counting it."""
        return position.starts == "evaluation" or self.is_due(position)

    def is_evaluation_due(self, stream: str, step: int) -> bool:
        """Count a pass over a loader without gradients, and return whether it is checked."""
        earlier = self._evaluations[stream]
        self._evaluations[stream] += 1
        if self._every == "auto":
            is_due = earlier < _FIRST_EVALUATIONS or self._next_scheduled(earlier) == earlier
        else:
            is_due = earlier == 0 or step - self._last_checked_evaluation[stream] >= self._every
        if is_due:
            self._last_checked_evaluation[stream] = step
        return is_due or stream in self._requested_streams

    def is_scheduled(self, step: int) -> bool:
        self.quiet_steps = range(step, self._next_scheduled(step))
        return not self.quiet_steps

    def _next_scheduled(self, number: int) -> int:
        """Return the first number from this one on that the schedule checks."""
        if self._every == "auto" and number <= _DENSE_UNTIL:
            return number and 1 << (number - 1).bit_length()  # Zero, or a power of two.
        every = _SPARSE_EVERY if self._every == "auto" else self._every
        return number + -number % every

    def note_attempt(self, stream: str | None = None) -> None:
        """Record that a check was tried, whether or not it could be made."""
        self._has_tried_a_check |= not (stream or "").startswith(HOOK)
        if stream is not None:
            self._follow_ups[stream] -= 1
            self._requested_streams.discard(stream)
            self.has_follow_ups = max(self._follow_ups.values()) > 0

    def request_check(self, stream: str) -> None:
        """Have the stream's next training step or evaluation checked."""
        self._requested_streams.add(stream)

    def request_training_check(self) -> None:
        """Have the next training step checked."""
        self._requested_streams |= self.training_streams

    def request_follow_ups(self, position: Position) -> None:
        """Have the next batches of a stream checked too, to confirm or clear a suspicion."""
        is_training = position.stage in UPDATING_STAGES
        self._follow_ups[position.stream] = _TRAINING_FOLLOW_UPS if is_training else _EVALUATION_FOLLOW_UPS
        self.has_follow_ups = True

    def cancel_follow_ups(self) -> None:
        self._follow_ups.clear()
        self.has_follow_ups = False
