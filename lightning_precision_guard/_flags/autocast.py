"""Reads and suspends autocast, which is per thread and per device type."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from .._utils.torch_private import any_autocast_enabled

HALF_DTYPES = (torch.float16, torch.bfloat16)
_DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps")


def autocast_devices() -> list[str]:
    """Return the device types for which autocast is on."""
    # torch's quick test leaves out MPS.
    if any_autocast_enabled() or torch.is_autocast_enabled("mps"):
        return [device for device in _DEVICE_TYPES if torch.is_autocast_enabled(device)]
    return []


def autocast_dtype() -> torch.dtype | None:
    """Return the dtype of the first device type for which autocast is on, or None."""
    devices = autocast_devices()
    return torch.get_autocast_dtype(devices[0]) if devices else None


def switch_autocast(devices: list[str], enabled: bool) -> None:
    for device in devices:
        torch.set_autocast_enabled(device, enabled)


@contextmanager
def no_autocast() -> Iterator[None]:
    """Turn autocast off for all device types inside the block."""
    devices = autocast_devices()
    switch_autocast(devices, False)
    try:
        yield
    finally:
        switch_autocast(devices, True)


def recorded_without_autocast(devices: list[str]) -> ExitStack:
    """Turn autocast off in a way that an export records, and return the stack whose closing turns it back on.

    An exported graph records ``torch.autocast``, and not the switch behind it.
    """
    stack = ExitStack()
    for device in devices:
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack
