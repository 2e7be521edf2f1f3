"""Builds the line that a run prints at its start."""

from collections.abc import Sequence

from .. import _flags
from .._policy import Policy, switches_set_to
from .._report.precision_state import PrecisionState, describe_measurement
from .._utils.wording import listed
from .context import RunContext
from .run_flags import RunFlags

_SWITCH_NAMES = {"matmul": "matmuls", "conv": "convolutions"}


def start_line(
    context: RunContext,
    flags: RunFlags,
    policy: Policy,
    measured: PrecisionState,
    strict_stages: Sequence[str],
    shadow: str,
) -> str:
    """Say which precision is in force and what the device makes of it. ``shadow`` says whether steps are checked."""
    framework = context.framework
    measurement = describe_measurement(measured)
    if context.options.emulate:
        measurement += " (emulated)"
    parts = [f"policy '{policy}' (was '{flags.replaced}') on {measured.device} ({measured.device_name})", measurement]
    if switches_set_to(flags.policy, "auto"):
        parts.append(describe_auto(flags))
    if framework.precision:
        parts.append(f"precision {framework.precision}")
    if strict := _strict_names(context, strict_stages):
        parts.append(f"strict: {', '.join(strict)}")
    if context.state.fell_back:
        parts.append("fallback to FP32 kept")
    elif context.state.withdrew_tf32:
        parts.append("TF32 stays off, as the guard has withdrawn it")
    was_off = measured.has_tf32 and flags.replaced.matmul == "fp32"
    sets_matmul = policy.matmul != "inherit" and "matmul" not in flags.kept_off
    if was_off and sets_matmul and framework.tf32_advice:
        parts.append(f"ignore {framework.tf32_advice}, as the policy sets it")
    parts.append(shadow)
    return "; ".join(parts)


def describe_auto(flags: RunFlags) -> str:
    """Say where the policy "auto" allows TF32, given what the program has done to the flags."""
    if kept_off := [_SWITCH_NAMES[switch] for switch in flags.kept_off]:
        return f"TF32 stays off for {listed(kept_off)}, as the program has turned it off"
    text = "TF32 is allowed in the training step" if flags.policy.train_only else "TF32 is allowed"
    if not _flags.HAS_TREE and flags.replaced.matmul == "fp32":
        text += " (torch before 2.9 does not show whether the program had turned it off for matmuls)"
    return text


def _strict_names(context: RunContext, strict_stages: Sequence[str]) -> list[str]:
    options = context.options
    stages = dict.fromkeys((*options.strict_stages, *strict_stages))
    return [*stages, *options.strict_modules, *options.strict_functions, *(pin.name for pin in context.state.pins)]
