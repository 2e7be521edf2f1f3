"""Tests that the flags follow the policy, and that the device follows the flags."""

from ... import PrecisionState, precision_policy, precision_state
from ..._report.precision_state import OPERATIONS, probe_results
from .rows import Result, Status
from .target import Target


def under_fp32(target: Target) -> Result:
    """Test that the policy "fp32" sets the flags to IEEE, and that the probe then sees no rounding."""
    with target.policy("fp32"):
        state = precision_state(target.device)
    if failure := _flags_differ(state, "ieee"):
        return failure
    if all(rounds is False for rounds in state.measured.values()):
        return _result("pass", state)
    return _result("fail", state, "the flags ask for full float32")


def under_tf32(target: Target) -> Result:
    """Test that the policy "tf32" sets the flags to TF32, and that the probe then sees rounding."""
    with precision_policy("tf32") if target.tf32_forbidden else target.policy("tf32"):
        state = precision_state(target.device)
    if failure := _flags_differ(state, "tf32"):
        return failure
    exact = [operation for operation, rounds in state.measured.items() if not rounds]
    if not exact:
        return _result("pass", state)
    if None not in state.measured.values():
        if target.tf32_forbidden:
            return _result("note", state, "NVIDIA_TF32_OVERRIDE=0 forbids TF32, whatever the flags say")
        if not any(map(target.must_round, exact)):
            chosen = "the GPU chose a kernel without TF32 for this shape; others may use it"
            return _result("note", state, "the emulator does not reach into cuDNN" if target.emulated else chosen)
    return _result("fail", state, "the flags allow TF32")


def _flags_differ(state: PrecisionState, expected: str) -> Result | None:
    wrong = [f"{name}={state.flags[name]}" for name in OPERATIONS if state.flags[name] != expected]
    return Result("fail", f"the flags read {', '.join(wrong)}, and should be {expected}") if wrong else None


def _result(status: Status, state: PrecisionState, *remarks: str) -> Result:
    readings = ", ".join(f"{operation} {reading}" for operation, reading in probe_results(state).items())
    variables = [f"{name}={value} is set" for name, value in state.environment.items() if status == "fail"]
    return Result(status, "; ".join([readings, *remarks, *variables]))
