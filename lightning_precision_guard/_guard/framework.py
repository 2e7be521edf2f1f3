"""What an adapter tells the core about its framework, and about the run that it is starting."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

from .._check.formats import half_weight_type
from .._flags.autocast import HALF_DTYPES
from .._options import Options
from .._replay.sharding import sharded_parts
from .._replay.step import Uncast
from .._report.run_result import RunResult
from .._utils.distributed import RankGroup

LogFunction = Callable[[dict[str, float], int], object]
"""A function that takes values by name, and the number of their step."""


@dataclass(frozen=True)
class FrameworkOutput:
    """Where the guard's lines, values and files go."""

    print: Callable[[str], None]
    loggers: Callable[[], Iterable[tuple[str, LogFunction]]] = tuple
    """Gives each logger with its name. Only rank 0 calls it."""
    mirror: Callable[[dict[str, float]], None] | None = None
    """Gets the logged values on every rank."""
    file_prefix: Callable[[], str | None] = lambda: None
    """Gives the start of the paths in a logger's folder, if there is such a folder. Only rank 0 calls it."""
    root_folder: str = ""
    """Where the report goes if no logger has a folder. The default is the working folder."""


@dataclass(frozen=True)
class Framework:
    """The ranks, the model and the precision of one run."""

    ranks: RankGroup
    device: torch.device
    modules: list[nn.Module]
    """The root modules. The adapter may add to the list during the run."""
    output: FrameworkOutput
    wrappers: Callable[[], Iterable[nn.Module]] = tuple
    """Gives what a strategy has put around the root modules, such as FSDP1's root or DeepSpeed's engine."""
    partitions_weights: Callable[[], bool] = lambda: False
    """Says whether ZeRO-3 shards the weights. A replay would then have no room for their gradient."""
    has_engine: bool = False
    """Whether an engine keeps the gradients and the master weights, where the guard does not reach them."""
    optimizers: Callable[[], Iterable[Any]] = tuple
    scaler: Callable[[], GradScaler | None] = lambda: None
    accumulated_batches: Callable[[], int] = lambda: 1
    """Gives the number by which the framework divides a step's loss."""
    callbacks: Sequence[object] = ()
    """Other objects that may keep copies of the weights, such as a moving average."""
    step_functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """The step of each stage. Empty for a loop of the user's own, which trains and scores in any order."""
    watched_functions: Sequence[object] = ()
    """The watched functions. Like the modules, they help to resolve a dotted path."""

    precision: str = ""
    """The framework's name for its precision setting. Empty for plain float32."""
    dtype: torch.dtype = torch.float32
    """The type that the framework computes in."""
    casts_weights: bool = False
    """Whether the framework casts the weights to a 16-bit ``dtype`` too."""
    tf32_advice: str = ""
    """What the framework has told the user to do about TF32, on a GPU where it was off."""

    muted: Callable[[], Sequence[object]] = tuple
    """Gives the objects whose methods do nothing in a replay, such as loggers."""
    overrides: Callable[[Any], Mapping[str, Any]] = lambda value: {}
    """Gives the attributes that an object has in a replay instead of its own. ``stubs`` has the usual ones."""
    cannot_replay: str | None = None
    """Why no step of this run can be replayed."""

    @property
    def is_own_loop(self) -> bool:
        """Whether the loop is the user's own, so that nothing says when a batch or a stage ends."""
        return not self.step_functions

    @property
    def half(self) -> torch.dtype | None:
        """The 16-bit type of the framework's autocast, or of any weight."""
        return self.dtype if self.dtype in HALF_DTYPES else half_weight_type([*self.modules, *self.wrappers()])

    @property
    def sharded(self) -> list[nn.Module]:
        """The modules that FSDP has sharded."""
        return sharded_parts([*self.wrappers(), *self.modules])

    @property
    def frees_weights(self) -> bool:
        """Whether the layers have their whole weights only while they run, so that no recording can read them."""
        return bool(self.sharded) or self.partitions_weights()

    @property
    def model_name(self) -> str | None:
        """The class of the first module."""
        return type(self.modules[0]).__qualname__ if self.modules else None


class RawBatch(NamedTuple):
    """A batch as it was before the framework's hooks, so that a check can replay those as a part of the step."""

    batch: Any
    prepare: Callable[[Any], Any]
    """The hooks that make the step's batch from it."""
    uncast: Uncast


@dataclass(frozen=True)
class RunSettings:
    """The options of one run, and how it behaves towards the program around it."""

    options: Options
    leaves_flags_to_program: bool = False
    """Whether, under "inherit", the program may change the flags without a warning, and its changes outlast the run."""
    allows_absent_modules: bool = False
    """Whether a given pin may name a submodule that this model lacks, as when several models get the same pins."""
    explains_every_stage: bool = False
    """Whether to search for the cause in each stage that diverges, and not only in the first."""
    prints_closing_line: bool = True
    folder_without_report: str | None = None
    """A folder in which the run saves no report, as someone else does."""
    on_result: Callable[[RunResult], None] | None = None
    """Gets what the run has found so far, after every check."""
