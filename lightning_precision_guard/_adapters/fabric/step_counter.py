"""Steps and validations, worked out from the calls of a loop that is the user's own."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ..._monitor.schedule import is_scheduled


@dataclass
class StepCounter:
    """Counts the steps of the optimizer that steps most often.

    Where Fabric has set up no optimizer, each repeated training call starts a step.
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

    def note_training_call(self, stream: str) -> bool:
        """Note a call with gradients, and return whether it is the stream's first in this step."""
        if self._last_call.get(stream) == self.step:
            if self.follows_optimizer:
                return False
            self.step += 1
        self._last_call[stream] = self.step
        return True

    def is_evaluation_due(self, stream: str, every: int | str, is_validation_due: Callable[[str, int], bool]) -> bool:
        """Note a call without gradients, and return whether it opens a validation that is checked.

        A call that comes in every step, as a teacher's does, follows the training schedule instead.
        """
        last = self._last_call.get(stream)
        self._last_call[stream] = self.step
        self._calls_in_step[stream] = self._calls_in_step[stream] + 1 if last == self.step else 0
        if last is None or self.step > last + 1:
            return is_validation_due(stream, self.step)
        return self.step > last and is_scheduled(self.step, every)

    def name_of_call(self, stream: str) -> str:
        """Return a name for the stream's latest call, which is the same on all ranks that make that call."""
        return f"{stream}/{self.step}/{self._calls_in_step[stream]}"
