"""The text of a divergence warning."""

import math
from operator import itemgetter

from .._locate.scopes import SAME_SHARE
from .._locate.trials import Fix
from .._options import Options
from .._replay.replay_values import GRADIENT, LOSS, OPERATIONS, UPDATE, VARIATION
from .._replay.step import UPDATING_STAGES
from .._report.records import Check, Culprit
from .._report.summary import suggested_fix
from .._utils.user_code import is_installed, short_path
from .._utils.wording import listed, percent, share_of_work
from .divergence import Divergence
from .tolerances import is_gradient

ACTIVITIES = {
    "train": "training",
    "validate": "validation",
    "test": "testing",
    "predict": "prediction",
    "optimizer": "the optimizer's update",
}
_MOST_VALUES_SHOWN = 3
_NOTHING_FAST = 0.005  # A smaller share would be shown as 0%.


def describe(
    divergence: Divergence,
    options: Options,
    subject: str | None = None,
    several_ranks: bool = False,
    training_agrees: bool = False,
) -> str:
    """Return the text of the warning about a divergence.

    Args:
        divergence: What was found.
        options: The guard's options. A suggested fix keeps the marks that they already have.
        subject: The name of an audited call, which has no step number.
        several_ranks: Whether to name the rank.
        training_agrees: Whether the latest check of training found no difference.
    """
    check = divergence.check
    if subject:
        headline = f"{subject} under {check.format} differs from FP32."
    else:
        rank = f" on rank {check.rank}" if several_ranks else ""
        activity = divergence.title or ACTIVITIES[check.stage]
        headline = f"{activity} under {check.format} differs from FP32 at step {check.step}{rank}."
    lines = [
        headline,
        _readings(divergence),
        f"cause: {_cause(divergence)}",
        f"fix: {_fix(divergence, options, subject)}",
    ]
    if not (subject or divergence.failure):
        lines.append(f"effect: {_effect(divergence, training_agrees)}")
    return "PrecisionGuard: " + "\n  ".join(filter(None, [*lines, _float64_note(divergence)]))


def describe_gap(check: Check) -> str:
    """Return the warning for a validation that runs in FP32, and would score differently in the format of training."""
    errors = {"its result": check.loss_error or 0.0, **(check.metric_errors or {})}
    name, error = max(errors.items(), key=itemgetter(1))
    return (
        f"PrecisionGuard: validation under {check.format} differs from FP32 at step {check.step}.\n"
        f"  {name} error {percent(error)}\n"
        f"  cause: it depends on the last bits of weights that are trained under {check.format} and scored in FP32.\n"
        '  fix: pass policy="fp32"\n'
        "  effect: the weights fit their rounded form, so the model may do worse in FP32."
    )


def _label(name: str) -> str:
    return {LOSS: "loss", GRADIENT: "gradient", UPDATE: "update"}.get(name, name)


def _readings(divergence: Divergence) -> str:
    """Say what differs, and by how much."""
    if divergence.failure:
        return f"the step raises {divergence.failure}\n  In FP32 it runs, so precision is the cause."
    metrics = [name for name in divergence.over_limit if name not in (LOSS, GRADIENT)]
    if GRADIENT in divergence.over_limit:  # The gradients of single weights would add nothing to the whole gradient.
        metrics = [name for name in metrics if not is_gradient(name)]
    parts = []
    for name in (LOSS, GRADIENT, *metrics[:_MOST_VALUES_SHOWN]):
        if reading := divergence.readings.get(name):
            found = divergence.differences[name]
            error = f"error {percent(reading.error)}"
            tolerance = f"tolerance {percent(reading.tolerance.value)}"
            if reading.limit.reason and not reading.excess:
                tolerance += f"; it passes, as {reading.limit.reason}"
            if name == OPERATIONS:
                parts.append(f"{found.value:,.0f} matmuls, FP32 {found.reference:,.0f}")
            elif found.value is None and " " in name and not is_gradient(name):
                parts.append(f"{name}: {error} ({tolerance})")
            elif found.value is None:
                parts.append(f"{_label(name)} {error} ({tolerance})")
            else:
                parts.append(f"{_label(name)} {found.value:.3g}, FP32 {found.reference:.3g} ({error}, {tolerance})")
    if len(metrics) > _MOST_VALUES_SHOWN:
        parts.append(f"and {len(metrics) - _MOST_VALUES_SHOWN} more")
    text = "; ".join(parts)
    if any(math.isinf(divergence.readings[name].error) for name in divergence.over_limit):
        text += "\n  The step is not finite, and in FP32 it is, so precision is the cause."
    if divergence.defeats_scaler:
        text += " No loss scale makes the gradient finite, so the scaler skips such steps and its scale collapses."
    return text


def _place(culprit: Culprit) -> str:
    return f"{culprit.name} ({short_path(culprit.file)}:{culprit.line})"


