"""What the copier needs to know of a type."""

import enum
import functools
import os
import pathlib
import random
import sysconfig
from collections import deque
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size))
CONSTANTS = (type, ModuleType, enum.Enum, pathlib.PurePath, np.generic, frozenset, BaseException, str, int, float)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
STATEFUL = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler, RemovableHandle, *GENERATORS)

_FRAMEWORKS = (
    "lightning.", "pytorch_lightning.", "lightning_fabric.", "lightning_precision_guard.", "torch.distributed.",
    "torch._dynamo.", "torch._ops.", "logging.", "threading.", "inspect.", "typing.", "concurrent.", "unittest.",
)  # fmt: skip

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_users(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of the user's own code, and not of an installed library."""
    file = scope.get("__file__") or ""
    return not (file.startswith((STANDARD_LIBRARY, PACKAGE_FOLDER)) or is_installed(file))


def is_callback(kind: type) -> bool:
    return hasattr(kind, "state_key") and hasattr(kind, "on_train_batch_start")


def is_writer(kind: type) -> bool:
    """TensorBoard's, or a run of W&B."""
    return kind.__name__ == "SummaryWriter" or (kind.__name__ == "Run" and str(kind.__module__).startswith("wandb."))


def is_framework(kind: type) -> bool:
    """Whether its instances lead to the whole process rather than to the model's state."""
    return f"{kind.__module__}.".startswith(_FRAMEWORKS) and kind.__name__ != "_FabricDataLoader"


def follows_its_copy(key: object) -> bool:
    """Whether a key is hashed by identity, so that a table has to hold whatever stands for it."""
    return isinstance(key, Tensor) or (type(key).__hash__ is object.__hash__ and type(key) not in ATOMS)


@functools.lru_cache(maxsize=1024)
def slots(kind: type) -> list[MemberDescriptorType]:
    classes = [cls for cls in kind.__mro__ if "__slots__" in vars(cls)]
    return [slot for cls in classes for slot in vars(cls).values() if isinstance(slot, MemberDescriptorType)]


@functools.lru_cache(maxsize=1024)
def class_level_state(kind: type) -> list[str]:
    """The names of mutable values in the class body, which ``self.name.append(...)`` would change."""
    classes = [cls for cls in kind.__mro__ if not (is_framework(cls) or cls.__module__.startswith("torch."))]
    names = {name for cls in classes for name in vars(cls) if not name.startswith("__")}
    visible = {name: value for cls in reversed(kind.__mro__) for name, value in vars(cls).items()}
    mutable = (list, dict, set, deque, Tensor, np.ndarray, *GENERATORS)
    return sorted(name for name in names if issubclass(type(visible[name]), mutable))
