"""The verdict, as pure functions of numbers: errors from distances, limits from evidence, alarms from batches.

Above each constant stand its meaning and the case that needs it.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .._replay.replay_values import GRADIENT, LOSS
from .._report.records import Limit
from .._utils.wording import percent

Kind = Literal["gradient", "number", "array"]

# How many recent sizes of a value are kept. A value that hovers on both sides of zero, as a likelihood may, is measured
# against their mean.
RECENT_SIZES = 10
# Any other value is measured against the median of this many recent sizes, if that is larger than its own. One easy
# batch then does not make rounding look large, and huge early losses are soon forgotten.
MEDIAN_OF = 3
# A gradient is measured against at least this share of its peak. A full-batch run that has converged has only rounding
# left in its gradient.
SHARE_OF_PEAK_GRADIENT = 0.01
# A loss under this share of the gradient's norm is measured against a tenth of that norm. A policy gradient's loss is
# zero by construction, and has no unit of its own.
ZERO_LOSS = 1e-5
# A value under ZERO counts as zero if FP32's own rounding moves it by more than the share MOSTLY_NOISE. A logged mean
# of centred values is zero by construction.
ZERO = 1e-6
MOSTLY_NOISE = 0.1

# A limit is raised to this multiple of the measured noise. A healthy ResNet-50's gradient moves up to 1.8 times as far
# as under weight noise.
NOISE_MARGIN = 4
# The largest error that weight noise can excuse, for each kind of value.
MOST_NOISE: dict[Kind, float] = {
    "gradient": 3.0,  # ResNet-50 reaches 175% under bf16. Far beyond, the length is wrong as well as the direction.
    "array": 0.3,  # The logits of a deep network with batch norm need this much.
    "number": 0.0,  # Weight noise reproduces the fault of a trainable pose, or of a long rollout.
}
# The share of the matmul work that the cheapest lines do together. Weight noise does not excuse an error that comes
# from them, since the harmless rounding of a deep network is spread over the rest.
CHEAP_SHARE = 0.1
# A sum may err by this share of the sum of its terms without their signs. A mean of advantages is zero by construction,
# and errs by a rounding of its terms.
SHARE_OF_TERMS = 0.01
# A logged mean of signed terms may err by this share of its standard error. Such a mean, as PPO's approximate KL is,
# varies more than that from its samples alone.
SHARE_OF_STANDARD_ERROR = 0.5
# Flips are few up to this number, or up to this share of a batch's samples, bins or tokens. When bf16 merges ids, half
# of them flip.
FEW_FLIPS = 3
FEW_FLIPS_SHARE = 0.1
# The largest error that flips can excuse in a single number. Wrong neighbours or grid cells in a batch of 4 are few,
# and yet multiply the loss.
MOST_FROM_FLIPS = 1.0
# A value has no limit if two FP32 replays differ by more than this share of its error. Kernels that add in any order
# differ by far less.
UNREPEATABLE = 0.01

# A divergence is confirmed by a net VOTES votes among the last BATCHES batches. Flips err both ways from batch to
# batch, and a fault errs one way.
BATCHES = 5
VOTES = 3
# To confirm a divergence alone, an error has to be this many times its limit, and DECISIVE times its tolerance. The
# first updates of a healthy SOAP optimizer pass a raised limit by a little.
DECISIVE_OVER_NOISE = 3
# An error of this many times its tolerance can confirm a divergence alone. A run so far off should not take another
# step.
DECISIVE = 10
# On the last batch, this many times a default tolerance is enough. A `validate` or `test` of one batch has no further
# batch that could confirm it.
DECISIVE_AT_THE_END = 2
# A change is a cure if it makes an error CURED times smaller and brings it within its limit, or else CURED_IN_PART
# times smaller. Other flags move an error from 16 bits a little, by chance.
CURED = 2
CURED_IN_PART = 10
# Outputs with an error over this share of their tolerance are checked on further batches, which may well be worse.
NEAR = 0.5
# A fix may make another value's error this many times larger, or bring it to this share of its limit. Any change draws
# the rounding anew, which moves a single number most. A prediction is what the user gets, so it may not grow.
NO_WORSE = 1.15
HARMLESS_SHARE: dict[Kind, float] = {"gradient": 1.0, "number": 0.5, "array": 0.1}
# FP32 is as far from float64 as the run is from FP32 if its error is at least this share of the run's. The basis of a
# randomized SVD is arbitrary in both.
AS_FAR = 0.5
# The most values of one stream whose history is kept.
MOST_NAMES = 256


class Difference(NamedTuple):
    """How far one value of a replay is from the reference's."""

    distance: float
    """The norm of the difference. It is infinite where the replay is not finite and the reference is."""
    size: float
    """The norm of the reference."""
    value: float | None = None
    reference: float | None = None
    """The replay's value and the reference's, if they are single numbers."""


