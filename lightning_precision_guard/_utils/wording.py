"""Sentences that several parts of the package share."""

import math


def percent(share: float) -> str:
    """Format a share as a percentage, or from ten times the whole on as a factor, such as "510x"."""
    value = 100 * share
    if not math.isfinite(value):
        return "infinite"
    if abs(share) >= 10:
        two_digits = float(f"{share:.2g}")
        return f"{two_digits:,.9g}x"
    return f"{value:.0f}%" if abs(value) >= 10 else f"{value:.2g}%"


def share_of_work(share: float) -> str:
    """Format the share of the work that stays fast, which is 100% only if nothing is pinned."""
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def listed(words: list[str]) -> str:
    """Join words as in "a, b and c"."""
    if len(words) < 2:
        return "".join(words)
    *others, last = words
    return f"{', '.join(others)} and {last}"
