"""Turns distances into errors, and errors into a verdict."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from .._options import Options
from .._replay.recording import GRADIENT, LOSS
from .._replay.step import Step
from .distance import Difference

_RECENT = 10
_SHARE_OF_PEAK_GRADIENT = 0.01
_ZERO_LOSS = 1e-5
_DECISIVE = 10
_DECISIVE_AT_THE_END = 2
_MOST_VALUES = 256


@dataclass(frozen=True)
class Tolerances:
    """The relative errors that count as a difference, with the defaults filled in."""

    loss: float
    gradient: float
    metric: float

    @classmethod
    def choose(cls, options: Options, step: Step) -> "Tolerances":
        # L-BFGS does not make up for the steps that noise has cost it, so a cure has to come early.
        cures_early = step.line_search and options.on_divergence in ("pin", "fallback")
        gradient = options.grad_tolerance or (0.3 if step.half else 0.01 if cures_early else 0.1)
        return cls(options.loss_tolerance or 0.1, gradient, options.metric_tolerance or 0.05)

    def of(self, name: str) -> float:
        if name == GRADIENT:
            return self.gradient
        return self.loss if name == LOSS or name.startswith("loss ") else self.metric


@dataclass
class ErrorHistory:
    """The recent past of one stream of checks."""

    sizes: dict[str, list[float]] = field(default_factory=dict)
    peak_gradient: float = 0.0
    suspicions: list[bool] = field(default_factory=list)

    def scales(self, differences: Mapping[str, Difference]) -> dict[str, float]:
        """What each distance is divided by. A value that is small just now must not make rounding look large."""
        scales = {}
        for name, difference in differences.items():
            recent = [*self.sizes.get(name, ())[1 - _RECENT :], difference.size]
            scales[name] = max(sum(recent) / len(recent), difference.size)
        if GRADIENT in differences:
            gradient = differences[GRADIENT].size
            scales[GRADIENT] = max(gradient, _SHARE_OF_PEAK_GRADIENT * self.peak_gradient)
            # A loss that is zero by construction, as a policy gradient's, takes its unit from its gradient.
            if LOSS in scales and scales[LOSS] < _ZERO_LOSS * gradient:
                scales[LOSS] = 0.1 * gradient
        return scales

    def note(self, differences: Mapping[str, Difference], suspicious: bool) -> None:
        for name, difference in differences.items():
            if name == GRADIENT:
                self.peak_gradient = max(self.peak_gradient, difference.size)
            elif name in self.sizes or len(self.sizes) < _MOST_VALUES:
                self.sizes[name] = [*self.sizes.get(name, ()), difference.size][-_RECENT:]
        self.suspicions = [*self.suspicions, suspicious][-5:]

    def confirms(self, ratio: float, training: bool, no_more_to_come: bool) -> bool:
        """Whether the latest reading, ``ratio`` times its tolerance, settles that the run diverges."""
        if ratio >= (_DECISIVE_AT_THE_END if no_more_to_come and all(self.suspicions[-2:]) else _DECISIVE):
            return True
        needed, among = (3, 5) if training else (2, 3)
        return self.suspicions[-1] and sum(self.suspicions[-among:]) >= needed


def errors(differences: Mapping[str, Difference], scales: Mapping[str, float]) -> dict[str, float]:
    return {name: _ratio(differences[name].distance, scale) for name, scale in scales.items() if name in differences}


def few_samples(found: Difference, batch_size: float) -> float:
    """How far a count, a share or a percentage moves when three samples and one in a hundred fall the other way."""
    if found.value is None or found.reference is None:
        return min(0.5, 3 / batch_size + 0.01) * found.size
    values = found.value, found.reference
    largest = max(map(abs, values))
    if largest > 1 and all(value.is_integer() for value in values):
        return max(3.0, 0.01 * batch_size, min(0.5, 3 / batch_size) * 100 if largest <= 100 else 0)
    whole = 1 if largest <= 1 else 100
    # A precision is a share of fewer things than the batch holds, and a token accuracy of more.
    fractions = [Fraction(value / whole).limit_denominator(2000) for value in values]
    if all(math.isclose(part * whole, value, rel_tol=2e-7) for part, value in zip(fractions, values, strict=True)):
        batch_size = max(part.denominator for part in fractions)
    elif found.distance < 1e-3 and found.size > 1e-6:  # Too fine for a count. It merely ignores the nudge.
        return 0.0
    return min(0.5, 3 / batch_size + 0.01) * whole


def _ratio(distance: float, scale: float) -> float:
    if scale > 0:
        return distance / scale
    # Against an exact zero nothing is relative, so the error is the distance itself.
    return distance if math.isfinite(distance) else math.inf
