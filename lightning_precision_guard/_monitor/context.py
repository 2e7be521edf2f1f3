"""What an adapter tells the monitor about a run, and how the monitor speaks through it."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._flags.autocast import HALF_DTYPES
from .._utils.distributed import RankGroup
from .._utils.errors import PrecisionGuardWarning, describe_error
from .._utils.torch_private import gathered_dtype


@dataclass
class RunContext:
    ranks: RankGroup
    device: torch.device
    precision: str
    """Lightning's word, such as "bf16-mixed"."""
    modules: list[nn.Module]
    loggers: Callable[[], Sequence[Any]]
    print: Callable[[str], None]
    mirror: Callable[[dict[str, float]], None] | None = None
    """Also gets every logged value."""
    cannot_replay: str | None = None
    """Why no step of this run can be replayed."""
    near: Sequence[object] = ()
    """Functions in use, beside the modules, by which a dotted path may be found."""
    latest: dict[str, float] = field(default_factory=dict)
    told: set[str] = field(default_factory=set)

    @property
    def half(self) -> torch.dtype | None:
        """The 16-bit type of the framework's autocast, or of any weight."""
        if "16" in self.precision:
            return torch.bfloat16 if "bf16" in self.precision else torch.float16
        return half_weight_type(self.modules)

    def say(self, text: str) -> None:
        if self.ranks.rank == 0:
            self.print(f"PrecisionGuard: {text}")

    def tell(self, topic: str, text: str) -> None:
        """Warn, once for each topic and only on rank 0."""
        if topic not in self.told and self.ranks.rank == 0:
            self.told.add(topic)
            warnings.warn(f"PrecisionGuard: {text}", PrecisionGuardWarning, stacklevel=2)

    def log(self, values: dict[str, float], step: int) -> None:
        values = {f"precision/{name}": value for name, value in values.items()}
        self.latest.update(values)
        if self.mirror:
            self.mirror(values)
        for logger in self.loggers() if self.ranks.rank == 0 else ():
            try:
                logger.log_metrics(dict(values), step)
            except Exception as error:
                self.tell("logger", f"{type(logger).__name__} refused the guard's values: {describe_error(error)}")

    def file_prefix(self) -> str | None:
        """How the paths of the guard's files start, in a logger's local folder. Only rank 0 knows it."""
        for logger in self.loggers():
            own = getattr(logger, "log_dir", None)
            folder = own or getattr(logger, "save_dir", None)
            if folder and "://" not in str(folder):
                # Runs of MLflow and W&B share their folder. MLflow would take a subfolder for an experiment.
                return os.path.join(folder, "" if own else f"{logger.version}_")
        return None


def half_weight_type(modules: Sequence[nn.Module]) -> torch.dtype | None:
    dtypes: list[torch.dtype | None] = [weight.dtype for module in modules for weight in module.parameters()]
    dtypes += [gathered_dtype(part) for module in modules for part in module.modules()]
    return next((dtype for dtype in dtypes if dtype in HALF_DTYPES), None)


def format_name(half: torch.dtype | None, emulated: bool, cpu_bfloat16: bool = False) -> str:
    if half:
        return "bf16" if half == torch.bfloat16 else "fp16"
    return "TF32 (emulated)" if emulated else "bf16 matmuls" if cpu_bfloat16 else "TF32"
