"""Sentences that several parts of the package share."""

import math


def percent(share: float) -> str:
    """Format a share as a percentage, with two significant digits if it is small or huge."""
    value = 100 * share
    if not math.isfinite(value):
        return "infinite"
    return f"{value:.0f}%" if 10 <= abs(value) < 1e6 else f"{value:.2g}%"


def listed(words: list[str]) -> str:
    """Join words as in "a, b and c"."""
    if len(words) < 2:
        return "".join(words)
    *others, last = words
    return f"{', '.join(others)} and {last}"
