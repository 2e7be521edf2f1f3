"""The verdict on bare numbers. Each constant is held from both sides, so that it cannot change unnoticed."""

import math
import random

import pytest

from lightning_precision_guard._check.verdict import (
    Difference,
    ErrorHistory,
    Reading,
    Ties,
    Tolerance,
    is_cured,
    is_few,
    is_zero,
    noise_of_sum,
)
from lightning_precision_guard._replay.replay_values import GRADIENT, LOSS

DEFAULT, GIVEN = Tolerance(0.1), Tolerance(0.1, is_given=True)


def number(reference, distance=0.0):
    return Difference(distance, abs(reference), reference + distance, reference)


def scale_after(values, name=LOSS):
    history = ErrorHistory()
    for value in values[:-1]:
        history.note({name: number(value)}, {})
    return history.scales({name: number(values[-1])})[name]


def test_a_value_that_crosses_zero_has_the_size_of_its_last_ten():
    assert scale_after([-1.0] + [0.0] * 8 + [0.01]) == pytest.approx(0.101)
    assert scale_after([-1.0] + [0.0] * 9 + [0.01]) == 0.01


def test_one_easy_batch_does_not_shrink_the_scale_and_huge_early_losses_are_forgotten():
    assert scale_after([1e6, 1e6, 0.01, 1.0, 1.0, 0.01]) == 1.0
    assert scale_after([0.01, 0.01, 1.0, 1.0, 0.01]) == 1.0
    assert scale_after([1e6, 1e6, 1e6, 0.01, 0.01]) == 0.01


def test_a_converged_gradient_is_measured_by_a_hundredth_of_its_peak():
    assert (scale_after([50.0, 0.1], GRADIENT), scale_after([50.0, 0.6], GRADIENT)) == (0.5, 0.6)


def test_a_loss_that_is_zero_by_construction_is_measured_by_its_gradient():
    def scale(loss):
        return ErrorHistory().scales({LOSS: number(loss), GRADIENT: Difference(0.0, 100.0)})[LOSS]

    assert (scale(0.9e-3), scale(1.1e-3)) == (10.0, 1.1e-3)


def test_what_counts_as_zero():
    assert is_zero(0.9e-6, 1.0, moved_in_fp32=1e-7)
    assert not is_zero(1.1e-6, 0.0, moved_in_fp32=1e-6)
    assert not is_zero(0.9e-6, 1.0, moved_in_fp32=0.8e-7)
    assert [is_zero(0.9e-6, distance, 0.0) for distance in (5.9e-8, 6e-8)] == [True, False]
    assert [is_zero(1e-8, distance, 0.0) for distance in (4.9e-9, 5.1e-9)] == [True, False]


@pytest.mark.parametrize(
    ("kind", "evidence", "limit"),
    [
        ("gradient", {}, 0.1),
        ("gradient", {"weight_noise": 0.2}, 0.8),
        ("gradient", {"weight_noise": 5.0}, 3.0),
        ("array", {"weight_noise": 5.0}, 0.3),
        ("number", {"weight_noise": 5.0}, 0.1),
        ("gradient", {"weight_noise": 5.0, "without_cheap_lines": 0.2}, 0.8),
        ("gradient", {"weight_noise": 5.0, "without_cheap_lines": 0.001}, 0.1),
        ("gradient", {"fp32_noise": 1.0}, 4.0),
        ("number", {"sum_noise": noise_of_sum(70.0, 1.0)}, 0.7),
        ("number", {"sum_noise": noise_of_sum(1.0, 1.4)}, 0.7),
    ],
)
def test_the_limit_and_its_reason(kind, evidence, limit):
    under, over = (Reading(kind, limit * factor, DEFAULT, **evidence) for factor in (0.99, 1.01))
    assert (under.excess, over.excess) == (0, pytest.approx(10.1 * limit))
    assert under.limit.value == pytest.approx(limit)
    assert bool(under.limit.reason) == (limit > 0.1)
    assert Reading(kind, 0.11, GIVEN, **evidence).excess


def test_a_value_that_differs_between_fp32_replays_has_no_limit():
    assert not Reading("number", 1.0, GIVEN, repeat_error=0.011).excess
    assert Reading("number", 1.0, DEFAULT, repeat_error=0.009).excess


def test_what_counts_as_few_flips():
    assert [is_few(*given) for given in ((3, 4), (4, 8), (100, 1000), (101, 1000))] == [True, False, True, False]


def test_flips_are_excused_unless_many_of_them_err_one_way():
    def excess(flips, remaining=0.05, tolerance=DEFAULT, **more):
        return Reading("number", 0.5, tolerance, 1, ties=Ties(flips, 100, remaining), **more).excess

    assert (excess(4), excess(3, errs_one_way=True)) == (0, 0)
    assert excess(4, errs_one_way=True) == excess(4, remaining=0.11) == excess(1, tolerance=GIVEN) == 5


