"""The tolerance for each value of a step: the user's, or the default."""

import math
from dataclasses import dataclass

from .._options import Options
from .._replay.replay_values import GRADIENT, LOSS, OPERATIONS, UPDATE, VARIATION
from .verdict import Tolerance

WEIGHT_GRADIENT = "gradient of "
"""The prefix of the name of one weight's gradient."""
MORE_OPERATIONS = Tolerance(1.5)
"""The tolerance for the number of matmuls, which may be two and a half times that of FP32."""
_OF_VARIATION = 0.02  # It is below that of the output itself, as a model's skill is a small part of what varies.


@dataclass(frozen=True)
class Tolerances:
    """The tolerances of one check.

    Args:
        has_half_products: Whether the step's matmuls run in 16 bits.
        line_search: Whether its optimizer is L-BFGS.
        has_float8: Whether any of its layers run in float8.
    """

    options: Options
    has_half_products: bool
    line_search: bool
    has_float8: bool = False

    @property
    def loss(self) -> Tolerance:
        return _given_or(self.options.loss_tolerance, 0.1)

    @property
    def gradient(self) -> Tolerance:
        if self.has_half_products or self.has_float8:
            default = 0.3
        elif self.line_search and self.options.may_cure:
            default = 0.01  # L-BFGS does not make up for the steps that noise has cost it, so a cure has to come early.
        else:
            default = 0.1
        return _given_or(self.options.grad_tolerance, default)

    @property
    def metric(self) -> Tolerance:
        """The tolerance for a logged value that has none of its own."""
        given = self.options.metric_tolerance
        return _given_or(given if isinstance(given, float) else None, 0.15 if self.has_float8 else 0.05)

    def of(self, name: str) -> Tolerance:
        if is_gradient(name):
            return self.gradient
        if is_loss(name):
            return self.loss
        output = name.removeprefix(VARIATION)
        default = self.metric.value
        if name == OPERATIONS:
            return MORE_OPERATIONS
        if output != name and not self.has_float8:
            default = _OF_VARIATION
        return _given_or(self.options.tolerance_of(output), default)

    def is_off(self, name: str) -> bool:
        return not (is_gradient(name) or is_loss(name)) and self.of(name).value == math.inf


def is_gradient(name: str) -> bool:
    """Return whether a reading is of a gradient, or of an optimizer's update, which is judged the same way."""
    return name in (GRADIENT, UPDATE) or name.startswith(WEIGHT_GRADIENT)


def is_loss(name: str) -> bool:
    """Return whether a reading is of a loss. Under manual optimization a step may have several."""
    return name == LOSS or (name.startswith("loss ") and name.removeprefix("loss ").isdigit())


def _given_or(given: float | None, default: float) -> Tolerance:
    return Tolerance(default) if given is None else Tolerance(given, is_given=True)
