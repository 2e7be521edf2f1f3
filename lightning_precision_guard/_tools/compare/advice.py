"""Turns the runs into a summary of each policy and a recommendation."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import median

from . import seed_noise
from .recipe import EVALUATION, Recipe
from .results import Comparison, Run, Score, Summary, Verdict, attach_recipe

BASELINE = "fp32"
_FALSE_ALARM_RATE = 0.05
_WORTHWHILE_SPEEDUP = 1.03


def conclude(
    runs: list[Run],
    *,
    device: str,
    emulated: bool,
    tolerance: float,
    higher_is_better: Mapping[str, bool],
    notes: Sequence[str] = (),
    recipes: Mapping[str, Recipe] | None = None,
) -> Comparison:
    """Sum up the runs of each policy, and recommend the fastest that is as good as FP32."""
    finished: dict[str, dict[int, Run]] = {run.policy: {} for run in runs}
    for run in runs:
        if run.error is None:
            finished[run.policy][run.seed] = run
    baseline = finished[BASELINE]
    seeds_matter = len(baseline) < 2 or len({repr(run.metrics_fp32) for run in baseline.values()}) > 1
    names = list(dict.fromkeys(name for run in runs for name in run.metrics_fp32))
    # The rate holds for the whole table, or a model that logs many metrics would always show harm in some.
    alpha = _FALSE_ALARM_RATE / max(1, len(names) * (len(finished) - 1))

    def score(policy: str, name: str) -> Score:
        own = finished[policy]
        as_trained = [run.metrics.get(name, math.nan) for run in own.values()]
        in_fp32 = [run.metrics_fp32.get(name, math.nan) for run in own.values()]
        paired = [seed for seed in own if seed in baseline]
        values = [own[seed].metrics_fp32.get(name, math.nan) for seed in paired]
        base = [baseline[seed].metrics_fp32.get(name, math.nan) for seed in paired]
        higher = higher_is_better.get(name, seed_noise.guess_higher_is_better(name))
        verdict: Verdict = "baseline"
        if policy != BASELINE:
            verdict = seed_noise.verdict(values, base, higher, tolerance, alpha)
        if not seeds_matter and verdict in ("better", "worse", "differs") and all(map(math.isfinite, values)):
            verdict = "cannot tell"
        differs = seed_noise.scoring_differs(as_trained, in_fp32, tolerance)
        return Score(seed_noise.spread(in_fp32), seed_noise.spread(as_trained), verdict, differs)

    summaries = {
        policy: Summary(policy, len(own), _time(own.values()), None, {name: score(policy, name) for name in names})
        for policy, own in finished.items()
        if own
    }
    if not emulated and (reference := _time(baseline.values())):
        for policy, summary in summaries.items():
            if summary.seconds_per_step:
                summaries[policy] = replace(summary, speedup=reference / summary.seconds_per_step)

    recommended, advice = _recommend(summaries, list(finished), len(names), device)
    advice += _on_scoring(summaries.values())
    if names and not seeds_matter:
        advice += " Every seed gave FP32 the same result, so the noise is unknown: does the model fix its own seed?"
    comparison = Comparison(runs, summaries, recommended, advice, device, emulated, tuple(notes))
    if recipes and recommended:
        attach_recipe(comparison, _with_scoring(recipes[recommended], summaries[recommended]))
    return comparison


def _with_scoring(recipe: Recipe, summary: Summary) -> Recipe:
    """Return the recipe with strict evaluation stages, if evaluating in FP32 changes a score.

    The models were judged in FP32, so they then have to be used in FP32.
    """
    if not any(score.scoring_differs for score in summary.scores.values()):
        return recipe
    stages = list(dict.fromkeys([*recipe.strict.get("strict_stages", ()), *EVALUATION]))
    return replace(recipe, strict={**recipe.strict, "strict_stages": stages})


def _time(runs: Iterable[Run]) -> float | None:
    times = [run.seconds_per_step for run in runs if run.seconds_per_step is not None]
    return median(times) if times else None


def _recommend(summaries: dict[str, Summary], policies: list[str], metrics: int, device: str) -> tuple[str | None, str]:
    if BASELINE not in summaries:
        return None, "No recommendation: no FP32 run finished, so there is nothing to compare with."
    if not metrics:
        return None, "No recommendation: the model logs no validation metric. Call self.log in validation_step."

    safe = []
    unclear = []
    grounds = []
    for policy in (policy for policy in policies if policy != BASELINE):
        summary = summaries.get(policy)
        if summary is None or summary.seeds < summaries[BASELINE].seeds:
            grounds.append(f"Under {policy}, runs failed that finish in FP32.")
        elif worse := _named(summary, "worse"):
            grounds.append(f"Under {policy}, the seeds' spread does not explain a worse {worse}.")
        elif changed := _named(summary, "differs"):
            grounds.append(f"Under {policy}, the seeds' spread does not explain the change in {changed}.")
        elif _named(summary, "cannot tell"):
            unclear.append(summary)
        else:
            safe.append(summary)

    worthwhile = [summary for summary in safe if summary.speedup is None or summary.speedup >= _WORTHWHILE_SPEEDUP]
    if worthwhile:
        best = worthwhile[0]
        for other in worthwhile[1:]:  # A later policy has to earn its place by more than timing noise.
            if other.speedup and best.speedup and other.speedup >= _WORTHWHILE_SPEEDUP * best.speedup:
                best = other
        if untimed := [other.policy for other in worthwhile if other is not best and not other.speedup]:
            grounds.insert(0, f"As good, and perhaps faster: {', '.join(untimed)}.")
        return best.policy, " ".join([_in_favour_of(best, device), *grounds])
    grounds += [f"{summary.policy} does no harm, but is not faster here." for summary in safe]
    if unclear:
        doubts = "; ".join(f"{summary.policy}: {_named(summary, 'cannot tell')}" for summary in unclear)
        headline = f"The seeds cannot tell a change from noise ({doubts}). Run more seeds, or longer."
        return None, " ".join([headline, *grounds])
    return BASELINE, " ".join([f"Recommended: {BASELINE}.", *grounds])


def _named(summary: Summary, verdict: Verdict) -> str:
    """List the metrics that have this verdict."""
    return ", ".join(name for name, score in summary.scores.items() if score.verdict == verdict)


def _in_favour_of(best: Summary, device: str) -> str:
    speed = "its speed is yet to be measured on a GPU"
    if best.speedup:
        speed = f"a step is {best.speedup:.2f}x as fast on this {device}"
    return f"Recommended: {best.policy}. Its models are as good as FP32's, and {speed}."


def _on_scoring(summaries: Iterable[Summary]) -> str:
    differing = [
        f"{summary.policy}: {', '.join(names)}"
        for summary in summaries
        if (names := [name for name, score in summary.scores.items() if score.scoring_differs])
    ]
    if not differing:
        return ""
    return (
        f" Some metrics change with the precision of evaluation ({'; '.join(differing)}), so evaluate those in "
        f"FP32: strict_stages={json.dumps(EVALUATION)}."
    )
