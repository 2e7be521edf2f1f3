"""What a framework's objects do in a replay instead of their work. Classes are matched by name, without an import."""

import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch

from .._guard import stubs
from . import lightning_private
from .deepspeed_engine import engine_overrides, is_engine_class

_BY_CLASS: dict[str, dict[str, Any]] = {
    "LightningModule": {
        "log": stubs.log_value,
        "log_dict": stubs.log_values,
        "manual_backward": stubs.run_backward,
        "print": stubs.no_op,
        "clip_gradients": stubs.no_op,
    },
    "Trainer": dict.fromkeys(("print", "save_checkpoint"), stubs.no_op),
    "Fabric": {
        **dict.fromkeys(("print", "call", "save"), stubs.no_op),
        "backward": stubs.run_backward,
        "clip_gradients": lambda *args, **kwargs: torch.zeros(()),
        "no_backward_sync": lambda *args, **kwargs: nullcontext(),
    },
    "DeepSpeedOptimizer": {"step": stubs.no_op_step, "zero_grad": stubs.no_op},
    # A replay's gradients are unscaled already.
    "GradScaler": dict.fromkeys(("unscale_", "step", "update"), stubs.no_op),
}


def overrides(value: object) -> Mapping[str, Any]:
    """Return the attributes to replace on an object during a replay, by name."""
    return _overrides_for(type(value))(value)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _overrides_for(cls: type) -> Callable[[Any], dict[str, Any]]:
    if lightning_private.is_fabric_module(cls):
        return lightning_private.bypassing_strategy
    if is_engine_class(cls):
        return engine_overrides
    bases = (base for base in cls.__mro__ if re.match(r"torch\.|deepspeed\.|.*lightning", str(base.__module__)))
    table = next((_BY_CLASS[base.__name__] for base in bases if base.__name__ in _BY_CLASS), {})
    return lambda value: table