class Tolerance(NamedTuple):
    """The relative error over which a check is suspicious."""

    value: float
    is_given: bool = False
    """Whether the user set it. It is then the limit, whatever the noise."""


class Ties(NamedTuple):
    """The near ties that fell the other way, and the error that is left when they are made to fall as in FP32."""

    flips: int
    choices: int
    remaining: float

    def are_harmless(self, err_one_way: bool) -> bool:
        """Return whether the flips may be excused: they are at most half of the choices, and few or not one-sided.

        Near ties are a minority even of a tiny batch.
        """
        return 2 * self.flips <= self.choices and (self.flips <= FEW_FLIPS or not err_one_way)


@dataclass
class Reading:
    """One error, and what further replays have shown about it. All figures are on the error's scale."""

    kind: Kind
    error: float
    tolerance: Tolerance
    direction: int = 0
    """1 for a number that is too high, -1 for one that is too low, and else 0."""
    is_loss: bool = False
    repeat_error: float = 0.0
    """The error between two FP32 replays."""
    fp32_noise: float = 0.0
    """How far FP32 moves when the weights change in their last bits."""
    weight_noise: float = 0.0
    """How far FP32 moves when the weights move by one rounding to the reduced format."""
    float64_error: float = 0.0
    """How far FP32 is from float64."""
    without_cheap_lines: float = math.inf
    """The error with the cheapest lines in FP32."""
    sum_noise: float = 0.0
    """The result of :func:`noise_of_sum`, if the value is a sum of terms with both signs."""
    ties: Ties | None = None
    errs_one_way: bool = False
    """Whether the value was over its tolerance in this direction on all recent batches."""

    @property
    def noise_floor(self) -> float:
        """The error that rounding gives when it is spread over the whole model."""
        return min(NOISE_MARGIN * min(self.weight_noise, self.without_cheap_lines), MOST_NOISE[self.kind])

    @property
    def limit(self) -> Limit:
        """The largest error that passes, with the reason if the evidence has raised it above the tolerance."""
        tolerance = self.tolerance.value
        if self.error <= tolerance or math.isinf(self.error):
            return Limit(tolerance)
        if self.repeat_error > UNREPEATABLE * self.error:
            return Limit(math.inf, f"it differs by {percent(self.repeat_error)} between two FP32 replays too")
        if self.tolerance.is_given:
            return Limit(tolerance)
        limits = [
            Limit(tolerance),
            Limit(NOISE_MARGIN * self.fp32_noise, f"FP32's own rounding moves it by {percent(self.fp32_noise)}"),
            Limit(self.noise_floor, f"one rounding of the weights moves it by {percent(self.weight_noise)} in FP32"),
            Limit(self.sum_noise, "it is near zero beside the terms that it sums"),
        ]
        if is_as_far(self.float64_error, self.error):
            reason = f"FP32 is itself {percent(self.float64_error)} from float64"
            limits.append(Limit(self.float64_error / AS_FAR, reason))
        limit = max(limits, key=lambda limit: limit.value)
        if self.has_flips and self.ties and self.ties.are_harmless(self.errs_one_way):
            reason = f"{self.ties.flips} of {self.ties.choices:,} choices are near ties that fall the other way"
            from_flips = min(self.error - self.ties.remaining, MOST_FROM_FLIPS if self.kind == "number" else math.inf)
            return Limit(limit.value + from_flips, reason)
        return limit

    @property
    def ceiling(self) -> float:
        """The largest error that a fix for another value may leave in this one."""
        limit = self.limit
        share = 1.0 if limit.reason else HARMLESS_SHARE[self.kind]
        return max(NO_WORSE * self.error, share * limit.value)

    @property
    def has_flips(self) -> bool:
        return self.ties is not None and self.ties.flips > 0 and self.ties.remaining < self.error

    @property
    def is_all_flips(self) -> bool:
        """Whether flips explain all of the error above the tolerance.

        One such batch proves nothing, however large its error.
        """
        return self.has_flips and self.ties is not None and self.ties.remaining <= self.tolerance.value

    @property
    def excess(self) -> float:
        """The error as a multiple of its tolerance if it is over its limit, and else 0."""
        return self.error / self.tolerance.value if self.error > self.limit.value else 0.0

    @property
    def vote(self) -> int:
        """This batch's vote for an alarm: 1, -1 or 0. Opposite votes cancel.

        An error over its limit votes in its direction if it may come from flips, and a logged value may hold flips that
        no replay sees, as in NumPy. A loss without flips always votes 1, since a loss at its rounding floor errs both
        ways too. So does a value with a tolerance that the user gave.

        Many flips vote even when they are excused, as a fault may cause them.
        """
        if self.excess:
            may_be_flips = self.has_flips or not self.is_loss
            if may_be_flips and not self.tolerance.is_given:
                return self.direction or 1
            return 1
        has_many_flips = self.has_flips and self.ties is not None and self.ties.flips > FEW_FLIPS
        return self.direction if has_many_flips else 0


