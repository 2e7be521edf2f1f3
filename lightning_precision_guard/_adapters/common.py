"""What the callback and the plugin ask of Lightning in the same way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from .._flags.autocast import no_autocast
from .._monitor.context import RunContext
from .._replay.copier import Copier
from .._replay.stubs import no_op
from .._utils.distributed import RankGroup

_NO_REPLAY = {
    "FSDPStrategy": "FSDP1's flat parameters cannot be replayed safely, so only the policy and logging apply",
    "DeepSpeedStrategy": "DeepSpeed's engine cannot be replayed safely, so only the policy and logging apply",
    "XLAAccelerator": "XLA's lazy graphs cannot be replayed, and do not follow torch's TF32 flags",
    "TransformerEnginePrecision": "Transformer Engine keeps its FP8 scales where a replay would change them",
}


def twin(module: str, name: str) -> type:
    """The same class in Lightning's standalone package. A subclass of both is accepted by both."""
    try:
        return getattr(import_module(module), name)
    except Exception:  # It is absent, or too old for this torch.
        return type(name, (), {})


def context_for_owner(owner: Any, precision: Any, modules: list[nn.Module]) -> RunContext:
    """For a Trainer or a Fabric, and its precision plugin."""
    classes = [cls.__name__ for part in (owner.strategy, owner.accelerator, precision) for cls in type(part).__mro__]
    return RunContext(
        ranks=RankGroup(owner.global_rank, owner.world_size),
        device=owner.strategy.root_device,
        precision=str(precision.precision),
        modules=modules,
        loggers=lambda: owner.loggers,
        print=rank_zero_info,
        cannot_replay=next((reason for name, reason in _NO_REPLAY.items() if name in classes), None),
    )


def sharded_modules(roots: Sequence[nn.Module]) -> list[nn.Module]:
    return [module for root in roots for module in root.modules() if hasattr(type(module), "reshard")]


def loss_scaling(precision: Any) -> Callable[[Tensor], Tensor] | None:
    scaler = getattr(precision, "scaler", None)
    return scaler.scale if scaler is not None and scaler.is_enabled() else None


def protect_scaler(copier: Copier, precision: Any) -> None:
    """A replay's gradients are unscaled already."""
    if (scaler := getattr(precision, "scaler", None)) is not None:
        copier.protect(scaler, **dict.fromkeys(("unscale_", "step", "update"), no_op))


def uses_line_search(optimizers: Sequence[Any]) -> bool:
    return any("LBFGS" in cls.__name__ for optimizer in optimizers for cls in type(optimizer).__mro__)


@contextmanager
def without_autocast(context: AbstractContextManager[Any]) -> Iterator[None]:
    with context, no_autocast():
        yield
