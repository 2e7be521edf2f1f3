"""Axes that stay readable from 0 to 1e308. Each maps a finite value to a place between 0 and 1."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .summary import percent

_TICKS = 5
_WIDE = 1e3


class Scale(NamedTuple):
    place: Callable[[float], float]
    ticks: list[tuple[float, str]]
    """Each tick's place and label."""
    kind: str = ""


def for_steps(steps: list[int]) -> Scale:
    low, high = min(steps), max(steps)
    place = _between(low, high, margin=0.025)
    return Scale(place, [(place(tick), f"{tick:.0f}") for tick in _round_values(low, high, 8, whole=True)])


def for_losses(values: list[float]) -> Scale:
    """Linear, unless that would flatten most of the values against a few huge ones."""
    low, high = min(values, default=0.0), max(values, default=0.0)
    sizes = sorted(abs(value) for value in values if value)
    if sizes and (sizes[-1] > _WIDE * sizes[len(sizes) // 10] or not 1e-100 < sizes[-1] < 1e100):
        return _signed_log(low, high, _decade(sizes[len(sizes) // 10]))
    # Curves that agree to float32's last digits would otherwise be pulled apart over the whole height.
    slack = max(0.0, 0.01 * (sizes[-1] if sizes else 100.0) - (high - low)) / 2
    place = _between(low - slack, high + slack)
    return Scale(place, [(place(tick), f"{tick:.5g}") for tick in _round_values(low - slack, high + slack, _TICKS)])


def for_errors(values: list[float]) -> Scale:
    """Logarithmic, with a row of its own for an error of exactly zero."""
    positive = [value for value in values if value > 0] or [1.0]
    high = _decade(max(positive)) + 1
    low = min(_decade(min(positive)), high - 3)
    zero = any(value <= 0 for value in values)
    between = _between(low - zero * (high - low) / 4, high)

    def place(value: float) -> float:
        return between(math.log10(value) if value > 0 else low - (high - low) / 4)

    powers = range(low, high + 1, math.ceil((high - low) / 3))
    ticks = [(between(power), percent(10.0**power)) for power in powers if power < 306]
    return Scale(place, [(place(0), "0")] * zero + ticks, "log scale")


def _signed_log(low: float, high: float, unit: int) -> Scale:
    """Linear up to ``10**unit`` on either side of zero, and logarithmic beyond."""

    def stretch(value: float) -> float:
        decades = math.log10(abs(value)) - unit if value else -math.inf
        return math.copysign(1 + decades if decades > 0 else 10**decades, value)

    start, end = math.floor(stretch(low)), math.ceil(stretch(high))
    between = _between(start, end)
    nearest_zero, gap = min(max(0, start), end), math.ceil((end - start) / _TICKS) or 1
    ticks = [
        (between(tick), f"{math.copysign(10.0 ** (abs(tick) - 1 + unit), tick):g}" if tick else "0")
        for tick in range(start, end + 1)
        if (tick - nearest_zero) % gap == 0 and abs(tick) + unit <= 309
    ]
    return Scale(lambda value: between(stretch(value)), ticks, "signed log scale" if low <= 0 else "log scale")


def _decade(value: float) -> int:
    return math.floor(math.log10(value))


def _between(low: float, high: float, margin: float = 0.06) -> Callable[[float], float]:
    return lambda value: margin + (1 - 2 * margin) * (value - low) / (high - low) if high > low else 0.5


def _round_values(low: float, high: float, most: int, whole: bool = False) -> list[float]:
    if high <= low:
        return [low]
    least = max((high - low) / most, whole)
    gap = next(gap for factor in (1, 2, 5, 10, 20) if (gap := factor * 10.0 ** _decade(least)) >= least)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