def is_cured(reading: Reading, remaining: float) -> bool:
    """Return whether a change has brought an error well under its limit, or has removed nearly all of it."""
    factor = CURED if remaining <= reading.limit.value else CURED_IN_PART
    return math.isfinite(remaining) and factor * remaining <= reading.error


def is_as_far(float64_error: float, error: float) -> bool:
    """Return whether FP32's own error against float64 is about as large as the run's error against FP32."""
    return math.isfinite(error) and float64_error >= AS_FAR * error


def is_few(flips: int, choices: int) -> bool:
    return flips <= max(FEW_FLIPS, FEW_FLIPS_SHARE * choices)


def noise_of_sum(unsigned: float, standard_error: float) -> float:
    """Return the distance that is mere noise in a sum. ``unsigned`` is its size if all terms had one sign."""
    return max(SHARE_OF_TERMS * unsigned, SHARE_OF_STANDARD_ERROR * standard_error)


def is_zero(size: float, distance: float, moved_in_fp32: float) -> bool:
    """Return whether a value is so small that it is only FP32's own noise.

    A distance under ``2**-24`` and under half of the value shows that too: a saturated cross entropy is only a few
    times the spacing of float32 next to 1.
    """
    return size < ZERO and (moved_in_fp32 > MOSTLY_NOISE * size or distance < min(size / 2, 2**-24))


def relative(distance: float, scale: float) -> float:
    """Return ``distance / scale``, or the distance itself if the scale is zero."""
    return distance / scale if scale > 0 else distance


