"""What an adapter tells the monitor about a run, and how the monitor logs and warns."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._check.formats import half_weight_type
from .._flags.autocast import HALF_DTYPES
from .._utils.distributed import RankGroup
from .._utils.errors import PrecisionGuardWarning, describe_error
from .launch import Launch


@dataclass
class RunContext:
    """The ranks, the device, the modules and the loggers of one run."""

    ranks: RankGroup
    device: torch.device
    precision: str
    """The framework's name for its precision setting. Empty for plain float32."""
    modules: list[nn.Module]
    loggers: Callable[[], Sequence[Any]]
    print: Callable[[str], None]
    dtype: torch.dtype = torch.float32
    """The type that the framework computes in."""
    casts_weights: bool = False
    """Whether the framework casts the weights to a 16-bit ``dtype`` too."""
    tf32_advice: str = ""
    """What the framework has told the user to do about TF32, on a GPU where it was off."""
    root_folder: str = ""
    """Where the report goes if no logger has a folder. The default is the working folder."""
    optimizers: Callable[[], Iterable[Any]] = tuple
    mirror: Callable[[dict[str, float]], None] | None = None
    """A function that gets every logged value, as the loggers do."""
    around_logging: Callable[[Any], AbstractContextManager[Any]] = nullcontext
    """A factory of the context that is entered around each write to a logger."""
    cannot_replay: str | None = None
    """Why no step of this run can be replayed."""
    near: Sequence[object] = ()
    """The watched functions. Like the modules, they help to resolve a dotted path."""
    is_own_loop: bool = False
    """Whether the loop is the user's own, which trains and scores in any order."""
    launch: Launch | None = field(default_factory=Launch.current)
    """The settings of ``precision-guard run``, if it has started this program."""
    latest: dict[str, float] = field(default_factory=dict)
    told: set[str] = field(default_factory=set)

    @property
    def half(self) -> torch.dtype | None:
        """The 16-bit type of the framework's autocast, or of any weight."""
        return self.dtype if self.dtype in HALF_DTYPES else half_weight_type(self.modules)

    def info(self, text: str) -> None:
        if self.ranks.rank == 0:
            self.print(f"PrecisionGuard: {text}")

    def warn_once(self, topic: str, text: str) -> None:
        """Warn, once for each topic and only on rank 0."""
        if topic not in self.told and self.ranks.rank == 0:
            self.told.add(topic)
            warnings.warn(f"PrecisionGuard: {text}", PrecisionGuardWarning, stacklevel=2)

    def log(self, values: dict[str, float], step: int) -> None:
        """Send values to the mirror and, on rank 0, to the loggers, with "precision/" before their names."""
        values = {f"precision/{name}": value for name, value in values.items()}
        self.latest.update(values)
        if self.mirror:
            self.mirror(values)
        for logger in self.loggers() if self.ranks.rank == 0 else ():
            try:
                with self.around_logging(logger):
                    logger.log_metrics(dict(values), step)
            except Exception as error:
                self.warn_once("logger", f"{type(logger).__name__} refused the guard's values: {describe_error(error)}")

    def file_prefix(self) -> str | None:
        """Return the path prefix of the guard's files in a logger's folder, or None. Only rank 0 knows it."""
        for logger in self.loggers():
            own = getattr(logger, "log_dir", None)
            folder = own or getattr(logger, "save_dir", None)
            if folder:
                # Runs of MLflow and W&B share their folder. MLflow would take a subfolder for an experiment.
                return os.path.join(folder, "" if own else f"{logger.version}_")
        return None
