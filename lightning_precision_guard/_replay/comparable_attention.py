"""Makes ``scaled_dot_product_attention`` comparable between types, without ever forcing the quadratic kernel."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._strict import strict_state
from .._utils.dispatcher import Arguments, Keywords, Operator, call_composite, wrap_composites
from .._utils.patching import SharedContext
from .upcast_operators import keeping_casts

_DROPOUT = 4  # The position of `dropout_p`.


class _AttentionState(threading.local):
    """The arguments of :func:`comparable_attention` for this thread's replay."""

    replay: tuple[torch.dtype | None, Callable[[str], None]] | None = None


_thread = _AttentionState()


@contextmanager
def comparable_attention(half: torch.dtype | None, note_kept: Callable[[str], None]) -> Iterator[None]:
    """Run attention without dropout on this thread, so that replays in different types can be compared.

    The type decides which kernel runs, and each kernel draws different dropout masks.

    Args:
        half: The type in which the reference runs a call for which no float32 kernel is enabled.
        note_kept: Called with the name of such a call.
    """
    with _wrapped:
        _thread.replay = half, note_kept
        try:
            yield
        finally:
            _thread.replay = None


def _attend(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Run one attention call. In a replay, turn its dropout off and give it operands that an enabled kernel takes."""
    if _thread.replay is None:
        return call_composite(operator, args, kwargs)
    half, note_kept = _thread.replay
    query = args[0]
    args = tuple(0.0 if position == _DROPOUT else value for position, value in enumerate(args))
    # The operands are upcast before torch chooses its kernel. cuDNN's would take float32 operands for fp16.
    if len({item.dtype for item in args[:3]}) > 1 or (half and strict_state.thread.is_selected()):
        args = tuple(item.float() if isinstance(item, Tensor) and item.is_floating_point() else item for item in args)
    if not (strict_state.thread.is_reference and query.is_cuda):
        return call_composite(operator, args, kwargs)
    if half and not (torch.backends.cuda.mem_efficient_sdp_enabled() or torch.backends.cuda.math_sdp_enabled()):
        note_kept("scaled_dot_product_attention")
        with keeping_casts():
            halves = (item.to(half) if isinstance(item, Tensor) and item.is_floating_point() else item for item in args)
            return call_composite(operator, tuple(halves), kwargs).to(query.dtype)
    if kwargs.get("enable_gqa"):  # The only fused kernel for float32 needs a key and a value for each head.
        repeated = (item.repeat_interleave(query.size(-3) // item.size(-3), -3) for item in args[1:3])
        args = (query, *repeated, *args[3:])
        kwargs = {**kwargs, "enable_gqa": False}
    return call_composite(operator, args, kwargs)


# A function mode would miss the calls inside `nn.MultiheadAttention` and those that a checkpoint recomputes.
_wrapped = SharedContext(lambda: wrap_composites({"aten::scaled_dot_product_attention": _attend}))
