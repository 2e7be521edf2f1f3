"""Sentences that several parts of the package share."""

import math


def percent(share: float) -> str:
    value = 100 * share
    if not math.isfinite(value):
        return "infinite"
    return f"{value:.0f}%" if 10 <= abs(value) < 1e6 else f"{value:.2g}%"


def listed(words: list[str]) -> str:
    """Join words as in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
