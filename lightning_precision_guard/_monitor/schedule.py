"""Which steps and validations are checked. Faults grow as training proceeds, so "auto" starts dense and thins out."""

from collections import Counter

_DENSE_UNTIL = 256
_SPARSE_EVERY = 500
_FIRST_VALIDATIONS = 8


def is_scheduled(step: int, every: int | str) -> bool:
    """Return whether the schedule has a check at this training step."""
    if isinstance(every, int):
        return step % every == 0
    return step & (step - 1) == 0 if step <= _DENSE_UNTIL else step % _SPARSE_EVERY == 0


class ValidationSchedule:
    """Counts the validations of a run, separately for each stream."""

    def __init__(self, every: int | str) -> None:
        self._every = every
        self._counts = Counter[str]()
        self._checked_at: dict[str, int] = {}

    def is_due(self, stream: str, step: int) -> bool:
        """Count a validation, and return whether it is checked. Call it once for each validation."""
        count = self._counts[stream]
        self._counts[stream] += 1
        if isinstance(self._every, str):
            return count < _FIRST_VALIDATIONS or is_scheduled(count, self._every)
        if is_due := count == 0 or step - self._checked_at[stream] >= self._every:
            self._checked_at[stream] = step
        return is_due
