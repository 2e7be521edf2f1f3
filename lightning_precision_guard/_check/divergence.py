"""A confirmed divergence: what differs, and where it comes from."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from .._locate.culprits import CulpritSearch, SearchResult
from .._records import Check, Culprit
from .._utils.errors import describe_error
from .._utils.user_code import is_installed
from .distance import Difference
from .formats import half_weight_type
from .measurement import Measurement


@dataclass
class Divergence:
    """All that a warning is made from."""

    check: Check
    over_limit: list[str]
    """The worst first."""
    differences: dict[str, Difference]
    errors: dict[str, float]
    tolerances: dict[str, float]
    search: SearchResult
    float64_errors: dict[str, float]
    failure: str | None
    entry: Culprit | None
    """The function that was replayed, if it is the user's."""
    half_weights: bool

    @property
    def can_be_pinned(self) -> bool:
        return bool(self.search.culprits) and self.search.cured and not self.search.in_full_graph


def locate(measurement: Measurement, check: Check, leads: bool, say: Callable[[str], None]) -> Divergence:
    """Search for the cause. Call it on every rank; only the leader's answer means anything."""
    errors = measurement.errors
    tolerances = {name: measurement.tolerances.of(name) for name in errors}
    over_limit = sorted(measurement.over_limit, key=lambda name: (-errors[name] / tolerances[name], name))
    noise_floor = {name: measurement.noise_floor.get(name, 0.0) for name in over_limit}
    limits = {name: max(tolerances[name], noise_floor[name]) for name in over_limit}
    goals = {name: _goal(errors[name], tolerances[name], noise_floor[name]) for name in over_limit}
    search = CulpritSearch(measurement, goals, limits, say).run(leads)
    failure = describe_error(measurement.failure) if measurement.failure else None
    exact, entry = measurement.float64_errors(), _entry(measurement.step.function)
    half_weights = half_weight_type(measurement.step.modules) is not None
    differences = measurement.differences
    return Divergence(check, over_limit, differences, errors, tolerances, search, exact, failure, entry, half_weights)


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
