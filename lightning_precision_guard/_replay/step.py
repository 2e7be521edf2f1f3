"""What an adapter hands to the core: one call that can be made again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

UPDATING_STAGES = ("train", "optimizer")
"""The stages whose errors reach the weights, and which run at every step."""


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
    """A name that tells apart the steps of one stage whose values cannot be compared, such as those of two loaders."""
    compares: Literal["loss", "logs", "result", "outputs", "metrics", "update"] = "result"
    """What a check compares between the replays.

    - ``"loss"``: the loss and the gradient.
    - ``"logs"``: a returned loss and the logged values.
    - ``"result"``: whatever is returned, with a gradient where one can be had.
    - ``"outputs"``: whatever is returned, with no gradient.
    - ``"metrics"``: what the torchmetrics objects compute from the state that they have.
    - ``"update"``: a returned update.
    """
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
    """Whether the framework reduces precision. If not, nothing rounds unless the step's own code lowers it."""
    scale_loss: Callable[[Tensor], Tensor] | None = None
    line_search: bool = False
    sharded: list[Any] = field(default_factory=list)
    """The FSDP2 modules. If there are any, the replay takes no gradient."""
    has_next: bool = True
    """Whether another batch follows at once."""
    is_final: bool = False
    """Whether the run ends with this stream, so that no later reading can confirm a suspicion."""
    barrier: str | None = None
    """A name that all ranks share, for a step that only some of them may take. Those then check it alone."""
    expects_all_ranks: bool = True
    """Whether the other ranks are worth a long wait at the barrier."""
    cannot_replay: str | None = None
    """Why the step cannot be made again, if the adapter knows of a reason."""
    prepare: Callable[[Any], Any] | None = None
    """The hooks that make the batch from the first argument. They run outside ``context``."""
    uncast: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Each tensor that the framework has cast to 16 bits, with the original that the reference gets, by name."""
    rebuilds: Sequence[nn.Module] = ()
    """The modules whose cached tensors the replays make anew, through ``overrides``.

    A pin would not reach the real cached tensors.
    """
    plainer: "Step | None" = None
    """A simpler step that is checked instead if this one cannot be replayed."""
    writes: Sequence[Tensor] = ()
    """The tensors that are saved before a replay starts, as a fused kernel may write to them unseen."""
    inputs: Sequence[Tensor] | None = None
    """The tensors among ``writes`` that the tests for noise perturb. If this is None, they perturb the weights."""
    title: str | None = None
    """The name in ``report.unchecked`` of work beside the steps. A check of such work is skipped without a warning."""
