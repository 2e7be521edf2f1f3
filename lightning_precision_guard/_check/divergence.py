"""A confirmed divergence: what differs, and where it comes from."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

from .. import _flags
from .._locate.culprits import CulpritSearch, SearchResult
from .._policy import Policy
from .._replay.replay_values import GRADIENT
from .._replay.step import HOOK, Caster
from .._report.records import Check, Culprit, Pin
from .._utils.errors import describe_error
from .._utils.user_code import origin_of
from .formats import half_weight_type
from .measurement import Measurement
from .noise_tests import gradient_noise_of_failure
from .tolerances import is_gradient
from .verdict import Difference, Reading, is_as_far, relative

_AGREES = 1 / 3  # A gradient counts as unharmed if its error is within this share of its tolerance.


@dataclass
class Divergence:
    """A confirmed divergence, with all that its warning is made from."""

    check: Check
    over_limit: list[str]
    """The names of the readings that are over their limits, the worst first."""
    differences: dict[str, Difference]
    readings: dict[str, Reading]
    search: SearchResult
    float64_errors: dict[str, float]
    failure: str | None
    entry: Culprit | None
    """The function that was replayed, if it is the user's."""
    half_weights: bool
    line_search: bool
    casts: list[str]
    """The batch entries and buffers whose cast by the framework is at fault."""
    rebuilds: bool
    """Whether the fault is in a cached tensor, which the real run has already made."""
    defeats_scaler: bool
    is_epoch_end: bool
    flags: Policy
    """The flags that the step ran under. They are kept here, as they change when the step ends and with a cure."""
    title: str = ""
    """The name of the hook that differs, if it is one."""
    switched_kernels: list[str] = field(default_factory=list)
    """The Triton kernels that use TF32 in training, which only their own switch turns off."""
    has_own_autocast: bool = False
    """Whether the user's code has opened the autocast around the step, which no fallback would turn off."""
    caster: Caster = "Lightning"
    is_cured_by_flags: bool = False
    """Whether a replay without the TF32 that the guard's policy allows was free of the difference."""

    @property
    def pins(self) -> list[Pin]:
        """The pins that would cure the running job."""
        return [] if self.search.in_full_graph or self.rebuilds else self.search.pins

    @property
    def is_in_triton(self) -> bool:
        """Whether no part of torch's own work is at fault, and a Triton kernel may be."""
        return bool(self.switched_kernels) and not (self.search.sites or self.search.culprits or self.search.spread)

    @property
    def is_as_far_in_fp32(self) -> bool:
        """Whether FP32 is about as far from float64 as the run is from FP32, in each value that differs."""
        errors = self.float64_errors
        return all(is_as_far(errors.get(name, 0.0), self.readings[name].error) for name in self.over_limit)

    @property
    def harms_training(self) -> bool:
        """Whether the divergence may harm training.

        It does not if the gradient was measured and agrees with FP32, or if the step does not train. Nor is
        harm claimed where FP32 would be no better.
        """
        if self.is_as_far_in_fp32:
            return False
        if self.check.stage != "train" or self.is_epoch_end:
            return self.check.stage == "optimizer"
        if self.line_search or GRADIENT not in self.readings or any(map(is_gradient, self.over_limit)):
            return True
        # Here the gradient is measured by its own size, which may be far under the peak that its reading goes by.
        gradient = self.differences[GRADIENT]
        return relative(gradient.distance, gradient.size) > _AGREES * self.readings[GRADIENT].tolerance.value


def locate(measurement: Measurement, check: Check, is_leader: bool, progress: Callable[[str], None]) -> Divergence:
    """Search for the cause of a divergence. Call it on every rank, and use only the leading rank's result."""
    step = measurement.step
    readings = measurement.readings
    over_limit = measurement.over_limit
    floors = {name: readings[name].limit.value if readings[name].limit.reason else 0.0 for name in over_limit}
    limits = {name: readings[name].limit.value for name in over_limit}
    if (noise := gradient_noise_of_failure(measurement)) and GRADIENT in limits:
        floors[GRADIENT] = noise
        limits[GRADIENT] = max(noise, limits[GRADIENT])
    goals = {name: _goal(readings[name].error, readings[name].tolerance.value, floors[name]) for name in over_limit}
    float64_errors = measurement.float64_errors()
    # No goal is under twice FP32's own error. Any change upstream draws that error anew, and an innocent layer may then
    # seem to help by luck.
    goals = {name: max(goal, 2 * float64_errors.get(name, 0.0)) for name, goal in goals.items()}
    ceilings = {
        name: reading.ceiling for name, reading in readings.items() if name not in limits and not reading.has_flips
    }
    search = CulpritSearch(measurement, goals, limits, ceilings, progress).run(is_leader)
    return Divergence(
        check,
        over_limit,
        measurement.differences,
        readings,
        search=search,
        casts=measurement.harmful_casts(),
        rebuilds=any(_may_hold(type(module), search) for module in step.replay.rebuilds),
        is_epoch_end=step.call.compares == "metrics",
        flags=_flags.read().policy,
        defeats_scaler=measurement.defeats_scaler,
        float64_errors=float64_errors,
        failure=describe_error(measurement.failure) if measurement.failure else None,
        entry=_entry(step.call.function),
        half_weights=bool(half_weight_type(step.modules) or step.framework_casts),
        title=step.call.title if step.position.stage == HOOK else "",
        switched_kernels=sorted(measurement.replayer.switched_kernels),
        caster=step.precision.caster,
        line_search=step.precision.line_search,
        has_own_autocast=step.precision.has_own_autocast,
    )


def _goal(error: float, tolerance: float, noise_floor: float) -> float:
    """Return the error to search down to. It is well under the limit, so that the fix holds on other batches too.

    What is left of a huge error may be FP32's own noise, and to chase that would blame innocent layers.
    """
    return max(min(tolerance / 2, error / 4), noise_floor / 2, min(noise_floor, error / 100))


def _entry(function: Callable[..., object]) -> Culprit | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or origin_of(code.co_filename) != "user":
        return None
    return Culprit(code.co_name, code.co_filename, code.co_firstlineno)


def _may_hold(cls: type, search: SearchResult) -> bool:
    """Return whether the fault may lie in the file that defines ``cls``."""
    file = getattr(inspect.getmodule(cls), "__file__", None)
    return not search.sites or any(site.file == file for site in search.sites)
