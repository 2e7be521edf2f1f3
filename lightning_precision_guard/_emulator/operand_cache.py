"""A matmul's backward uses its gradient in two products. Here it is rounded only once."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.torch_private import current_backward_id, current_node, sequence_number, version
from .rounding import Rounding

_NODES = frozenset({"MmBackward0", "AddmmBackward0", "BmmBackward0"})
_WORTH_KEEPING = 2**14


class _Kept(NamedTuple):
    occasion: tuple[int, int]
    version: int
    source: Tensor
    rounded: Tensor


class CachingRounding(Rounding):
    """Remembers the last operands of the autograd node that is running."""

    _kept: tuple[_Kept, ...] = ()

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.numel() < _WORTH_KEEPING:
            return super().__call__(tensor)
        node = current_node()
        if node is None or node.name() not in _NODES or not _is_plain(tensor):
            self._kept = ()
            return super().__call__(tensor)
        occasion = current_backward_id(), sequence_number(node)
        recent = [kept for kept in self._kept if kept.occasion == occasion]
        for kept in recent:
            if kept.version != version(tensor):
                continue
            if tensor.is_set_to(kept.source):
                return kept.rounded
            if tensor.mT.is_set_to(kept.source):
                return kept.rounded.mT
        rounded = super().__call__(tensor)
        self._kept = (*recent[-2:], _Kept(occasion, version(tensor), tensor, rounded))
        return rounded


def _is_plain(tensor: Tensor) -> bool:
    # With gradients on, this may be a checkpoint's forward code, whose writes are not all counted in a version.
    return tensor.is_cpu and tensor.dim() > 1 and not tensor.is_complex() and not torch.is_grad_enabled()