def _cause(divergence: Divergence) -> str:
    """Say which casts, lines or scopes the search found at fault."""
    search = divergence.search
    if search.failure:
        return f"unknown, as the search failed: {search.failure}."
    if divergence.is_in_triton:
        kernels = listed(divergence.switched_kernels)
        return f"tl.dot in the Triton kernel {kernels}, which uses TF32 whatever torch's flags say."
    if divergence.casts:
        casts = f"{divergence.caster}'s cast of {listed(divergence.casts)} to {divergence.check.format}"
        return f"{casts}, and {_quoted_sites(divergence)}" if search.sites else f"{casts}."
    if search.sites:
        return _quoted_sites(divergence)
    if not search.culprits:
        entry = _place(divergence.entry) if divergence.entry else "the step"
        where = "is spread over the model" if search.spread else f"arises before {entry}, or in code without source"
        return f"no small set of lines, functions or submodules is to blame; the error {where}."
    text = listed([_place(culprit) for culprit in search.culprits]) + "."
    if search.spread:
        text = f"no small set of scopes is to blame; the error is spread over {text}"
    if search.capped:
        text += f" The search stopped at its cap, after {search.replays} replays; this is its best answer so far."
    return text


def _quoted_sites(divergence: Divergence) -> str:
    """Quote each line at fault with its place, and end with the reason."""
    search = divergence.search
    lines = []
    for before, site in zip([None, *search.sites], search.sites, strict=False):
        if before is None:
            prefix = ""
        elif before.operation == "call" and search.functions[before] != search.functions[site]:
            prefix = "  which leads to "
        else:
            prefix = "  and "
        lines.append(f"{prefix}{short_path(site.file)}:{site.line}, in {search.functions[site]}")
        if site.source:
            lines.append(f"    {site.source}")
    reasons = [site.reason for site in search.sites if site.reason]
    return "\n  ".join([*lines, *(f"  {reason}" for reason in reasons[-1:])])


def _fix(divergence: Divergence, options: Options, subject: str | None) -> str:
    """Return the advice, which is the narrowest change that is known to help."""
    search = divergence.search
    fix = search.edit or search.fix
    if divergence.is_in_triton:
        return 'pass input_precision="ieee" to tl.dot, or set TRITON_F32_DEFAULT=ieee'
    if fix and search.in_full_graph:
        local = _local_fix(divergence, fix, options)
        return f"{_all_in_fp32(divergence, subject)}, or compile without fullgraph=True and {local}"
    # An optimizer's state carries an error on, so one step cannot show that a narrower fix is enough.
    if divergence.check.stage == "optimizer":
        return _all_in_fp32(divergence, subject)
    mixed = f"{_use_autocast(divergence)}, which keeps weights, buffers and batches in float32"
    if fix and not divergence.rebuilds:
        local = _local_fix(divergence, fix, options)
        return f"{local}\n  or: {mixed}" if divergence.half_weights else local
    if divergence.half_weights:
        return mixed
    if search.whole_step:
        return "remove the step's own autocast and its casts to 16 bits"
    if subject or search.in_full_graph:
        return _all_in_fp32(divergence, subject)
    return f"put the sensitive lines inside `with strict_fp32():`, or {_all_in_fp32(divergence, subject)}"


def _use_autocast(divergence: Divergence) -> str:
    """Return the advice that replaces the casts of the weights and the inputs by autocast."""
    if divergence.caster == "FSDP":
        return "use torch.autocast in place of FSDP's mixed-precision policy"
    if divergence.caster == "DeepSpeed":
        return f'enable "torch_autocast" in place of "{divergence.check.format}" in DeepSpeed\'s config'
    return f"use precision={mixed_precision(divergence.check.format)}"


def mixed_precision(format: str) -> str:
    """Return the mixed ``precision`` setting for a 16-bit format, in quotes."""
    return '"16-mixed"' if format == "fp16" else '"bf16-mixed"'


def _all_in_fp32(divergence: Divergence, subject: str | None) -> str:
    """Return the advice that runs the whole call or stage in FP32."""
    if subject:
        return "run the call inside `with strict_fp32():`"
    if divergence.title:
        return "decorate the hook with @strict_fp32"
    if divergence.is_epoch_end:
        return 'pass strict_stages=["epoch_end"]'
    if divergence.check.stage == "train" and divergence.check.format.startswith("TF32"):
        return 'pass policy="fp32"'
    return f'pass strict_stages=["{divergence.check.stage}"]'


def _local_fix(divergence: Divergence, fix: Fix, options: Options) -> str:
    """Return the advice that keeps only the code at fault in FP32.

    The narrowest fix comes first, with its measured result. The marks follow, if they cure too, as they need no edit.
    """
    search = divergence.search
    marks = search.marks
    by_marks, _, in_config = suggested_fix(search.culprits, vars(options)).partition("\n")
    in_config = f"\n{in_config}" if in_config else ""
    edit = _edit(divergence, fix)
    share = fix.fast_share or 0
    share_of_marks = marks.fast_share or 0 if marks else 0
    marks_cost_more = share_of_marks < share - SAME_SHARE
    if marks and not (edit or marks_cost_more):
        return f"{by_marks}. {_result(divergence, marks)}{in_config}"
    text = (edit or 'pass on_divergence="pin"') + f". {_result(divergence, fix)}"
    if search.is_whole_step and _keeps_nothing_fast(fix) and not search.whole_step:
        return f"{_all_in_fp32(divergence, None)}, as all matmul work is at fault\n  or: {text}"
    if marks is None or (edit and share_of_marks < share / 2):
        return text
    if marks_cost_more:
        by_marks += f", which keeps {'none' if _keeps_nothing_fast(marks) else 'less'} of the work fast"
    return f"{text}\n  or: {by_marks}{in_config}"