@dataclass
class ErrorHistory:
    """The recent past of one stream of checks."""

    sizes: dict[str, list[float]] = field(default_factory=dict)
    """The recent values in FP32, or their norms, by name."""
    peak_gradient: float = 0.0
    votes: dict[str, list[int]] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_history(state))

    def scales(self, differences: Mapping[str, Difference]) -> dict[str, float]:
        """Return what each distance is divided by to give an error.

        The recent past counts, since a value that is small just now must not make rounding look large.
        """
        scales = {name: self._scale(name, found) for name, found in differences.items()}
        if LOSS in scales and GRADIENT in scales and scales[LOSS] < ZERO_LOSS * differences[GRADIENT].size:
            scales[LOSS] = differences[GRADIENT].size / 10
        return scales

    def _scale(self, name: str, found: Difference) -> float:
        if name == GRADIENT:
            return max(found.size, SHARE_OF_PEAK_GRADIENT * self.peak_gradient)
        recent = [*self.sizes.get(name, ()), _signed_size(found)][-RECENT_SIZES:]
        if min(recent) < 0 < max(recent):
            return max(found.size, statistics.fmean(map(abs, recent)))
        return max(found.size, statistics.median_high(map(abs, recent[-MEDIAN_OF:])))

    def errs_one_way(self, name: str, direction: int) -> bool:
        """Return whether a value has voted in this direction on each of the last ``BATCHES - 1`` batches."""
        return direction != 0 and self.votes.get(name, [])[1 - BATCHES :] == [direction] * (BATCHES - 1)

    def note(self, differences: Mapping[str, Difference], readings: Mapping[str, Reading]) -> None:
        """Add one check's sizes and votes to the history."""
        for name, found in differences.items():
            if name == GRADIENT:
                self.peak_gradient = max(self.peak_gradient, found.size)
            elif name in self.sizes or len(self.sizes) < MOST_NAMES:
                self.sizes[name] = [*self.sizes.get(name, ()), _signed_size(found)][-RECENT_SIZES:]
        for name in {*self.votes, *(name for name in readings if name in self.sizes or name == GRADIENT)}:
            vote = readings[name].vote if name in readings else 0
            self.votes[name] = [*self.votes.get(name, ()), vote][-BATCHES:]

    def confirms(self, name: str, reading: Reading, trains: bool, is_last: bool, is_one_enough: bool = False) -> bool:
        """Return whether a reading confirms that the run diverges. Call :meth:`note` first.

        With ``is_one_enough``, no other batch has to agree.
        """
        votes = self.votes.get(name, [reading.vote])
        is_unanimous = abs(sum(votes)) == len(votes)
        at_the_end = 1 if reading.tolerance.is_given else DECISIVE_AT_THE_END
        is_far_off = reading.excess >= DECISIVE and reading.error >= DECISIVE_OVER_NOISE * reading.limit.value
        is_off_at_the_end = is_last and is_unanimous and reading.excess >= at_the_end
        if (is_far_off or is_off_at_the_end or (is_one_enough and reading.excess)) and not reading.is_all_flips:
            return True
        has_enough_votes = abs(sum(votes)) >= VOTES
        # A validation may be rare and have one batch, so two will do if it has never agreed with FP32.
        has_never_agreed = not trains and is_unanimous and len(votes) > 1
        return bool(reading.excess) and (has_enough_votes or has_never_agreed)

    def wants_more(self, name: str, reading: Reading, found: Difference) -> bool:
        """Return whether further batches could settle a reading. Call :meth:`note` first."""
        votes = self.votes.get(name, [])
        sizes = self.sizes.get(name, [0.0])
        if reading.vote:
            return len(votes) < BATCHES or not {1, -1} <= set(votes)
        is_near_tolerance = NEAR * reading.tolerance.value < reading.error <= reading.tolerance.value
        if reading.kind == "array" and is_near_tolerance and len(votes) < BATCHES:
            return True
        # The value may have hit a rounding floor, which its larger past sizes still hide.
        is_hidden = reading.error <= reading.tolerance.value < relative(found.distance, found.size)
        crosses_zero = min(sizes) <= 0 <= max(sizes)
        return is_hidden and found.size > ZERO and name != GRADIENT and not crosses_zero


def upgrade_history(state: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a saved history to the current layout.

    Version 1 had one list of suspicions for all values. Each value gets that list as its votes.
    """
    if "suspicions" not in state:
        return dict(state)
    votes = {name: [int(vote) for vote in state["suspicions"]] for name in (GRADIENT, *state["sizes"])}
    return {"sizes": state["sizes"], "peak_gradient": state["peak_gradient"], "votes": votes}


def _signed_size(found: Difference) -> float:
    return found.size if found.reference is None else found.reference
