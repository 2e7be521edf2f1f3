"""Measures whether a device really rounds float32 operands. Flags only give permission."""

import platform
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .._report.precision_state import PrecisionState
from .._utils.dispatcher import no_function_modes
from . import environment, switches
from .autocast import no_autocast

# 1 + _EXCESS is exact in float32, and is 1 in TF32 and bfloat16 under any rounding. Sums of a few hundred stay exact.
_EXCESS = 2.0**-12
_SIZE = 64


def precision_state(device: torch.device | str | int | None = None) -> PrecisionState:
    """Read the flags and the environment, and probe the device. Nothing is changed.

    Args:
        device: The device to probe. The default is the current CUDA device, or else the CPU.

    Returns:
        The flags, the environment variables, the hardware, and whether the probe saw each kind of operation round.

    Examples:
        >>> from lightning_precision_guard import precision_policy, precision_state
        >>> with precision_policy("tf32"):
        ...     state = precision_state("cpu")
        >>> state.policy, state.has_tf32
        ('tf32', False)
    """
    if device is None:
        device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    flags = switches.read()
    return PrecisionState(
        device=str(device),
        device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else _other_name(device),
        torch_version=f"{torch.__version__}",
        has_tf32=has_tf32(device),
        policy=str(flags.policy),
        flags=flags._asdict(),
        environment=environment.variables(),
        measured={"matmul": _rounds(_matmul, device), "conv": _rounds(_conv, device), "rnn": _rounds(_rnn, device)},
    )


def has_tf32(device: torch.device) -> bool:
    """Return whether the device has hardware for TF32."""
    if device.type != "cuda":
        return False
    if torch.version.hip:
        architecture: str = torch.cuda.get_device_properties(device).gcnArchName
        return architecture.startswith(("gfx94", "gfx95"))
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _other_name(device: torch.device) -> str:
    return f"{platform.machine()} CPU".strip() if device.type == "cpu" else device.type.upper()


def _rounds(probe: Callable[[Tensor], Tensor], device: torch.device) -> bool | None:
    """Return whether the device rounds the operands of ``probe``, or None if the probe cannot run.

    The result should equal the operand, which is just above 1. Rounding shows as the loss of most of that excess.
    """
    try:
        # A hook that asks for the state is recorded, and the probe must not be taken for its work.
        with no_function_modes(), torch.no_grad(), no_autocast(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # What a library says about the probe's kernels is not about the model.
            result = probe(torch.full((), 1 + _EXCESS, dtype=torch.float32, device=device))
            return bool(((result - 1).mean() < _EXCESS / 2).item())
    except (RuntimeError, NotImplementedError):
        return None


def _matmul(value: Tensor) -> Tensor:
    size = 2 * _SIZE
    return value.repeat(size, size) @ value.new_full((size, size), 1 / size)


def _conv(value: Tensor) -> Tensor:
    return torch.conv2d(value.repeat(2, _SIZE, 8, 8), value.new_full((_SIZE, _SIZE, 3, 3), 2.0**-6)) / 9


def _rnn(value: Tensor) -> Tensor:
    # nn.RNN is avoided, as it draws random numbers. cuDNN wants one weight buffer, always with room for two biases.
    buffer = value.new_zeros(2 * _SIZE + 2, _SIZE)
    weights = buffer[: 2 * _SIZE].fill_(1 / _SIZE).chunk(2)
    inputs = value.repeat(1, _SIZE, _SIZE)
    hidden = value.new_zeros(1, _SIZE, _SIZE)
    output, _ = torch.rnn_relu(
        inputs,
        hidden,
        weights,
        has_biases=False,
        num_layers=1,
        dropout=0.0,
        train=False,
        bidirectional=False,
        batch_first=False,
    )
    return output
