"""What an adapter hands to the core: one call that can be made again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

UPDATING_STAGES = ("train", "optimizer")
"""Those whose errors reach the weights, and which come at every step."""


@dataclass
class Step:
    """A call, its place in the run, and how the framework around it is to be muted in a replay."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modules: Sequence[nn.Module]
    device: torch.device
    stage: str
    number: int = 0
    stream: str = ""
    """Tells apart the steps of one stage whose values cannot be compared, such as those of two loaders."""
    compares: Literal["loss", "logs", "result", "outputs", "metrics", "update"] = "result"
    """The loss and gradient; a returned loss and logged values; whatever is returned, with a gradient where one can
    be had; whatever is returned, with none; what the torchmetrics objects compute as they are; or a returned update."""
    needs_grad: bool = True
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """The precision that the framework puts around the call."""
    muted: Sequence[object] = ()
    """Objects whose methods do nothing in a replay, such as loggers."""
    overrides: Callable[[Any], Mapping[str, Any]] = lambda value: {}
    """Gives the attributes that an object has in a replay instead of its own, such as a module's ``log``."""
    half: torch.dtype | None = None
    """The 16-bit type of autocast or of the weights."""
    is_reduced: bool = True
    """False where nothing rounds unless the step's own code lowers precision."""
    scale_loss: Callable[[Tensor], Tensor] | None = None
    line_search: bool = False
    sharded: list[Any] = field(default_factory=list)
    """FSDP2 modules. With any, the replay takes no gradient."""
    has_next: bool = True
    """Whether another batch follows at once."""
    is_final: bool = False
    """Whether the run ends with this stream, so that no later reading can confirm a suspicion."""
    barrier: str | None = None
    """The same name on all ranks, for a step that only some of them may take. Those then check it alone."""
    expects_all_ranks: bool = True
    """Whether the others are worth a long wait."""
    cannot_replay: str | None = None
    """Why the step cannot be made again, if the adapter knows of a reason."""
    prepare: Callable[[Any], Any] | None = None
    """The hooks that make the batch from the first argument. They run outside ``context``."""
    uncast: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By name, each tensor that the framework has cast to 16 bits, and its original, which the reference gets."""
    rebuilds: Sequence[nn.Module] = ()
    """The modules whose cached tensors ``overrides`` has the replays make anew. A pin would not reach the real ones."""
    plainer: "Step | None" = None
    """What is checked instead if this cannot be replayed."""
    writes: Sequence[Tensor] = ()
    """Saved before a replay starts, as a fused kernel may write them unseen."""
    inputs: Sequence[Tensor] | None = None
    """Those of ``writes`` that the tests for noise perturb, if not the weights."""
    title: str | None = None
    """For work beside the steps, its name in ``report.unchecked``. A check of it is skipped without a warning."""