def test_most_of_a_tiny_batch_are_no_near_ties():
    assert [bool(Reading("number", 0.5, DEFAULT, ties=Ties(2, size, 0.0)).excess) for size in (3, 4)] == [True, False]


def alarms(errors, trains=True, is_last=False, tolerance=DEFAULT, **evidence):
    """For each batch, whether it confirms. An error's sign is its direction."""
    history, found = ErrorHistory(), []
    for error in errors:
        direction = int(math.copysign(1, error))
        one_way = history.errs_one_way("value", direction)
        reading = Reading("number", abs(error), tolerance, direction, errs_one_way=one_way, **evidence)
        history.note({"value": number(1.0, error)}, {"value": reading})
        found.append(history.confirms("value", reading, trains, is_last))
    return found


def test_three_of_five_batches_confirm():
    assert alarms([0.2, 0, 0.2, 0, 0.2]) == [False] * 4 + [True]
    assert not any(alarms([0.2, 0, 0, 0.2, 0, 0.2]))


def test_one_batch_confirms_if_it_is_far_off_or_the_last():
    assert (alarms([0.99]), alarms([1.01]), alarms([math.inf])) == ([False], [True], [True])
    assert (alarms([0.19], False, is_last=True), alarms([0.21], False, is_last=True)) == ([False], [True])


def test_one_batch_has_to_be_far_over_a_raised_limit_too():
    assert [alarms([error], sum_noise=1.0) for error in (2.9, 3.1)] == [[False], [True]]


def test_a_tolerance_of_the_users_holds_on_the_last_batch():
    assert alarms([0.11], False, is_last=True, tolerance=GIVEN) == [True]


def test_two_validation_batches_confirm_if_none_has_agreed():
    assert alarms([0.2, 0.2], trains=False) == [False, True]
    assert not any(alarms([0, 0.2, 0.2], trains=False))


def test_a_logged_value_that_errs_both_ways_needs_a_tolerance_of_the_users_and_a_loss_does_not():
    errors = [0.2, -0.2, 0.2, -0.2, 0.2]
    assert not any(alarms(errors))
    assert alarms(errors, tolerance=GIVEN)[2]
    assert alarms(errors, is_loss=True)[2]


def test_many_flips_confirm_on_the_fifth_batch_that_errs_one_way():
    assert alarms([0.2] * 5, ties=Ties(8, 100, 0.0)) == [False] * 4 + [True]
    assert not any(alarms([0.2, 0.2, -0.2] * 4, ties=Ties(8, 100, 0.0)))


def test_few_flips_that_multiply_a_number_confirm_on_the_third_batch():
    assert alarms([50, 50, 50], ties=Ties(1, 4, 0.0)) == [False, False, True]
    assert (alarms([1.09] * 3, ties=Ties(1, 4, 0.0))[2], alarms([1.11] * 3, ties=Ties(1, 4, 0.0))[2]) == (False, True)


def test_more_batches_are_wanted_while_a_larger_past_may_hide_a_floor():
    history, found = ErrorHistory(), number(1.0, 0.5)
    for past in (number(1e6), number(1e6), found):
        history.note({LOSS: past}, {})
    assert history.wants_more(LOSS, Reading("number", 5e-7, DEFAULT), found)
    assert not history.wants_more(LOSS, Reading("number", 5e-8, DEFAULT), number(1.0, 0.05))


@pytest.mark.parametrize("seed", range(5))
def test_a_larger_error_is_never_quieter(seed):
    draw = random.Random(seed)

    def some():
        return draw.choice([0.0, 10 ** draw.uniform(-3, 3)])

    for _ in range(500):
        names = ("repeat_error", "fp32_noise", "weight_noise", "without_cheap_lines", "sum_noise")
        evidence = {name: some() for name in names}
        kind, tolerance = draw.choice(["gradient", "array", "number"]), draw.choice([DEFAULT, GIVEN])
        flips, left = draw.choice([0, 2, 8]), draw.random()
        readings = [
            Reading(kind, error, tolerance, 1, ties=Ties(flips, 100, left * error), **evidence)
            for error in sorted(10 ** draw.uniform(-3, 6) for _ in range(8))
        ]
        excesses = [reading.excess for reading in readings]
        assert excesses == sorted(excesses)
        assert all(r.excess or r.limit.reason or r.error <= tolerance.value for r in readings)


@pytest.mark.parametrize(
    ("error", "remaining", "cured"),
    [
        (0.15, 0.07, True),
        (0.15, 0.08, False),
        (5, 0.45, True),
        (5, 0.55, False),
        (math.inf, 3, True),
        (math.inf, math.inf, False),
    ],
)
def test_other_flags_cure_if_they_halve_an_error_to_under_its_limit_or_leave_a_tenth(error, remaining, cured):
    assert is_cured(Reading("number", error, DEFAULT), remaining) == cured
