"""The further replays for an error over its tolerance. They gather the evidence that the verdict weighs."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._locate.scopes import Profile
from .._locate.stacks import Selection
from .._replay.gradients import fold
from .._replay.near_ties import DiscreteChoices
from .._replay.replay_values import GRADIENT, LOSS, UPDATE
from .._replay.replayer import NO_HOOKS, ReplayHooks
from .._replay.variants import AS_TRAINED, STRICT, Variant
from .._utils.dispatcher import Arguments, Keywords, Operator
from .._utils.distributed import Aborted
from .measurement import Measurement
from .verdict import CHEAP_SHARE, MOST_NOISE, ZERO, Reading, Ties, is_few, is_zero, noise_of_sum, relative

# The most draws of weight noise. In a small model, or at a kink of the loss, one draw often moves little by chance.
_DRAWS = 3
# The mantissa bits of the noise that stands for FP32's own rounding.
_LAST_BITS = 18
# The most draws of that noise. FP32's rounding is a few whole units in the last place, and often none.
_DRAWS_OF_LAST_BITS = 16
# A gradient's distance is tiny below this share of the loss. Only then are those draws worth making.
_TINY_GRADIENT = 1e-4
# The mantissa bits of noise that moves a weight to a neighbouring float32 at most.
_TO_NEIGHBOUR = 22
# One draw rules that noise out as the cause of an error that is this many times what the draw moved.
_FAR_ABOVE_NOISE = 100
_FOLDED_FOR_NOISE = 2**14
_SCALES = ("mul", "div", "neg", "clone", "_to_copy", "add", "sub")


class NoiseTests:
    """The tests for noise. Each runs only while some rank has an error over its limit that the test could explain."""

    def __init__(self, measurement: Measurement) -> None:
        self._measurement = measurement
        self._readings = measurement.readings
        self._step = measurement.step

    def run(self) -> None:
        if not self._is_wanted(lambda name, reading: True, given_too=True):
            return
        self._test_zeros()
        if not self._step.precision.line_search:  # A line search cannot absorb noise, however harmless the source.
            self._test_weight_noise()
        self._test_fp32_noise()
        self._test_float64()
        if self._is_wanted(lambda name, reading: True, given_too=True):
            self._test_ties(self._replay_in_fp32())

    def _is_wanted(self, applies: Callable[[str, Reading], bool], given_too: bool = False) -> bool:
        """Return whether any rank has a finite error over its limit to which a test applies.

        An error with a tolerance that the user gave counts only with ``given_too``.
        """
        wanted = []
        for name, reading in self._readings.items():
            is_over = reading.excess and math.isfinite(reading.error)
            may_be_excused = given_too or not reading.tolerance.is_given
            if is_over and may_be_excused and applies(name, reading):
                wanted.append(name)
        return self._measurement.ranks.any("noise", wanted)

    def _errors(self, variant: Variant, hooks: ReplayHooks = NO_HOOKS) -> list[tuple[Reading, float]]:
        """Replay a variant, and pair each reading with its error there, where that is finite."""
        errors = self._measurement.errors_of(variant, hooks)
        finite = {name: error for name, error in errors.items() if math.isfinite(error)}
        return [(reading, finite[name]) for name, reading in self._readings.items() if name in finite]

    def _test_zeros(self) -> None:
        """Find the values that are zero by construction, and take their distance as their error.

        Such a value is FP32's own noise, so it is treated as an exact zero is.
        """
        measurement = self._measurement
        tiny = {name: found for name, found in measurement.differences.items() if 0 < found.size < ZERO}
        for seed in range(_DRAWS):
            if not self._is_wanted(lambda name, reading: name in tiny and reading.kind != "gradient", given_too=True):
                break
            for name, moved in measurement.errors_of(Variant(torch.float32, _LAST_BITS, seed)).items():
                reading = self._readings[name]
                if name not in tiny or reading.kind == "gradient":
                    continue
                if is_zero(tiny[name].size, tiny[name].distance, moved * measurement.scales[name]):
                    measurement.scales[name] = 1.0
                    reading.error = tiny.pop(name).distance

    def _test_weight_noise(self) -> None:
        """Measure how far each value moves in FP32 when the weights move by one rounding.

        Some models, deep ReLU networks above all, move as far as their error for any weights that are one rounding
        away. If that excuses an error, also measure what is left of it with the cheapest lines in FP32.
        """
        measurement = self._measurement
        for seed in range(_DRAWS):
            if not self._is_wanted(partial(_needs_weight_noise, is_first_draw=seed == 0)):
                break
            # Folding the reference's gradient frees memory for the noisy weights.
            fold(measurement.reference().gradient, _FOLDED_FOR_NOISE)
            for reading, moved in self._errors(Variant(torch.float32, measurement.mantissa_bits, seed)):
                reading.weight_noise = max(reading.weight_noise, moved)
        excused = [
            reading
            for reading in self._readings.values()
            if reading.tolerance.value < reading.error <= reading.noise_floor and not reading.excess
        ]
        if measurement.ranks.any("excused", excused):
            profile = Profile(self._step.modules)
            measurement.replayer.run(AS_TRAINED, hooks=ReplayHooks(profile.observe, forward_only=True))
            cheap = Selection(profile.stacks, profile.cheap_lines(CHEAP_SHARE))
            for reading, remaining in self._errors(AS_TRAINED, ReplayHooks(selector=cheap)):
                reading.without_cheap_lines = remaining

    def _test_fp32_noise(self) -> None:
        """Measure how far a tiny gradient, and the loss, move in FP32 when the weights change in their last bits.

        The gradient of a saturated loss is what is left of a cancellation, in FP32 too. After an ill-conditioned solve,
        two FP32 runs are as far apart as the run is from FP32.
        """
        found = self._measurement.differences
        is_tiny = GRADIENT in found and LOSS in found and found[GRADIENT].distance < _TINY_GRADIENT * found[LOSS].size
        for seed in range(_DRAWS_OF_LAST_BITS):
            if not self._is_wanted(lambda name, reading: is_tiny and name == GRADIENT):
                break
            _note_fp32_noise(self._errors(Variant(torch.float32, _LAST_BITS, seed)))
        for seed in range(_DRAWS):
            if not self._is_wanted(partial(_needs_fp32_noise, is_first_draw=seed == 0)):
                break
            errors = self._errors(Variant(torch.float32, _TO_NEIGHBOUR, seed))
            _note_fp32_noise([(reading, moved) for reading, moved in errors if reading.is_loss])

    def _test_float64(self) -> None:
        """Measure how far an optimizer's update in FP32 is from float64's.

        A low-rank optimizer's basis can be arbitrary, so that any change of the last bits gives another update.
        """
        if self._is_wanted(lambda name, reading: name == UPDATE):
            error = self._measurement.float64_errors().get(UPDATE, 0.0)
            if UPDATE in self._readings and math.isfinite(error):
                self._readings[UPDATE].float64_error = error

    def _replay_in_fp32(self) -> DiscreteChoices:
        """Replay in FP32 again, note each value's repeat error and the noise of its sum, and return the choices made.

        A timing, or a draw from a source that no seed reaches, differs between two FP32 replays too.
        """
        choices = DiscreteChoices(is_few)
        sums = _Sums(self._step.position.stage != "train")
        measurement = self._measurement

        def observe(*call: Any) -> None:
            choices.keep(*call)
            sums.observe(*call)

        errors = measurement.errors_of(STRICT, ReplayHooks(observe))
        for name, reading in self._readings.items():
            # A number that no float32 kernel gave, such as a timing, may repeat itself closely by chance.
            value = measurement.reference().values.get(name)
            repeat_error = errors.get(name, 0)
            is_beyond_float32 = isinstance(value, float) and float(np.float32(value)) != value
            if is_beyond_float32 and repeat_error > 1e-6:
                repeat_error = max(repeat_error, reading.error)
            reading.repeat_error = repeat_error
            reading.sum_noise = relative(sums.of(measurement.differences[name].reference), measurement.scales[name])
        return choices

    def _test_ties(self, choices: DiscreteChoices) -> None:
        """Replay as trained with the choices of FP32 imposed, and note the flips and the error that is left.

        An accuracy, a sampled token or a mined triplet jumps when a near tie falls the other way.
        """
        # Whether an optimizer's iteration has converged is a choice too, but then its flip is the fault.
        if self._is_wanted(lambda name, reading: bool(choices) and not self._measurement.iterates_otherwise):
            errors = self._errors(AS_TRAINED, ReplayHooks(choices.impose))
            flipped = [name for name, flips in choices.flips.items() if flips]
            if all(is_few(choices.flips[name], choices.totals[name]) for name in flipped):
                total = sum(choices.totals[name] for name in flipped)
                for reading, remaining in errors:
                    reading.ties = Ties(choices.flips.total(), total, remaining)


def _note_fp32_noise(errors: list[tuple[Reading, float]]) -> None:
    for reading, moved in errors:
        reading.fp32_noise = max(reading.fp32_noise, moved)


def _needs_weight_noise(name: str, reading: Reading, is_first_draw: bool) -> bool:
    """Return whether to draw weight noise for an error. The search needs one draw even if no noise could explain it."""
    return reading.error < MOST_NOISE[reading.kind] or (is_first_draw and reading.kind != "number")


def _needs_fp32_noise(name: str, reading: Reading, is_first_draw: bool) -> bool:
    return reading.is_loss and (is_first_draw or reading.error < _FAR_ABOVE_NOISE * reading.fp32_noise)


def gradient_noise_of_failure(measurement: Measurement) -> float:
    """Return how far from FP32's the gradient of a cured step may be, for a step that raises.

    Such a step has had no tests for noise. For any other step the result is 0.
    """
    errors: dict[str, float] = {}
    if measurement.ranks.any("failure", measurement.failure is not None and GRADIENT in measurement.readings):
        with suppress(Aborted), measurement.ranks.sync_errors():
            errors = measurement.errors_of(Variant(torch.float32, measurement.mantissa_bits, 0))
    if GRADIENT not in errors:
        return 0.0
    return replace(measurement.readings[GRADIENT], weight_noise=errors[GRADIENT]).noise_floor


class _Sums:
    """The noise of each single number that comes from a sum or a mean of terms with both signs.

    With ``has_samples``, the terms of a mean are taken for samples.
    """

    def __init__(self, has_samples: bool) -> None:
        self._has_samples = has_samples
        self._by_value: dict[float, float] = {}

    def of(self, value: float | None) -> float:
        return self._by_value.get(abs(value), 0.0) if value is not None else 0.0

    def observe(self, operator: Operator, args: Arguments, kwargs: Keywords, result: Any) -> None:
        if not (isinstance(result, Tensor) and result.numel() == 1 and result.is_floating_point()):
            return
        name = operator.overloadpacket.__name__
        if name in ("sum", "mean"):
            size = self._of_reduction(name, args[0], result.item())
        elif name in _SCALES and all(map(_is_real, args[:2])):
            values = [arg.item() if isinstance(arg, Tensor) else arg for arg in args[:2]]
            sizes = [self.of(value) for value in values]
            size = max(sizes)
            if name == "mul":
                size = max(sizes[0] * abs(values[1]), sizes[1] * abs(values[0]))
            elif name == "div":
                size = sizes[0] / (abs(values[1]) or math.inf)
        else:
            return
        if size and math.isfinite(size):
            self._by_value[abs(result.item())] = size

    def _of_reduction(self, name: str, terms: Tensor, result: float) -> float:
        if not (terms.is_floating_point() and terms.layout == torch.strided and terms.numel() > 1):
            return 0.0
        unsigned = getattr(terms.abs(), name)().item()
        variance = terms.var().item() / terms.numel() if name == "mean" and self._has_samples else 0.0
        return noise_of_sum(unsigned, math.sqrt(variance)) if unsigned > 1.5 * abs(result) else 0.0


def _is_real(value: object) -> bool:
    return not value.is_complex() if isinstance(value, Tensor) else isinstance(value, (int, float))
