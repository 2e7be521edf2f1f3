"""The device under test: which precisions it has, and how to make it repeatable."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

from ... import emulate_tf32, precision_policy, precision_state
from ..quiet import without_trace

AUTOCAST_DTYPES = {"TF32": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_FORBIDDEN = "NVIDIA_TF32_OVERRIDE=0 turns TF32 off"


@dataclass(frozen=True)
class Target:
    """The device under test, and the precisions to test on it."""

    device: torch.device
    name: str
    precisions: tuple[str, ...]
    why_emulated: str | None
    tf32_forbidden: bool = False
    """Whether the hardware has TF32, and NVIDIA_TF32_OVERRIDE turns it off."""

    @property
    def emulated(self) -> bool:
        return self.why_emulated is not None

    def policy(self, policy: Literal["tf32", "fp32"]) -> AbstractContextManager[None]:
        """Apply a policy, under the emulator if the device needs it."""
        return emulate_tf32(policy) if self.emulated else precision_policy(policy)

    def must_round(self, operation: str) -> bool:
        """Return whether TF32 has to show in an operation.

        Off the CPU only matmuls do: cuDNN may choose a kernel without TF32, and the emulator does not reach into it.
        """
        return operation == "matmul" or self.device.type == "cpu"


def find_target(name: str | None) -> Target:
    """Look up the value of ``--device``. Raises ValueError if it is not a usable device of this machine."""
    device = _parse(name)
    try:
        with without_trace():
            _configure_cublas()
            state = precision_state(device)
        precisions = _precisions(device)
    except RuntimeError as error:
        raise ValueError(f"{device} cannot be used: {error}") from error
    forbidden = state.has_tf32 and not torch.version.hip and os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"
    why_emulated = None
    if forbidden:
        why_emulated = _FORBIDDEN
    elif not state.has_tf32:
        why_emulated = "this device has no TF32"
    return Target(device, state.device_name, precisions, why_emulated, forbidden)


def _parse(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    choices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    default = "cuda" if gpus else "cpu"
    word = default if name is None else name.strip().lower()
    if word not in choices:
        reason = ""
        if word.startswith("cuda") and not gpus:
            reason = " torch sees no GPU." if torch.backends.cuda.is_built() else " This torch was built without CUDA."
        raise ValueError(f"--device {name!r} is not available.{reason} Choose from {', '.join(map(repr, choices))}.")
    return torch.device("cuda", torch.cuda.current_device()) if word == "cuda" else torch.device(word)


def _precisions(device: torch.device) -> tuple[str, ...]:
    if device.type == "cpu":
        return ("TF32", "bf16-mixed")  # On a CPU, Lightning turns 16-mixed into bf16-mixed.
    has_bf16 = torch.version.hip or torch.cuda.get_device_capability(device) >= (8, 0)
    return ("TF32", "bf16-mixed", "16-mixed") if has_bf16 else ("TF32", "16-mixed")


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Use deterministic algorithms inside a ``with`` block, and restore the settings afterwards."""
    cudnn = torch.backends.cudnn
    with without_trace(), ExitStack() as stack:
        stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        cudnn.deterministic = True
        cudnn.benchmark = False
        _configure_cublas()
        # With warn_only, fused attention keeps its nondeterministic backward.
        torch.use_deterministic_algorithms(True)
        try:
            torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)
        except RuntimeError as error:
            if "CUBLAS_WORKSPACE_CONFIG" not in str(error):
                raise
            torch.use_deterministic_algorithms(True, warn_only=True)  # The process had used cuBLAS before.
        yield


def _configure_cublas() -> None:
    """Set the variable that deterministic matmuls need. Older versions of torch read it once, at the first matmul."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
