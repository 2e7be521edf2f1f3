"""Finds the tensors that an optimizer holds, so that its trial updates can be undone."""

import gc
from collections import UserDict, UserList, deque
from collections.abc import Iterable
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._replay.snapshots import is_leaf
from ..._utils.containers import is_tensor
from ..._utils.errors import UnsafeToReplay
from ..._utils.user_code import FRAMEWORKS, origin_of_class

_MOST_OBJECTS = 500_000
_HOLDERS = (dict, list, tuple, set, frozenset, deque, UserDict, UserList, SimpleNamespace, Optimizer, nn.Module)


def tensors_held_by(optimizer: Any, models: Iterable[nn.Module]) -> list[Tensor]:
    """Return every tensor that the optimizer leads to. A fused kernel may write any of them through its pointer.

    The walk runs none of the objects' own code. It leaves out ``models``, whose trained weights the optimizer lists,
    and the frozen weights among those that it lists.

    Raises:
        UnsafeToReplay: If saving tensors would not be enough to undo an update, or if there are too many objects.
    """
    listed = [weight for group in optimizer.param_groups for weight in group["params"]]
    frozen = {id(weight) for weight in listed if not weight.requires_grad and weight.grad is None}
    seen = {id(module) for model in models for module in model.modules()}
    pending = [optimizer]
    tensors = []
    for value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if _has_state_out_of_reach(value):
            raise UnsafeToReplay(f"{type(value).__name__} keeps state that a replay cannot put back")
        if is_tensor(value):
            if id(value) not in frozen:
                tensors.append(value)
            pending += [vars(value), value.grad if is_leaf(value) else None]
        elif value is optimizer or _may_hold_state(type(value)):
            pending += filter(_is_compound, gc.get_referents(value))
        if len(pending) > _MOST_OBJECTS:
            raise UnsafeToReplay(f"{type(optimizer).__name__} holds too many objects to save")
    return tensors


def _has_state_out_of_reach(value: object) -> bool:
    """Return whether this is one of apex's optimizers, or a paged one of bitsandbytes, which never frees a buffer."""
    if not issubclass(type(value), Optimizer):
        return False
    packages = set(map(_package_of, type(value).__mro__))
    return "apex" in packages or ("bitsandbytes" in packages and bool(vars(value).get("is_paged")))


def _may_hold_state(cls: type) -> bool:
    """Return whether to look inside such an object. A Trainer, say, leads to the whole data set."""
    if issubclass(cls, _HOLDERS):
        return True
    if issubclass(cls, (type, ModuleType)) or any(_package_of(base) in FRAMEWORKS for base in cls.__mro__):
        return False
    return origin_of_class(cls) in ("user", "library")


def _is_compound(value: object) -> bool:
    return type(value) not in (type(None), bool, int, float, str)


def _package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]
