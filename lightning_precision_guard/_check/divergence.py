"""A confirmed divergence: what differs, where, and the words for it."""

import inspect
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass

from .._locate.culprits import CulpritSearch, SearchResult
from .._monitor.context import half_weight_type
from .._options import Options
from .._records import Check, Culprit
from .._replay.kinds import is_installed
from .._replay.recording import GRADIENT, LOSS
from .._utils.errors import describe_error
from .._utils.wording import listed, percent
from .distance import Difference
from .measurement import Measurement

_ACTIVITIES = {"train": "training", "validate": "validation", "test": "testing"}
_MOST_VALUES_SHOWN = 3


@dataclass
class Divergence:
    check: Check
    suspects: list[str]
    """The worst first."""
    differences: dict[str, Difference]
    errors: dict[str, float]
    tolerances: dict[str, float]
    blame: SearchResult
    float64_errors: dict[str, float]
    failure: str | None
    entry: str
    """The name and the place of the function that was replayed."""
    half_weights: bool

    @property
    def can_be_pinned(self) -> bool:
        return bool(self.blame.culprits) and self.blame.cured and not self.blame.in_full_graph


def investigate(measurement: Measurement, check: Check, leads: bool, say: Callable[[str], None]) -> Divergence:
    """Call it on every rank. Only the leader's finding means anything."""
    errors = measurement.errors
    tolerances = {name: measurement.tolerances.of(name) for name in errors}
    suspects = sorted(measurement.suspects, key=lambda name: (-errors[name] / tolerances[name], name))
    harmless = {name: measurement.harmless.get(name, 0.0) for name in suspects}
    limits = {name: max(tolerances[name], harmless[name]) for name in suspects}
    goals = {name: _goal(errors[name], tolerances[name], harmless[name]) for name in suspects}
    blame = CulpritSearch(measurement, goals, limits, say).run(leads)
    failure = describe_error(measurement.failure) if measurement.failure else None
    exact, entry = measurement.float64_errors(), _entry(measurement.step.function)
    half_weights = half_weight_type(measurement.step.modules) is not None
    differences = measurement.differences
    return Divergence(check, suspects, differences, errors, tolerances, blame, exact, failure, entry, half_weights)


def _goal(error: float, tolerance: float, harmless: float) -> float:
    """Well under the limit, so that the fix holds on other batches too.

    What is left of a huge error may be FP32's own noise, and to chase that would blame innocent layers.
    """
    return max(min(tolerance / 2, error / 4), harmless / 2, min(harmless, error / 100))


def _entry(function: Callable[..., object]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or is_installed(code.co_filename):
        return "the step"
    return _place(Culprit(code.co_name, code.co_filename, code.co_firstlineno))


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
    if no_cure := _no_cure(divergence):
        lines.append(no_cure)
    return "PrecisionGuard: " + "\n  ".join(lines)


def _label(name: str) -> str:
    return {LOSS: "loss", GRADIENT: "gradient"}.get(name, name)


def _readings(divergence: Divergence) -> str:
    if divergence.failure:
        return f"the step raises {divergence.failure}\n  In FP32 it runs, so precision is the cause."
    metrics = [name for name in divergence.suspects if name not in (LOSS, GRADIENT)]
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
    if any(math.isinf(divergence.errors[name]) for name in divergence.suspects):
        text += "\n  The step is not finite, and in FP32 it is, so precision is the cause."
    return text


def _place(culprit: Culprit) -> str:
    file = culprit.file
    if is_installed(file):
        file = file.rpartition(f"-packages{os.sep}")[2]
    elif not file.startswith("<"):
        file = os.path.basename(file)
    return f"{culprit.name} ({file}:{culprit.line})"


def _share(share: float) -> str:
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def _cause(divergence: Divergence) -> str:
    blame, format = divergence.blame, divergence.check.format.removesuffix(" (emulated)")
    if blame.failure:
        return f"unknown, as the search failed: {blame.failure}."
    if not blame.culprits:
        where = (
            "is spread over the model" if blame.spread else f"arises in the lines of {divergence.entry}, or before them"
        )
        return f"no small set of functions or submodules is to blame; the error {where}."
    text = listed([_place(culprit) for culprit in blame.culprits])
    if blame.spread:
        text = f"no small set of scopes is to blame; the error is spread over {text}"
    text += "."
    if measured := [name for name in divergence.suspects if name in blame.remaining]:
        name = GRADIENT if GRADIENT in measured else measured[0]
        pronoun = "it" if len(blame.culprits) == 1 else "them"
        text += f" With {pronoun} in FP32 the {_label(name)} error is {percent(blame.remaining[name])}"
        work = "" if blame.fast_share is None else f"; {_share(blame.fast_share)} of matmul work stays on {format}"
        text += f"{work}."
    if blame.capped:
        text += f" The search stopped at its cap, after {blame.replays} replays; this is its best answer so far."
    return text


def _fix(divergence: Divergence, options: Options, subject: str | None) -> str:
    culprits, stage = divergence.blame.culprits, divergence.check.stage
    if not culprits and divergence.half_weights:
        return 'keep the weights in float32, as precision="bf16-mixed" does'
    if not culprits or divergence.blame.in_full_graph:
        if subject:
            return "run the call inside `with strict_fp32():`"
        whole = f'strict_stages=["{stage}"]'
        if stage == "train" and divergence.check.format.startswith("TF32"):
            whole = 'policy="fp32"'
        if not culprits:
            return f"put the sensitive lines inside `with strict_fp32():`, or pass {whole}"
        return f"pass {whole}, or compile without fullgraph=True and {_marking(culprits, options)}"
    return _marking(culprits, options)


def _marking(culprits: list[Culprit], options: Options) -> str:
    settings = {}
    for kind, option in (("module", "strict_modules"), ("function", "strict_functions")):
        if targets := [culprit.target for culprit in culprits if culprit.kind == kind and culprit.target]:
            settings[option] = json.dumps([*getattr(options, option), *targets], ensure_ascii=False)
    code = "pass " + ", ".join(f"{option}={names}" for option, names in settings.items())
    config = "\n  in a config file: " + "  ".join(f"{option}: {names}" for option, names in settings.items())
    if unreachable := [culprit.name for culprit in culprits if not culprit.target]:
        return f"decorate {listed(unreachable)} with @strict_fp32" + (f", and {code}{config}" if settings else "")
    if all(culprit.kind == "function" and not is_installed(culprit.file) for culprit in culprits):
        return f"decorate {'it' if len(culprits) == 1 else 'them'} with @strict_fp32, or {code}{config}"
    return code + config


def _no_cure(divergence: Divergence) -> str | None:
    for name in divergence.suspects:
        # Twice, since a gradient that is merely sensitive can be near its tolerance in FP32 too.
        if divergence.float64_errors.get(name, 0) > 2 * max(divergence.tolerances[name], 0.05):
            return (
                f"note: FP32 is no cure on this batch: its {_label(name)} is itself "
                f"{percent(divergence.float64_errors[name])} from float64's. Use float64 there, or a more stable formula."
            )
    return None
