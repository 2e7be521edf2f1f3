"""The modules and optimizers that a Fabric has set up. Fabric keeps no list of them."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from ..._replay.copier import Copier
from ..._replay.recording import Recording
from ..._replay.stubs import no_op
from .. import common, lightning_private

_MUTED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("print", "call", "save"), no_op),
    "clip_gradients": lambda *args, **kwargs: torch.zeros(()),
    "no_backward_sync": lambda *args, **kwargs: nullcontext(),
}


class SetupRegistry:
    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.wrappers: WeakSet[nn.Module] = WeakSet()
        self.optimizers: WeakSet[Any] = WeakSet()
        self._numbers: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._added = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned process sets up its own."""
        return SetupRegistry, ()

    def add_module(self, module: nn.Module) -> bool:
        """Whether it is new."""
        if is_new := module not in self.modules:
            self.modules.append(module)
            self._numbers[module], self._added = self._added, self._added + 1
        return is_new

    def add_wrapper(self, wrapper: nn.Module) -> bool:
        """Whether its module is new."""
        self.wrappers.add(wrapper)
        return self.add_module(lightning_private.original_of(wrapper))

    def name_of(self, wrapper: nn.Module) -> str:
        return f"module {self._numbers[lightning_private.original_of(wrapper)]}"

    def find_wrappers(self, is_ours: Callable[[nn.Module], bool]) -> None:
        """No hook is shown a wrapper before its first call, and a replay of that call already has to bypass DDP."""
        objects = gc.get_objects()
        kinds = set(filter(lightning_private.is_fabric_module_class, set(map(type, objects))))
        found = [candidate for candidate in objects if type(candidate) in kinds and is_ours(candidate)]
        for wrapper in sorted(found, key=lambda wrapper: list(dict(wrapper.named_parameters()))):  # As on all ranks.
            self.add_wrapper(wrapper)

    def drop_unused(self) -> None:
        """Let go of the models that the loop has let go of, as from one fold to the next."""
        in_use = {id(lightning_private.original_of(wrapper)) for wrapper in self.wrappers}
        self.modules[:] = [module for module in self.modules if id(module) in in_use]

    def isolate(self, fabric: Any, copier: Copier, recording: Recording) -> None:
        if fabric is not None:
            lightning_private.mute_loggers(copier, fabric, backward=recording.manual_backward, **_MUTED)
            common.protect_scaler(copier, fabric.strategy.precision)
        copier.handles_wrapper = lightning_private.bypass_strategy
        copier.copy([*self.wrappers, *self.optimizers])
        for module in self.modules:
            if hasattr(type(module), "log_dict"):
                recording.stand_in_for(copier.copy(module))
