"""Builds the line that a run prints at its start."""

from typing import TYPE_CHECKING

from .. import _flags
from .._policy import switches_set_to
from .._report.summary import describe_measurement
from .._utils.wording import listed
from .policy_manager import PolicyManager

if TYPE_CHECKING:
    from .run import PrecisionRun

_SWITCH_NAMES = {"matmul": "matmuls", "conv": "convolutions"}


def start_line(run: "PrecisionRun") -> str:
    """Say which precision is in force, what the device makes of it, and whether steps will be checked."""
    state = run.state
    manager = run.manager
    parts = [
        f"policy '{run.asked}' (was '{manager.replaced}') on {state.device} ({state.device_name})",
        describe_measurement(state) + (" (emulated)" if run.options.emulate else ""),
    ]
    if switches_set_to(manager.policy, "auto"):
        parts.append(describe_auto(manager))
    if run.context.precision:
        parts.append(f"precision {run.context.precision}")
    if strict := _strict_names(run):
        parts.append(f"strict: {', '.join(strict)}")
    if run.saved.fell_back:
        parts.append("fallback to FP32 kept")
    elif run.saved.withdrew_tf32:
        parts.append("TF32 stays off, as the guard has withdrawn it")
    was_off = state.has_tf32 and manager.replaced.matmul == "fp32"
    sets_matmul = run.asked.matmul != "inherit" and "matmul" not in manager.kept_off
    if was_off and sets_matmul and run.context.tf32_advice:
        parts.append(f"ignore {run.context.tf32_advice}, as the policy sets it")
    parts.append(_describe_shadow(run))
    return "; ".join(parts)


def describe_auto(manager: PolicyManager) -> str:
    """Say where the policy "auto" allows TF32, given what the program has done to the flags."""
    if kept_off := [_SWITCH_NAMES[switch] for switch in manager.kept_off]:
        return f"TF32 stays off for {listed(kept_off)}, as the program has turned it off"
    text = "TF32 is allowed in the training step" if manager.policy.train_only else "TF32 is allowed"
    if not _flags.HAS_TREE and manager.replaced.matmul == "fp32":
        text += " (torch before 2.9 does not show whether the program had turned it off for matmuls)"
    return text


def _strict_names(run: "PrecisionRun") -> list[str]:
    options = run.options
    stages = dict.fromkeys((*options.strict_stages, *run.strict_stages))
    return [*stages, *options.strict_modules, *options.strict_functions, *(pin.name for pin in run.saved.pins)]


def _describe_shadow(run: "PrecisionRun") -> str:
    if reason := run.why_no_shadow():
        return f"shadow off: {reason}"
    if not (run.half or (run.is_reduced and run.is_fast(run.main_stage))):
        return "shadow off: nothing runs in reduced precision here, unless a step lowers it itself"
    return f"shadow off: {run.context.cannot_replay}" if run.context.cannot_replay else "shadow on"
