"""Prints the guard's lines, issues its warnings and logs its values."""

from .._utils.errors import PrecisionDivergenceWarning, describe_error, warn
from .framework import FrameworkOutput


class Messenger:
    """Tells the user about one run. Unless a method says otherwise, only rank 0 does."""

    def __init__(self, output: FrameworkOutput, rank: int) -> None:
        self._output = output
        self._is_rank_zero = rank == 0
        self._topics_told: set[str] = set()
        self._latest_values: dict[str, float] = {}

    def info(self, text: str) -> None:
        if self._is_rank_zero:
            self._output.print(f"PrecisionGuard: {text}")

    def warn_once(self, topic: str, text: str) -> None:
        """Warn, unless this run has warned of the same topic before."""
        if self._is_rank_zero and topic not in self._topics_told:
            self._topics_told.add(topic)
            warn(f"PrecisionGuard: {text}")

    def warn_of_divergence(self, message: str, may_raise: bool) -> None:
        """Issue the divergence warning, on whichever rank this is.

        If the user has turned the warning into an error and it may not be raised, it is printed.
        """
        try:
            warn(message, PrecisionDivergenceWarning)
        except PrecisionDivergenceWarning:
            if may_raise:
                raise
            self._output.print(message)

    def log(self, values: dict[str, float], step: int) -> None:
        """Send values to the loggers, and on every rank to the mirror, with "precision/" before their names."""
        values = {f"precision/{name}": value for name, value in values.items()}
        self._latest_values.update(values)
        if self._output.mirror:
            self._output.mirror(values)
        if not self._is_rank_zero:
            return
        for name, log_values in self._output.loggers():
            try:
                log_values(dict(values), step)
            except Exception as error:
                self.warn_once("logger", f"{name} refused the guard's values: {describe_error(error)}")

    def refill_mirror(self) -> None:
        """Send the latest value of each name to the mirror again."""
        if self._output.mirror:
            self._output.mirror(self._latest_values)
