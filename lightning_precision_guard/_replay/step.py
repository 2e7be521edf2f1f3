"""What an adapter hands to the core: one call that can be made again."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from .copier import Copier
    from .recording import Recording


@dataclass
class Step:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modules: Sequence[nn.Module]
    device: torch.device
    stage: str
    number: int = 0
    stream: str = ""
    """Tells apart the steps of one stage whose values cannot be compared, such as those of two loaders."""
    compares: Literal["loss", "logs", "result", "outputs"] = "result"
    """The loss and gradient; a returned loss and logged values; whatever is returned, with a gradient where one can
    be had; or whatever is returned, with none."""
    needs_grad: bool = True
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """The precision that the framework puts around the call."""
    prepare: Callable[["Copier", "Recording"], None] | None = None
    """Mutes the framework for the replay, and routes its logging and backward calls to the recording."""
    half: torch.dtype | None = None
    """The 16-bit type of autocast or of the weights."""
    scale_loss: Callable[[Tensor], Tensor] | None = None
    line_search: bool = False
    sharded: list[Any] = field(default_factory=list)
    """FSDP2 modules. With any, the replay uses the live weights and takes no gradient."""
    has_next: bool = True
    """Whether another batch follows at once."""
    is_final: bool = False
    """Whether the run ends with this stream, so that no later reading can confirm a suspicion."""
