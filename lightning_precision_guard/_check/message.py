"""The text of a divergence warning."""

import math

from .._options import Options
from .._records import Culprit
from .._replay.recording import GRADIENT, LOSS
from .._report.summary import suggested_fix
from .._utils.user_code import short_path
from .._utils.wording import listed, percent
from .divergence import Divergence

_ACTIVITIES = {"train": "training", "validate": "validation", "test": "testing"}
_MOST_VALUES_SHOWN = 3


def describe(divergence: Divergence, options: Options, subject: str | None = None, several_ranks: bool = False) -> str:
    """The warning's text. ``subject`` names an audited call, which has no step."""
    check = divergence.check
    if subject:
        headline = f"{subject} under {check.format} differs from FP32."
    else:
        rank = f" on rank {check.rank}" if several_ranks else ""
        headline = f"{_ACTIVITIES[check.stage]} under {check.format} differs from FP32 at step {check.step}{rank}."
    lines = [
        headline,
        _readings(divergence),
        f"cause: {_cause(divergence)}",
        f"fix: {_fix(divergence, options, subject)}",
    ]
    if note := _float64_note(divergence):
        lines.append(note)
    return "PrecisionGuard: " + "\n  ".join(lines)


def _label(name: str) -> str:
    return {LOSS: "loss", GRADIENT: "gradient"}.get(name, name)


def _readings(divergence: Divergence) -> str:
    if divergence.failure:
        return f"the step raises {divergence.failure}\n  In FP32 it runs, so precision is the cause."
    metrics = [name for name in divergence.over_limit if name not in (LOSS, GRADIENT)]
    parts = []
    for name in (LOSS, GRADIENT, *metrics[:_MOST_VALUES_SHOWN]):
        if name in divergence.errors:
            found, error = divergence.differences[name], f"error {percent(divergence.errors[name])}"
            tolerance = f"tolerance {percent(divergence.tolerances[name])}"
            if found.value is None:
                parts.append(f"{_label(name)} {error} ({tolerance})")
            else:
                parts.append(f"{_label(name)} {found.value:.3g}, FP32 {found.reference:.3g} ({error}, {tolerance})")
    if len(metrics) > _MOST_VALUES_SHOWN:
        parts.append(f"and {len(metrics) - _MOST_VALUES_SHOWN} more")
    text = "; ".join(parts)
    if any(math.isinf(divergence.errors[name]) for name in divergence.over_limit):
        text += "\n  The step is not finite, and in FP32 it is, so precision is the cause."
    return text


def _place(culprit: Culprit) -> str:
    return f"{culprit.name} ({short_path(culprit.file)}:{culprit.line})"


def _share(share: float) -> str:
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def _cause(divergence: Divergence) -> str:
    search, format = divergence.search, divergence.check.format.removesuffix(" (emulated)")
    if search.failure:
        return f"unknown, as the search failed: {search.failure}."
    if not search.culprits:
        entry = _place(divergence.entry) if divergence.entry else "the step"
        where = "is spread over the model" if search.spread else f"arises in the lines of {entry}, or before them"
        return f"no small set of functions or submodules is to blame; the error {where}."
    text = listed([_place(culprit) for culprit in search.culprits])
    if search.spread:
        text = f"no small set of scopes is to blame; the error is spread over {text}"
    text += "."
    if measured := [name for name in divergence.over_limit if name in search.remaining]:
        name = GRADIENT if GRADIENT in measured else measured[0]
        pronoun = "it" if len(search.culprits) == 1 else "them"
        text += f" With {pronoun} in FP32 the {_label(name)} error is {percent(search.remaining[name])}"
        work = "" if search.fast_share is None else f"; {_share(search.fast_share)} of matmul work stays on {format}"
        text += f"{work}."
    if search.capped:
        text += f" The search stopped at its cap, after {search.replays} replays; this is its best answer so far."
    return text


def _fix(divergence: Divergence, options: Options, subject: str | None) -> str:
    culprits, stage = divergence.search.culprits, divergence.check.stage
    if not culprits and divergence.half_weights:
        return 'keep the weights in float32, as precision="bf16-mixed" does'
    if not culprits or divergence.search.in_full_graph:
        if subject:
            return "run the call inside `with strict_fp32():`"
        whole = f'strict_stages=["{stage}"]'
        if stage == "train" and divergence.check.format.startswith("TF32"):
            whole = 'policy="fp32"'
        if not culprits:
            return f"put the sensitive lines inside `with strict_fp32():`, or pass {whole}"
        return f"pass {whole}, or compile without fullgraph=True and {suggested_fix(culprits, vars(options))}"
    return suggested_fix(culprits, vars(options))


def _float64_note(divergence: Divergence) -> str | None:
    for name in divergence.over_limit:
        # Twice, since a gradient that is merely sensitive can be near its tolerance in FP32 too.
        if divergence.float64_errors.get(name, 0) > 2 * max(divergence.tolerances[name], 0.05):
            return (
                f"note: FP32 is no cure on this batch: its {_label(name)} is itself "
                f"{percent(divergence.float64_errors[name])} from float64's. "
                "Use float64 there, or a more stable formula."
            )
    return None
