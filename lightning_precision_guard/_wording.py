"""Sentences that several parts of the package share."""

import math

from ._records import PrecisionState

HALF_WEIGHTS = (
    "the weights are 16-bit, so strict FP32 cannot be delivered in full: what they lost stays lost, and the layers "
    "around marked code still need 16-bit values. Keep float32 weights, as precision='bf16-mixed' does."
)
NEEDS_GRAPH_BREAK = (
    "a strict_fp32 region needs a graph break. Compile without fullgraph=True, move the marked code out of the "
    "compiled function, or mark the whole stage with strict_stages"
)


def percent(share: float) -> str:
    value = 100 * share
    if not math.isfinite(value):
        return "infinite"
    return f"{value:.0f}%" if 10 <= abs(value) < 1e6 else f"{value:.2g}%"


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def describe_measurement(state: PrecisionState) -> str:
    rounded = [name for name, measured in state.measured.items() if measured]
    if not rounded:
        return "TF32 not measured"
    kind = "TF32 or bfloat16 rounding" if state.policy == "medium" and state.device == "cpu" else "TF32"
    return f"{kind} measured in {listed(rounded)}"


def describe_state(state: PrecisionState) -> str:
    lines = [
        f"device: {state.device} ({state.device_name}), {'has' if state.has_tf32 else 'no'} TF32 hardware",
        f"torch: {state.torch_version}",
        f"policy: {state.policy}",
        "flags: " + ", ".join(f"{name}={value}" for name, value in state.flags.items()),
        "environment: " + (", ".join(f"{name}={value}" for name, value in state.environment.items()) or "nothing set"),
        f"probe: {describe_measurement(state)}",
    ]
    return "\n".join(lines)
