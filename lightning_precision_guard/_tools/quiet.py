"""Lets a tool run and time many Trainers without their notices, and without lasting changes to the process."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer

from .. import precision_policy
from .._adapters.launch import LAUNCH_VARIABLE
from .._replay.rng import RandomState
from . import VARIABLE

_LIGHTNING_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_CHATTER = ("does not have many workers", "smaller than the logging interval", "LeafSpec.* is deprecated")
_SET_BY_LIGHTNING = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG")


def bare_trainer(device: torch.device, steps: int, *callbacks: Callback, **options: Any) -> Trainer:
    """Build a Trainer for one device that shows nothing and writes no files."""
    return Trainer(
        callbacks=list(callbacks),
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        plugins=[LightningEnvironment()],  # Under SLURM, Lightning would take this process for one rank of the job.
        max_steps=steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def clock(device: torch.device) -> float:
    """Wait for the device to finish its work, and return the time."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@contextmanager
def quietly(*more_loggers: str) -> Iterator[None]:
    """Hide Lightning's notices. Warnings about the user's own code still show."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, (*_LIGHTNING_LOGGERS, *more_loggers)):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        stack.enter_context(warnings.catch_warnings())
        for text in _CHATTER:
            warnings.filterwarnings("ignore", f".*{text}")
        yield


@contextmanager
def without_trace() -> Iterator[None]:
    """Restore, after the block, the process-wide state that seeding, a Trainer and the user's script change."""
    with ExitStack() as stack:
        stack.enter_context(precision_policy("inherit"))
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
        if torch.backends.mps.is_available():
            gpus.append("mps")
        for device in ("cpu", *gpus):
            stack.callback(RandomState.capture(torch.device(device)).restore)
        stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        for name in _SET_BY_LIGHTNING:
            stack.callback(_put_variable, name, os.environ.get(name))
        for name in (VARIABLE, LAUNCH_VARIABLE):  # A tool's Trainers have the guard that the tool gives them, or none.
            stack.callback(_put_variable, name, os.environ.pop(name, None))
        yield


def _put_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
