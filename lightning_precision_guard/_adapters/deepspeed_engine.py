"""What the guard has to know of DeepSpeed. Its classes are matched by name, without an import."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._guard import Framework, stubs
from .._utils.torch_private import tree_map_only


def is_engine_class(cls: type) -> bool:
    return any(base.__name__ == "DeepSpeedEngine" for base in cls.__mro__)


def is_engine(value: object) -> bool:
    return is_engine_class(type(value))


def with_engines(framework: Framework) -> Framework:
    """Add to the description of a DeepSpeed run what its engines do in place of torch."""

    def engines() -> list[Any]:
        return list(filter(is_engine, framework.wrappers()))

    return replace(
        framework,
        has_engine=True,
        scaler=lambda: _scaler_of(engines()),
        partitions_weights=lambda: any(engine.zero_optimization_partition_weights() for engine in engines()),
    )


def engine_overrides(engine: Any) -> dict[str, Any]:
    """Return the attributes with which an engine only computes, and neither reduces nor updates."""
    return {"forward": partial(_forward, engine), "backward": _backward, "step": stubs.no_op, "zero_grad": stubs.no_op}


def _forward(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call an engine's module in the precision that its configuration asks for."""
    if engine.fp16_auto_cast():
        args = tree_map_only(Tensor, lambda tensor: tensor.half() if tensor.is_floating_point() else tensor, args)
    has_autocast = hasattr(type(engine), "torch_autocast_enabled") and engine.torch_autocast_enabled()
    with torch.autocast(engine.device.type, engine.torch_autocast_dtype()) if has_autocast else nullcontext():
        return engine.module(*args, **kwargs)


def _backward(loss: Tensor, retain_graph: bool = False, **options: Any) -> Tensor:
    stubs.run_backward(loss, retain_graph=retain_graph)
    return loss


class _LossScale:
    """The loss scale of an engine's optimizer, with the methods of a ``GradScaler``."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def is_enabled(self) -> bool:
        return True

    def get_scale(self) -> float:
        return float(self._engine.optimizer.loss_scale)

    def scale(self, outputs: Tensor) -> Tensor:
        return outputs.float() * (self.get_scale() / float(self._engine.gradient_accumulation_steps()))


def _scaler_of(engines: list[Any]) -> Any:
    """Return the scaler of the first engine that has one."""
    for engine in engines:
        if engine.fp16_enabled() and hasattr(engine.optimizer, "loss_scale"):
            return _LossScale(engine)
        if scaler := getattr(engine, "torch_autocast_z0_gradscaler", None):
            return scaler
    return None
