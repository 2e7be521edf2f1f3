"""The random streams as a recorded call found them, so that its replay draws the same numbers."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Draws:
    """The state of some generators at one moment.

    Args:
        generators: The generators that the call may draw from.
        with_python: Whether to keep the global streams of Python and NumPy too.
    """

    def __init__(self, generators: list[torch.Generator], with_python: bool) -> None:
        self._states = [(generator, _state_of(generator)) for generator in generators]
        self._python: Any = (random.getstate(), np.random.get_state()) if with_python else None

    def were_used(self) -> bool:
        """Return whether any of torch's generators has moved on since."""
        for generator, state in self._states:
            if isinstance(state, Tensor):
                has_moved = not torch.equal(state, generator.get_state())
            else:
                has_moved = state.get_offset() != generator.get_offset()
            if has_moved:
                return True
        return False

    @property
    def generators(self) -> list[torch.Generator]:
        return [generator for generator, _ in self._states]

    def restore(self) -> None:
        """Put the generators back to this moment. The replay around the call undoes that."""
        for generator, state in self._states:
            if isinstance(state, Tensor):
                generator.set_state(state)
            else:
                generator.graphsafe_set_state(state.clone_state())
        if self._python:
            random.setstate(self._python[0])
            np.random.set_state(self._python[1])


def default_generators(device: torch.device) -> list[torch.Generator]:
    """Return torch's own generators for the CPU and for a device."""
    if device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def _state_of(generator: torch.Generator) -> Tensor | torch.Generator:
    # On a default CUDA generator, `set_state` would make cuDNN reseed the dropout of its RNNs.
    if generator.device.type == "cuda" and any(generator is default for default in torch.cuda.default_generators):
        return generator.clone_state()
    return generator.get_state()
