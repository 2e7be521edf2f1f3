"""A confirmed divergence: what differs, and where it comes from."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from .._locate.culprits import CulpritSearch, SearchResult
from .._records import Check, Culprit
from .._replay.recording import GRADIENT
from .._utils.errors import describe_error
from .._utils.user_code import is_installed
from .formats import half_weight_type
from .measurement import Measurement
from .tolerances import is_gradient
from .verdict import Difference, Reading, relative

_AGREES = 1 / 3  # Of its tolerance, for a gradient that may be called unharmed.


@dataclass
class Divergence:
    """All that a warning is made from."""

    check: Check
    over_limit: list[str]
    """The worst first."""
    differences: dict[str, Difference]
    readings: dict[str, Reading]
    search: SearchResult
    float64_errors: dict[str, float]
    failure: str | None
    entry: Culprit | None
    """The function that was replayed, if it is the user's."""
    half_weights: bool
    line_search: bool

    @property
    def can_be_pinned(self) -> bool:
        return self.search.fix is not None and not self.search.in_full_graph

    @property
    def harms_training(self) -> bool:
        """False where the gradient was measured and agrees, or where the step does not train."""
        if self.check.stage != "train":
            return False
        if self.line_search or GRADIENT not in self.readings or any(map(is_gradient, self.over_limit)):
            return True
        # By its own size, which may be far under the peak that its error is measured by.
        gradient = self.differences[GRADIENT]
        return relative(gradient.distance, gradient.size) > _AGREES * self.readings[GRADIENT].tolerance.value


def locate(measurement: Measurement, check: Check, leads: bool, say: Callable[[str], None]) -> Divergence:
    """Search for the cause. Call it on every rank; only the leader's answer means anything."""
    step, readings, over_limit = measurement.step, measurement.readings, measurement.over_limit
    floors = {name: readings[name].limit.value if readings[name].limit.reason else 0.0 for name in over_limit}
    limits = {name: readings[name].limit.value for name in over_limit}
    goals = {name: _goal(readings[name].error, readings[name].tolerance.value, floors[name]) for name in over_limit}
    return Divergence(
        check,
        over_limit,
        measurement.differences,
        readings,
        search=CulpritSearch(measurement, goals, limits, say).run(leads),
        float64_errors=measurement.float64_errors(),
        failure=describe_error(measurement.failure) if measurement.failure else None,
        entry=_entry(step.function),
        half_weights=half_weight_type(step.modules) is not None,
        line_search=step.line_search,
    )


def _goal(error: float, tolerance: float, noise_floor: float) -> float:
    """The error to search down to: well under the limit, so that the fix holds on other batches too.

    What is left of a huge error may be FP32's own noise, and to chase that would blame innocent layers.
    """
    return max(min(tolerance / 2, error / 4), noise_floor / 2, min(noise_floor, error / 100))


def _entry(function: Callable[..., object]) -> Culprit | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or is_installed(code.co_filename):
        return None
    return Culprit(code.co_name, code.co_filename, code.co_firstlineno)