def _keeps_nothing_fast(fix: Fix) -> bool:
    return fix.fast_share is not None and fix.fast_share < _NOTHING_FAST


def _edit(divergence: Divergence, fix: Fix) -> str | None:
    """Return the change to make in the user's own code, or None if there is none."""
    search = divergence.search
    pin = fix.pins[0]
    is_users = all(pin.statement and not is_installed(pin.scope.file) for pin in fix.pins)
    lines = "the line" if len(search.sites) == 1 else "these lines"
    if is_users and any(site.operation == "call" for site in search.sites):
        lines = listed([pin.name for pin in fix.pins])
    calls = [f"`{call}`" for pin in fix.pins for call in pin.spared_calls.splitlines()]
    first = f"compute {listed(calls)} beforehand, and " if calls else ""
    if calls:
        lines = f"the rest of {lines}"
    strict = f"{first}put {lines} under `with strict_fp32():`" if is_users and not pin.overrides_casts else None
    if search.autocast:
        file, line = search.autocast
        remove = f"remove the autocast that {short_path(file)}:{line} opens"
        return f"{remove}, or {strict}" if strict else f"{remove}, or keep {lines} out of it"
    if fix.pins[-1].narrows and not any(is_installed(pin.scope.file) for pin in fix.pins):
        where = listed([pin.name for pin in fix.pins])
        remove = "remove the cast to 16 bits there, and " if search.has_written_cast else ""
        return f"{remove}compute {where} in float32, with .float(). Cast only the last result back to 16 bits"
    if pin.overrides_casts and search.has_written_cast:
        return "remove the cast to 16 bits there, which strict_fp32 would not undo"
    if is_users and not strict:
        return f"{first}compute {lines} in float32, with .float() on the operands"
    return strict


def _work(divergence: Divergence, fix: Fix) -> str:
    """Say how much of the matmul work stays fast with a fix."""
    format = divergence.check.format.partition(" (emulated)")[0]
    stays = "as it is" if fix.fast_share == 1 else f"on {format}"  # A cast at fault may be all that is in 16 bits.
    if _keeps_nothing_fast(fix):
        return f"no matmul work stays on {format}, so this is no faster than FP32"
    return "" if fix.fast_share is None else f"{share_of_work(fix.fast_share)} of matmul work stays {stays}"


def _result(divergence: Divergence, fix: Fix) -> str:
    """Say what error and what share of fast work remain with a fix."""
    name = GRADIENT if GRADIENT in divergence.over_limit else divergence.over_limit[0]
    if name in (LOSS, GRADIENT, UPDATE):
        subject = f"{_label(name)} error"
    else:
        subject = (
            f"error in the {name}"
            if is_gradient(name) or name.startswith((OPERATIONS, VARIATION))
            else f"error in {name}"
        )
    error = f"The {subject} is then {percent(fix.remaining[name])}"
    return ", and ".join(filter(None, (error, _work(divergence, fix)))) + "."


def _effect(divergence: Divergence, training_agrees: bool) -> str:
    updates_weights = divergence.check.stage in UPDATING_STAGES and not divergence.is_epoch_end
    if updates_weights and divergence.is_as_far_in_fp32:
        return "unknown, as FP32 is about as far from the exact result."
    if divergence.over_limit == [OPERATIONS]:
        return "the step is slower, as its own code runs longer than in FP32. An adaptive solver does that."
    if any(map(is_gradient, divergence.over_limit)):
        return "training is harmed, as the weights get other updates."
    if divergence.harms_training:
        return "training may be harmed, and not only the logged loss."
    if divergence.title:
        return "what the hook stores, logs or hands on is wrong."
    if divergence.check.stage == "predict":
        return "the predictions are wrong."
    if divergence.check.stage == "train" and not divergence.is_epoch_end:
        return "only the logged loss is wrong so far. The gradient agrees with FP32."
    if training_agrees:
        text = "only logged values are wrong, and the last check of training agreed with FP32"
    else:
        text = "logged values are wrong"
    return f"{text}. They can mislead checkpoints and early stopping."


def _float64_note(divergence: Divergence) -> str | None:
    """Return a note if FP32 is itself far from float64 on this batch."""
    for name in divergence.over_limit:
        # The factor of two allows for a gradient that is merely sensitive, and near its tolerance in FP32 too.
        if divergence.float64_errors.get(name, 0) > 2 * max(divergence.readings[name].tolerance.value, 0.05):
            return (
                f"note: FP32 is no cure on this batch: its {_label(name)} is itself "
                f"{percent(divergence.float64_errors[name])} from float64's. "
                "Use float64 there, or a more stable formula."
            )
    return None
