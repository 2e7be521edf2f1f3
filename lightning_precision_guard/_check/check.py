"""One check from start to end, for the guard and for ``audit`` alike."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

import torch

from .._flags.override import overriding
from .._locate.scopes import WorkCount
from .._options import Options
from .._policy import Policy
from .._replay.replayer import Adjustments, Replayer, ReplayHooks
from .._replay.step import UPDATING_STAGES, Step
from .._replay.variants import AS_TRAINED, Variant
from .._report.records import Check
from .._utils.distributed import Aborted, RankGroup
from .divergence import Divergence, locate
from .measurement import MANTISSA_BITS, Measurement
from .noise_tests import NoiseTests
from .verdict import ErrorHistory, is_cured


class CheckResult(NamedTuple):
    """What a check found. Except for ``unchecked``, ``adjustments`` and ``needs_half``, it is the same on all ranks."""

    check: Check | None
    """The record of the worst rank, or None if there was nothing to compare."""
    divergence: Divergence | None
    wants_follow_up: bool
    """Whether a reading is still in doubt, and another batch follows on every rank."""
    unchecked: list[str]
    adjustments: Adjustments
    is_reduced: bool = True
    """False if the step turned out to round nothing."""
    is_confirmed: bool = False
    needs_half: bool = False
    """Whether some of the step cannot run in float32."""
    iterates_otherwise: bool = False
    """Whether an optimizer makes another number of matmuls than in FP32, on any rank."""


class _RankResult(NamedTuple):
    """One rank's result."""

    has_reading: bool
    is_confirmed: bool
    excess: float
    wants_more: bool
    check: Check
    has_next: bool
    iterates_otherwise: bool

    @property
    def severity(self) -> tuple[bool, bool, float, float]:
        """The key by which the ranks' results are ordered, the worst last. Sharded ranks share one gradient."""
        return self.has_reading, self.is_confirmed, self.excess, self.check.loss_error or 0.0


def run_check(
    step: Step,
    ranks: RankGroup,
    options: Options,
    format: str,
    *,
    confirms: Literal["repeated", "single", "infinite"],
    history: ErrorHistory | None = None,
    adjustments: Adjustments | None = None,
    failure: BaseException | None = None,
    locates: bool = True,
    other_flags: Policy | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> CheckResult:
    """Replay a step, compare it with FP32, agree on a verdict, and find the cause. Call it on every rank.

    Raises :class:`Aborted`, on every rank alike, if the step cannot be replayed.

    Args:
        step: The step.
        ranks: The ranks that check together.
        options: The options that hold the tolerances.
        format: The name of what is compared with FP32.
        confirms: What makes a divergence: several errors over their limit, one, or one that is infinite.
        history: The recent checks of such steps. Only a "repeated" check adds to it.
        adjustments: What earlier replays of such steps needed.
        failure: What the real step raised.
        locates: Whether to search for the cause of a confirmed divergence.
        other_flags: Flags to try on a divergence. If they cure it, the search runs whatever ``locates`` says.
        progress: Called with news of a long search.
    """
    history = history or ErrorHistory()
    measurement = Measurement(step, ranks, history, options, failure, adjustments)
    if not (step.precision.is_reduced or measurement.has_float8 or measurement.adjuster.lowers_precision()):
        return CheckResult(None, None, False, measurement.unchecked, measurement.replayer.adjustments, is_reduced=False)
    measurement.run(partial(_verify_and_test_noise, measurement))

    readings = measurement.readings
    differences = measurement.differences
    wants_more = False
    excess = max((reading.excess for reading in readings.values()), default=0.0)
    is_confirmed = math.isinf(excess) if confirms == "infinite" else excess > 0
    if confirms == "repeated" and readings:
        history.note(differences, readings)
        is_confirmed = any(_confirms(measurement, name, options) for name in readings)
        wants_more = any(history.wants_more(name, reading, differences[name]) for name, reading in readings.items())

    own = _RankResult(
        bool(readings),
        is_confirmed,
        excess,
        wants_more,
        measurement.as_check(format),
        step.position.has_next,
        measurement.iterates_otherwise,
    )
    results: list[_RankResult] = ranks.all_gather("result", own)
    leader = max(range(len(results)), key=lambda rank: results[rank].severity)
    worst = results[leader]

    divergence = None
    is_leader = not ranks.is_distributed or leader == ranks.rank
    flags_cure = False
    if worst.is_confirmed and other_flags:
        cures_here = _is_cured_by(other_flags, measurement)
        flags_cure = ranks.any("flags cure", cures_here and own.is_confirmed)
    if worst.is_confirmed and (locates or flags_cure):
        divergence = locate(measurement, worst.check, is_leader, progress)
        divergence.is_cured_by_flags = flags_cure
        measurement.replayer.abort_after_cuda_error()
        divergence = ranks.all_gather("divergence", divergence if is_leader else None)[leader]
    return CheckResult(
        check=worst.check if worst.has_reading else None,
        divergence=divergence,
        wants_follow_up=any(result.wants_more for result in results) and all(result.has_next for result in results),
        unchecked=measurement.unchecked,
        adjustments=measurement.replayer.adjustments,
        is_confirmed=worst.is_confirmed,
        needs_half=measurement.needs_half,
        iterates_otherwise=any(result.iterates_otherwise for result in results),
    )


def _confirms(measurement: Measurement, name: str, options: Options) -> bool:
    """Return whether one reading confirms a divergence, given the history that already holds it."""
    position = measurement.step.position
    reading = measurement.readings[name]
    trains = position.stage in UPDATING_STAGES
    # A later cure would not take back what an evaluation has returned or logged by then.
    saves_results = options.pins_or_falls_back and not trains
    is_last = position.is_final and (saves_results or not position.has_next)
    is_one_enough = (saves_results and reading.kind == "array") or measurement.iterates_otherwise
    return measurement.history.confirms(name, reading, trains, is_last, is_one_enough)


def _verify_and_test_noise(measurement: Measurement) -> None:
    if verify := measurement.step.call.verify:
        verify(measurement.replayer)
    NoiseTests(measurement).run()


def _is_cured_by(flags: Policy, measurement: Measurement) -> bool:
    """Return whether a replay as trained, but under other flags, cures any error that is over its limit."""
    errors: dict[str, float] = {}
    with suppress(Aborted), measurement.ranks.sync_errors(), overriding(flags):
        errors = measurement.errors_of(AS_TRAINED)
    return any(is_cured(measurement.readings[name], errors.get(name, math.inf)) for name in measurement.over_limit)


def count_work(step: Step, ranks: RankGroup, work: WorkCount) -> bool:
    """Replay the step as trained, with ``work`` counting its operators. Return whether it uses 16 bits."""
    replayer = Replayer(step, ranks)
    with ranks.sync_errors():
        replayer.run(AS_TRAINED, hooks=ReplayHooks(work))
    return bool(replayer.half)


def depends_on_rounded_weights(step: Step, ranks: RankGroup, options: Options) -> bool:
    """Return whether one rounding of the weights is enough, in FP32, to give much of an error over its limit."""
    measurement = Measurement(step, ranks, ErrorHistory(), options)
    measurement.run(lambda: None)
    with ranks.sync_errors():
        draws = [measurement.errors_of(Variant(torch.float32, MANTISSA_BITS[None], seed)) for seed in range(2)]
    over = measurement.over_limit
    readings = measurement.readings
    moved = {name: max(errors.get(name, 0) for errors in draws) for name in over}
    return ranks.any(
        "gap", [name for name in over if moved[name] > max(readings[name].tolerance.value, readings[name].error / 10)]
    )
