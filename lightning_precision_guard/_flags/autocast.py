"""Reading and suspending autocast, which is per thread and per device type."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._utils.torch_private import any_autocast_enabled

HALF_DTYPES = (torch.float16, torch.bfloat16)
_DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps")


def autocast_devices() -> list[str]:
    # torch's quick test leaves out MPS.
    if any_autocast_enabled() or torch.is_autocast_enabled("mps"):
        return [device for device in _DEVICE_TYPES if torch.is_autocast_enabled(device)]
    return []


def autocast_dtype() -> torch.dtype | None:
    return next(map(torch.get_autocast_dtype, autocast_devices()), None)


def switch_autocast(devices: list[str], enabled: bool) -> None:
    for device in devices:
        torch.set_autocast_enabled(device, enabled)


@contextmanager
def no_autocast() -> Iterator[None]:
    devices = autocast_devices()
    switch_autocast(devices, False)
    try:
        yield
    finally:
        switch_autocast(devices, True)
