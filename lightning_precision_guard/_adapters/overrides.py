"""What Lightning's objects do in a replay instead of their own work. Classes are matched by name, without an import."""

import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import lru_cache
from typing import Any

import torch

from .._replay.stubs import log_value, log_values, no_op, run_backward
from . import lightning_private

_BY_CLASS: dict[str, dict[str, Any]] = {
    "LightningModule": {"log": log_value, "log_dict": log_values, "manual_backward": run_backward}
    | dict.fromkeys(("print", "clip_gradients"), no_op),
    "Trainer": dict.fromkeys(("print", "save_checkpoint"), no_op),
    "Fabric": {
        **dict.fromkeys(("print", "call", "save"), no_op),
        "backward": run_backward,
        "clip_gradients": lambda *args, **kwargs: torch.zeros(()),
        "no_backward_sync": lambda *args, **kwargs: nullcontext(),
    },
    "GradScaler": dict.fromkeys(("unscale_", "step", "update"), no_op),  # A replay's gradients are unscaled already.
}


def overrides(value: object) -> Mapping[str, Any]:
    """Return the attributes to replace on an object during a replay, by name."""
    return _overrides_for(type(value))(value)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _overrides_for(cls: type) -> Callable[[Any], dict[str, Any]]:
    if lightning_private.is_fabric_module(cls):
        return lightning_private.bypassing_strategy
    bases = (base for base in cls.__mro__ if re.match(r"torch\.|.*lightning", str(base.__module__)))
    table = next((_BY_CLASS[base.__name__] for base in bases if base.__name__ in _BY_CLASS), {})
    return lambda value: table


def muted(owner: Any) -> list[object]:
    """Return the objects to mute in a replay: the profiler and the loggers of a Trainer or a Fabric.

    The loggers' experiments are included, since a step may have kept one.
    """
    found: list[Any] = [getattr(owner, "profiler", None), *getattr(owner, "loggers", ())]
    for logger in found[1:]:
        with suppress(Exception):  # A logger need not have an experiment.
            found.append(logger.experiment)
    return [value for value in found if type(value).__module__ != "builtins"]
