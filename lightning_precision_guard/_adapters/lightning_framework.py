"""Describes what a Trainer and a Fabric have in common to the guarded run."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers.logger import Logger
from lightning.fabric.plugins import Precision
from lightning.pytorch import Trainer
from torch import nn

from .._guard import Framework, FrameworkOutput
from .._utils.distributed import RankGroup
from .._utils.errors import USES_TRANSFORMER_ENGINE
from .deepspeed_engine import with_engines
from .replay_overrides import overrides

_NO_REPLAY = {
    "XLAAccelerator": "XLA's lazy graphs cannot be replayed, and do not follow torch's TF32 flags",
    "TransformerEnginePrecision": f"the run uses {USES_TRANSFORMER_ENGINE}",
}
_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}


def describe_lightning(
    owner: Trainer | Fabric,
    plugin: Precision,
    modules: list[nn.Module],
    wrappers: Callable[[], Iterable[nn.Module]],
    output: FrameworkOutput,
) -> Framework:
    """Describe a Trainer or a Fabric, with its precision plugin."""
    parts = (owner.strategy, owner.accelerator, plugin)
    class_names = [cls.__name__ for part in parts for cls in type(part).__mro__]
    precision = str(plugin.precision)
    framework = Framework(
        ranks=RankGroup(owner.global_rank, owner.world_size),
        device=owner.strategy.root_device,
        modules=modules,
        output=output,
        wrappers=wrappers,
        scaler=partial(getattr, plugin, "scaler", None),
        precision="" if precision == "32-true" else precision,
        dtype=next((dtype for word, dtype in _DTYPES.items() if word in precision), torch.float32),
        casts_weights=casts_weights(plugin),
        # Lightning gives this advice when it sets the device up, before any hook of ours runs.
        tf32_advice="Lightning's advice to call set_float32_matmul_precision",
        muted=partial(_profiler_and_loggers, owner),
        overrides=overrides,
        cannot_replay=next((reason for name, reason in _NO_REPLAY.items() if name in class_names), None),
    )
    return with_engines(framework) if "DeepSpeedStrategy" in class_names else framework


def casts_weights(plugin: Precision) -> bool:
    """Return whether a precision plugin casts the weights and the batch to 16 bits."""
    endings = ("16-true", "16-mixed") if _is_a(plugin, "DeepSpeedPrecision") else "16-true"
    return str(plugin.precision).endswith(endings)


def casts_buffers(plugin: Precision) -> bool:
    """Return whether a precision plugin, or the strategy that it serves, casts the buffers to 16 bits."""
    return casts_weights(plugin) or (_is_a(plugin, "FSDPPrecision") and "16" in plugin.precision)


def _is_a(plugin: Precision, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(plugin).__mro__)


def file_prefix(loggers: Iterable[Logger]) -> str | None:
    """Return the start of the paths of the guard's files in a logger's folder, or None if no logger has a folder."""
    for logger in loggers:
        if own_folder := getattr(logger, "log_dir", None):
            return os.path.join(own_folder, "")
        # Runs of MLflow and W&B share their folder. MLflow would take a subfolder for an experiment.
        if shared_folder := getattr(logger, "save_dir", None):
            return os.path.join(shared_folder, f"{logger.version}_")
    return None


def _profiler_and_loggers(owner: Trainer | Fabric) -> list[object]:
    """Return the objects to mute in a replay. The loggers' experiments are among them, since a step may keep one."""
    loggers: list[Any] = list(owner.loggers)
    found = [getattr(owner, "profiler", None), *loggers]
    for logger in loggers:
        with suppress(Exception):  # A logger need not have an experiment.
            found.append(logger.experiment)
    return [value for value in found if type(value).__module__ != "builtins"]
