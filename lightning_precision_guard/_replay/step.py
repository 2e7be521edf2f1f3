"""A step that can be computed again: the call, its position in the run, its precision, and how to isolate it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .sharding import CAST_INPUTS

UPDATING_STAGES = ("train", "optimizer")
"""The stages whose errors reach the weights, and which run at every step."""
HOOK = "hook"
"""The stage of a check of one of the user's hooks."""

Compared = Literal["loss", "logs", "result", "outputs", "metrics", "update"]
"""What a check compares between the replays.

- ``"loss"``: the loss and the gradient.
- ``"logs"``: a returned loss and the logged values.
- ``"result"``: whatever is returned, with a gradient where one can be had.
- ``"outputs"``: whatever is returned, with no gradient.
- ``"metrics"``: what the torchmetrics objects compute from the state that they have.
- ``"update"``: a returned update of the weights.
"""

Caster = Literal["Lightning", "FSDP", "DeepSpeed"]

Uncast = Mapping[str, tuple[Tensor, Tensor]]
"""Tensors that a framework has cast to 16 bits, by name, each with its original."""


@dataclass
class Call:
    """A function with its arguments, and what to compare of its result."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    compares: Compared = "result"
    needs_grad: bool = True
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """The precision that the framework puts around the call."""
    prepare: Callable[[Any], Any] | None = None
    """The hooks that make the batch from the first argument. They run outside ``context``."""
    through_wrapper: Callable[..., Any] | None = None
    """Calls ``function`` inside a strategy's wrapper that it needs, such as one that gathers the weights."""
    can_run_again: bool = True
    """False if the adapter knows that the function must not be called twice, so that its steps are recorded."""
    verify: Callable[[Any], None] | None = None
    """Gets the ``Replayer`` after the replay as trained, and raises if ``function`` does not stand for the step."""
    title: str = ""
    """How the report names work beside the steps, if it cannot be checked."""

    @property
    def is_beside_steps(self) -> bool:
        """Whether this is work that the run does between its steps: an update, an epoch's metrics, or a hook."""
        return bool(self.title)


@dataclass
class Position:
    """Where in a run a step comes."""

    stage: str
    number: int = 0
    """The number of the training step."""
    stream: str = ""
    """A name that tells apart the steps of one stage whose values cannot be compared, such as those of two loaders."""
    starts: Literal["step", "evaluation", "last evaluation"] | None = None
    """What the step is the first of in its stream, if anything. Only such a step has a check scheduled."""
    part: int = 0
    """Counts the backward passes of one recorded step, whose losses cannot be compared with each other."""
    has_next: bool = True
    """Whether another batch follows at once."""
    is_final: bool = False
    """Whether the run ends with this stream, so that no later reading can confirm a suspicion."""
    barrier: str | None = None
    """A name that all ranks share, for a step that only some of them may take. Those then check it alone."""
    expects_all_ranks: bool = True
    """Whether the other ranks are worth a long wait at the barrier."""


@dataclass(frozen=True)
class StepPrecision:
    """How the framework reduces the precision of a step."""

    half: torch.dtype | None = None
    """The 16-bit type of autocast or of the weights."""
    is_reduced: bool = True
    """Whether the framework reduces precision. If not, nothing rounds unless the step's own code lowers it."""
    has_own_autocast: bool = False
    """Whether ``half`` comes from an autocast of the user's, and not from the framework."""
    scale_loss: Callable[[Tensor], Tensor] | None = None
    line_search: bool = False
    """Whether the optimizer does a line search, which needs a more exact loss."""
    uncast: Uncast = field(default_factory=dict)
    """The cast tensors whose originals the FP32 reference gets."""
    caster: Caster = "Lightning"
    """Who casts the weights and the inputs, if they have 16 bits."""


@dataclass(frozen=True)
class ReplayOptions:
    """What a replay has to know in order to leave the framework and the model as they were."""

    muted: Sequence[object] = ()
    """Objects whose methods do nothing in a replay, such as loggers."""
    overrides: Callable[[Any], Mapping[str, Any]] = lambda value: {}
    """Gives the attributes that an object has in a replay instead of its own, such as a module's ``log``."""
    sharded: Sequence[Any] = ()
    """The modules that FSDP has sharded. If there are any, all ranks have to replay together."""
    takes_gradient: bool = True
    """False for a model whose gradient would not fit on one rank."""
    rebuilds: Sequence[nn.Module] = ()
    """The modules whose cached tensors the replays make anew, through ``overrides``.

    A pin would not reach the real cached tensors.
    """
    writes: Sequence[Tensor] = ()
    """The tensors that are saved before a replay starts, as a fused kernel may write to them unseen."""
    perturbed: Sequence[Tensor] | None = None
    """The tensors among ``writes`` that the tests for noise perturb. If this is None, they perturb the weights."""


@dataclass(frozen=True)
class Step:
    """All that a check needs to know of one step."""

    call: Call
    position: Position
    modules: Sequence[nn.Module]
    device: torch.device
    precision: StepPrecision = StepPrecision()
    replay: ReplayOptions = ReplayOptions()
    plain_step: "Step | None" = None
    """The step without its batch hooks and casts, which is checked instead if this one cannot be replayed."""

    @property
    def framework_casts(self) -> list[str]:
        """The names of the casts to 16 bits that the framework makes, and that the FP32 reference does without."""
        inputs = [CAST_INPUTS] if self.precision.caster == "FSDP" else []
        return [*inputs, *self.precision.uncast]
