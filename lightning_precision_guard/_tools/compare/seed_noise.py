"""Tells a policy's effect on one metric from the noise between seeds."""

import math
import re
from collections.abc import Sequence
from statistics import fmean, median, stdev

from .results import Spread, Verdict

_LOWER = {"loss", "error", "err", "mse", "mae", "rmse", "mape", "nll", "perplexity", "ppl", "wer", "cer", "fid"}
_HIGHER = {"accuracy", "acc", "f1", "auc", "auroc", "recall", "iou", "miou", "dice", "psnr", "ssim", "r2", "bleu"}


def guess_higher_is_better(name: str) -> bool | None:
    """Return whether a higher value is better, going by the words in a metric's name, or None if they do not tell."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = set(re.findall(r"[a-z0-9]+", spaced.lower()))
    if words & _LOWER:
        return False
    return True if words & _HIGHER else None


def spread(values: Sequence[float]) -> Spread:
    if len(values) == 1:
        return Spread(values[0], None)
    if not all(map(math.isfinite, values)):
        return Spread(sum(values), math.nan)
    return Spread(fmean(values), stdev(values))


def verdict(
    values: Sequence[float], baseline: Sequence[float], higher_is_better: bool | None, tolerance: float, alpha: float
) -> Verdict:
    """Compare a policy's values with FP32's, seed by seed.

    Each answer needs evidence: a change must stand out from the noise, and "same" must rule out a change that matters.
    """
    seeds = len(baseline)
    if seeds < 2 or not all(map(math.isfinite, baseline)):
        return "cannot tell"
    if not all(map(math.isfinite, values)):
        return "worse"
    changes = [value - base for value, base in zip(values, baseline, strict=True)]
    change = fmean(changes)
    noise = stdev(baseline)
    negligible = tolerance * abs(fmean(baseline))

    if abs(median(changes)) > negligible:
        # A fault often scatters its runs widely, which would hide it in the pooled noise. So FP32's alone is tried too.
        pooled = math.hypot(noise, stdev(values)) / math.sqrt(seeds)
        pooled_chance = _tail(abs(change), pooled, 2 * seeds - 2)
        baseline_chance = _tail(abs(change), noise * math.sqrt(2 / seeds), seeds - 1)
        if min(pooled_chance, baseline_chance) < alpha / 2:
            if higher_is_better is None:
                return "differs"
            return "better" if (change > 0) == higher_is_better else "worse"

    if not any(changes):
        return "same"
    if higher_is_better is None:
        harm = abs(change)
    elif higher_is_better:
        harm = -change
    else:
        harm = change
    room = max(negligible, noise) - harm
    standard_error = stdev(changes) / math.sqrt(seeds)
    rules_out_harm = room > 0 and _tail(room, standard_error, seeds - 1) / 2 < 0.05
    return "same" if rules_out_harm else "cannot tell"


def scoring_differs(as_trained: Sequence[float], in_fp32: Sequence[float], tolerance: float) -> bool:
    """Return whether most models score differently under their policy and in FP32.

    Both scores come from the same weights, so the seeds add no noise.
    """
    differing = sum(
        not math.isclose(own, strict, rel_tol=tolerance)
        for own, strict in zip(as_trained, in_fp32, strict=True)
        if math.isfinite(strict)
    )
    return 2 * differing > len(in_fp32)


def _tail(distance: float, standard_error: float, freedom: int) -> float:
    """Return Student's two-sided p-value.

    It is integrated numerically. With t = sqrt(freedom) tan(a), the density of the angle a is a power of cos(a).
    """

    def area_from(start: float) -> float:
        width = (math.pi / 2 - start) / 200
        return width * sum(math.cos(start + (i + 0.5) * width) ** (freedom - 1) for i in range(200))

    if distance == 0:
        return 1.0
    return area_from(math.atan2(distance, standard_error * math.sqrt(freedom))) / area_from(0.0)
