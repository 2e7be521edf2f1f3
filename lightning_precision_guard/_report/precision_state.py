"""The precision in force on one device, and its description in words."""

from dataclasses import dataclass

from .._utils.wording import listed

OPERATIONS = {"matmul": "matmul", "conv": "convolution", "rnn": "RNN"}
_MEASURED = {True: "rounds", False: "exact", None: "could not run"}


@dataclass(frozen=True)
class PrecisionState:
    """The flags, the environment, the hardware and what the probe measured, at one moment on one device.

    Printing it gives one line for each of these.

    Args:
        device: The device, such as "cuda:0".
        device_name: The name of its hardware.
        torch_version: The version of torch.
        has_tf32: Whether the hardware has TF32.
        policy: The policy nearest to the flags.
        flags: "ieee", "tf32" or "bf16" for CUDA's matmul, conv and rnn, and for cpu_matmul, cpu_conv and cpu_rnn.
        environment: The environment variables that affect precision and are set.
        measured: For matmul, conv and rnn, whether the probe saw rounding. None where it could not run.

    Examples:
        >>> from lightning_precision_guard import precision_policy, precision_state
        >>> with precision_policy("tf32"):
        ...     state = precision_state("cpu")
        >>> state.tf32_matmul, state.has_tf32
        (True, False)
    """

    __module__ = "lightning_precision_guard"  # The name that pickles get.

    device: str
    device_name: str
    torch_version: str
    has_tf32: bool
    policy: str
    flags: dict[str, str]
    environment: dict[str, str]
    measured: dict[str, bool | None]

    @property
    def tf32_matmul(self) -> bool:
        """Whether the flags allow TF32 in matmuls."""
        return self.flags["matmul"] == "tf32"

    @property
    def tf32_conv(self) -> bool:
        """Whether the flags allow TF32 in cuDNN's convolutions or RNNs."""
        return "tf32" in (self.flags["conv"], self.flags["rnn"])

    @property
    def tf32_active(self) -> bool:
        """Whether the probe saw any operation round."""
        return any(self.measured.values())

    def __str__(self) -> str:
        rows = state_rows(self) | {"probe": describe_measurement(self)}
        return "\n".join(f"{name}: {text}" for name, text in rows.items())


def probe_results(state: PrecisionState) -> dict[str, str]:
    """Return what the probe found for each operation, in words."""
    return {OPERATIONS.get(name, name): _MEASURED[seen] for name, seen in state.measured.items()}


def state_rows(state: PrecisionState) -> dict[str, str]:
    """Return the rows of a table that describes the state."""
    return {
        "device": f"{state.device} ({state.device_name}), {'has' if state.has_tf32 else 'no'} TF32 hardware",
        "torch": state.torch_version,
        "policy": state.policy,
        "flags": ", ".join(f"{name}={value}" for name, value in state.flags.items()),
        "environment": ", ".join(f"{name}={value}" for name, value in state.environment.items()) or "nothing set",
        "probe": ", ".join(f"{name} {result}" for name, result in probe_results(state).items()) or "not run",
    }


def describe_measurement(state: PrecisionState) -> str:
    """Say in which operations the probe saw rounding."""
    rounded = [name for name, measured in state.measured.items() if measured]
    if not rounded:
        return "TF32 not measured"
    kind = "TF32 or bfloat16 rounding" if state.policy == "medium" and state.device == "cpu" else "TF32"
    return f"{kind} measured in {listed(rounded)}"
