"""Lets a replay communicate only when every rank is known to be at the same collective."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._utils.dispatcher import Mode, call_unchanged, is_higher_order
from .._utils.distributed import RankGroup
from .._utils.errors import UnsafeToReplay
from .._utils.torch_private import local_shard, storage_id, tree_leaves, written_arguments

_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "_dtensor")
_LOCAL = ("wait_tensor", "_wrap_tensor_autograd")
_PAIRWISE = ("send", "recv", "isend", "irecv")
_NEED_EQUAL_SHAPES = ("allreduce", "all_reduce", "allgather", "_allgather", "all_gather", "broadcast")


class GuardedCollectives(Mode):
    """Holds each collective back until all ranks have announced the same one.

    Args:
        team: The ranks that replay together.
        live_weights: Sharded parameters, which the replay uses uncopied and so must not write.
    """

    def __init__(self, ranks: RankGroup, live_weights: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self._ranks = ranks
        self._live = {storage_id(local_shard(weight).untyped_storage()) for weight in live_weights}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as local operations and collectives.
        if is_higher_order(func):
            return func(*args, **kwargs)
        name = func.__name__
        if func.namespace in _NAMESPACES and not name.startswith(_LOCAL):
            if not self._ranks.is_distributed or name.startswith(_PAIRWISE):
                raise UnsafeToReplay(f"the step communicates ({name}) in a way that a replay cannot safely repeat")
            tensors = _tensors(args) if name.startswith(_NEED_EQUAL_SHAPES) else []
            self._ranks.exchange((name, [(tensor.numel(), str(tensor.dtype)) for tensor in tensors]))
        elif self._live:
            written = _tensors(written_arguments(func, args, kwargs))
            if any(storage_id(tensor.untyped_storage()) in self._live for tensor in written):
                raise UnsafeToReplay("the step writes to sharded weights")
        return call_unchanged(func, args, kwargs)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
