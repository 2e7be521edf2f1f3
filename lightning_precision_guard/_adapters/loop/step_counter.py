"""Steps and validations, worked out from the calls of a loop that is the user's own."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from ..._guard import Position


@dataclass
class StepCounter:
    """Counts the steps of the optimizer that steps most often.

    Where the guard sees no optimizer, each repeated training call starts a step.
    """

    step: int = 0
    follows_optimizer: bool = False
    _leader: int | None = None
    _followers: set[int] = field(default_factory=set)
    _last_call: dict[str, int] = field(default_factory=dict)
    _calls_in_step: Counter[str] = field(default_factory=Counter)

    def note_optimizer_step(self, optimizer: object) -> None:
        self.follows_optimizer = True
        if self._leader in (None, id(optimizer)) or id(optimizer) in self._followers:
            self._leader = id(optimizer)
            self._followers = set()
            self.step += 1
        else:
            self._followers.add(id(optimizer))

    def position_of_call(self, stage: str, stream: str) -> Position:
        """Note a call, and return its position."""
        starts = self._note_training_call(stream) if stage == "train" else self._note_evaluation_call(stream)
        # The loop may make any call on one rank only, as it often does to validate.
        barrier = f"{stream}/{self.step}/{self._calls_in_step[stream]}"
        return Position(stage, self.step, stream, starts, barrier=barrier)

    def _note_training_call(self, stream: str) -> Literal["step"] | None:
        """Note a call with gradients, and return "step" if it is its stream's first in this step."""
        if self._last_call.get(stream) == self.step:
            if self.follows_optimizer:
                return None
            self.step += 1
        self._last_call[stream] = self.step
        return "step"

    def _note_evaluation_call(self, stream: str) -> Literal["step", "evaluation"] | None:
        """Note a call without gradients, and return what it is the first of.

        A call that comes after a pause starts an evaluation. One that comes in every step, as a teacher's does, does
        not.
        """
        last = self._last_call.get(stream)
        self._last_call[stream] = self.step
        if last == self.step:
            self._calls_in_step[stream] += 1
            return None
        self._calls_in_step[stream] = 0
        return "step" if last == self.step - 1 else "evaluation"
