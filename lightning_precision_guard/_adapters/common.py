"""Helpers that the callback and the plugin share, to describe Lightning's runs and steps."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from .._flags.autocast import no_autocast
from .._monitor.cast_record import CastRecord, Uncast
from .._monitor.context import RunContext
from .._replay.step import Call, Position, ReplayOptions, Step, StepPrecision
from .._utils.distributed import RankGroup
from .._utils.errors import log
from . import import_keeping_logger
from .overrides import muted, overrides

_NO_REPLAY = {
    "FSDPStrategy": "FSDP1's flat parameters cannot be replayed safely, so only the policy and logging apply",
    "DeepSpeedStrategy": "DeepSpeed's engine cannot be replayed safely, so only the policy and logging apply",
    "XLAAccelerator": "XLA's lazy graphs cannot be replayed, and do not follow torch's TF32 flags",
    "TransformerEnginePrecision": "Transformer Engine keeps its FP8 scales where a replay would change them",
}


def standalone_class(module: str, name: str) -> type:
    """Return a class of Lightning's standalone package, or an empty class if that cannot be imported.

    A subclass of both packages' classes is accepted by both.
    """
    try:
        return getattr(import_keeping_logger(module), name)
    except Exception:  # The package is absent, or too old for this torch.
        return type(name, (), {})


def context_for_owner(owner: Any, precision: Any, modules: list[nn.Module]) -> RunContext:
    """Build the run context for a Trainer or a Fabric, and its precision plugin."""
    classes = [cls.__name__ for part in (owner.strategy, owner.accelerator, precision) for cls in type(part).__mro__]
    word = str(precision.precision)
    dtypes = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}
    return RunContext(
        ranks=RankGroup(owner.global_rank, owner.world_size),
        device=owner.strategy.root_device,
        precision="" if word == "32-true" else word,
        modules=modules,
        loggers=lambda: owner.loggers,
        print=rank_zero_info,
        dtype=next((dtype for part, dtype in dtypes.items() if part in word), torch.float32),
        casts_weights=word.endswith("16-true"),
        # Lightning gives this advice when it sets the device up, before any hook of ours runs.
        tf32_advice="Lightning's advice to call set_float32_matmul_precision",
        cannot_replay=next((reason for name, reason in _NO_REPLAY.items() if name in classes), None),
    )


def describe_step(owner: Any, precision: Any, run: Any, optimizers: Iterable[Any], stage: str, **fields: Any) -> Step:
    """Build a step for ``owner``, which is a Trainer, a Fabric or None.

    ``fields`` has the fields of :class:`Step` that each adapter fills in its own way.
    """
    modules = run.context.modules
    scaler = getattr(precision, "scaler", None)
    is_lbfgs = any("LBFGS" in cls.__name__ for optimizer in optimizers for cls in type(optimizer).__mro__)
    half = fields.pop("half", None) or run.half
    call = {name: fields.pop(name) for name in Call.__dataclass_fields__ if name in fields}
    sharded = [part for module in modules for part in module.modules() if hasattr(type(part), "reshard")]
    return Step(
        Call(needs_grad=stage == "train", **call),
        Position(stage, **fields),
        modules,
        run.context.device,
        StepPrecision(
            half=half,
            is_reduced=(run.any_tf32 and run.is_fast(stage)) or bool(half),
            scale_loss=scaler.scale if scaler is not None and scaler.is_enabled() else None,
            line_search=stage == "train" and is_lbfgs,
        ),
        ReplayOptions(muted(owner), overrides, sharded),
    )


def with_uncast(step: Step, casts: CastRecord, batch: Uncast | None = None) -> Step:
    """Return the step with its buffers and batch entries as they were before Lightning cast them."""
    try:
        caches = casts.caches()
        uncast = {**(batch or {}), **casts.buffers()}
    except Exception as error:  # Such as a lack of memory, which must not end the run.
        log.debug("The buffers could not be compared with their originals.", exc_info=error)
        return step
    if not (caches or uncast):
        return step
    by_id = {id(module): first for module, first in caches.items()}
    rebuilding = (lambda value: by_id.get(id(value)) or overrides(value)) if caches else overrides
    replay = replace(step.replay, overrides=rebuilding, rebuilds=list(caches))
    precision = replace(step.precision, uncast=uncast)
    return replace(step, precision=precision, replay=replay, plain_step=step.plain_step or step)


@contextmanager
def without_autocast(context: AbstractContextManager[Any]) -> Iterator[None]:
    with context, no_autocast():
        yield
