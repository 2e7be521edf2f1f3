"""The global random streams, as a failure file stores them."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass
class RandomState:
    """The global random streams, with that of one accelerator."""

    python: Any
    numpy: Any
    cpu: Tensor
    accelerators: dict[torch.device, Tensor]

    @classmethod
    def capture(cls, device: torch.device) -> "RandomState":
        accelerators = {}
        if device.type not in ("cpu", "meta"):
            accelerators[device] = torch.get_device_module(device).get_rng_state(device)
        return cls(random.getstate(), np.random.get_state(), torch.default_generator.get_state(), accelerators)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        for device, state in self.accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)
