"""Copies everything that a step can reach from its module and its batch.

Modules, optimizers and schedulers keep their identity and get a copied attribute dict for the while, so that hooks
and closures that hold them see the copies. Everything else is rebuilt, with one memo so that ties survive.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._utils.errors import UnsafeToReplay
from . import caches, kinds, outside, stubs
from .closures import Closures, used_by_other_threads
from .kinds import ATOMS
from .rebuilding import Way, rebuild_object, way_to_rebuild
from .tensors import TensorCopies

_REGISTRIES = ("_modules", "_parameters", "_buffers")
_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set)))

_SMALL_TENSOR = 2**16
_MOST_OBJECTS = 50_000
_MOST_OBJECTS_PER_MODULE = 50


class Copier:
    def __init__(self, tensors: TensorCopies) -> None:
        self.tensors = tensors
        self.modules: list[nn.Module] = []
        self.handles_wrapper: Callable[[Copier, nn.Module], bool] | None = None
        """Lets an adapter isolate its framework's wrappers in its own way."""
        self._copies: dict[int, Any] = {}
        self._kept_alive: list[Any] = []
        self._budget = _MOST_OBJECTS
        self._kinds: set[type] = set()
        self._on_mention: list[dict[str, Any]] = []
        self._real_attributes: list[tuple[object, dict[str, Any]]] = []
        self._undo = ExitStack()
        self._closures = Closures(self._undo)

    def copy(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in ATOMS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        self._budget -= 1
        if self._budget < 0:
            raise UnsafeToReplay(f"the module and the batch hold more than {_MOST_OBJECTS} objects to copy")
        if kind not in self._kinds:
            self._add_class(kind)
        return self.substitute(value, _way_to_copy(kind)(self, value))

    def copy_values(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.copy(value) for name, value in attributes.items()}

    def copy_key(self, key: Any) -> Any:
        if not kinds.follows_its_copy(key):
            return key
        kind: Any = type(key)
        if not self.has_seen(key) and _way_to_copy(kind) is rebuild_object:  # A global may hold the same key.
            return self.isolate_in_place(key, getattr(key, "__dict__", {}))
        return self.copy(key)

    def copy_on_access(self, container: Any) -> Any:
        """For a list, deque or dict that may be large, or lead far."""
        if isinstance(container, dict) and kinds.follows_its_copy(next(iter(container), None)):
            items, container = container.items(), container.copy()
            container.clear()
            container.update((self.copy_key(key), item) for key, item in items)
        return stubs.copied_on_access(container, self.copy)

    def substitute(self, value: Any, replacement: Any) -> Any:
        """Have the replay find ``replacement`` wherever it would find ``value``."""
        self._kept_alive.append(value)
        self._copies[id(value)] = self._copies[id(replacement)] = replacement
        return replacement

    def has_seen(self, value: object) -> bool:
        return id(value) in self._copies

    def protect(self, owner: object, **overrides: Any) -> None:
        """Isolate an object that keeps its identity, without walking through all that it holds.

        Assignments to its attributes do not last, nor changes to its containers, generators, modules and small tensors.
        """
        self.substitute(owner, owner)
        attributes = vars(owner).copy()
        for name, value in attributes.items():
            if type(value) not in ATOMS and name not in overrides:
                attributes[name] = self._copy_lightly(value)
        self._swap(owner, attributes | overrides)

    def protect_data(self, owner: object) -> None:
        """As :meth:`protect`, and also for the larger tensors and the data sets that the step's code names."""
        self.protect(owner)
        self._on_mention.append(vars(owner))

    def isolate_in_place(self, owner: object, attributes: dict[str, Any]) -> object:
        """For an object that cannot be rebuilt, and whose ``attributes`` may not be replaced as a whole."""
        self.substitute(owner, owner)
        real = attributes.copy()

        def put_back() -> None:
            attributes.update(real)
            for name in attributes.keys() - real.keys():
                del attributes[name]

        self._undo.callback(put_back)
        attributes.update(self.copy_values(real))
        return owner

    def follow_closures(self, entry: Callable[..., Any]) -> None:
        """Isolate what functions reach by a closure or a global name."""
        entry = getattr(entry, "__func__", entry)
        self.copy(entry)
        self._closures.follow(getattr(entry, "__globals__", None), self._copy_outside)
        for attributes in self._on_mention:
            for name in attributes.keys() & self._closures.names:
                attributes[name] = self._copy_outside(attributes[name], with_data=True)

    def restore(self) -> None:
        while self._real_attributes:
            owner, attributes = self._real_attributes[-1]
            object.__setattr__(owner, "__dict__", attributes)
            self._real_attributes.pop()
        self._undo.close()
        self._copies.clear()
        self._kept_alive.clear()

    def _add_class(self, kind: type) -> None:
        self._kinds.add(kind)
        self._closures.add_class(kind)
        caches.make_members_private(kind, self.copy, self._undo)

    def _copy_outside(self, value: Any, with_data: bool) -> Any:
        if self.has_seen(value) or outside.is_always_isolated(value):
            return self.copy(value)
        is_constant = type(value) in ATOMS or issubclass(type(value), kinds.CONSTANTS)
        if is_constant or not with_data or id(value) in self._used_by_other_threads:
            return value
        if outside.is_training_data(value, share=lambda large: self.has_seen(large) or self.substitute(large, large)):
            return self.copy(value)
        outside.keep_free_of_tensors(value, self._undo)
        return value

    @functools.cached_property
    def _used_by_other_threads(self) -> set[int]:
        return used_by_other_threads()

    def _copy_lightly(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if stubs.can_copy_on_access(value):
            return self.copy_on_access(value) if value else value.copy()
        kind = type(value)
        is_small_tensor = issubclass(kind, Tensor) and value.numel() <= _SMALL_TENSOR
        return self.copy(value) if is_small_tensor or issubclass(kind, (set, *kinds.STATEFUL)) else value

    def _swap(self, owner: object, attributes: dict[str, Any]) -> None:
        self._real_attributes.append((owner, vars(owner)))
        object.__setattr__(owner, "__dict__", attributes)

    def _tensor(self, tensor: Tensor) -> Tensor:
        duplicate = self.tensors.copy(tensor)
        if duplicate is not tensor and vars(tensor):
            own = vars(self.substitute(tensor, duplicate))
            own.update({name: self.copy(value) for name, value in vars(tensor).items() if name not in own})
        return duplicate

    def _module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
            raise UnsafeToReplay("the state of a TorchScript module cannot be isolated")
        if self.handles_wrapper and self.handles_wrapper(self, module):
            return module
        self.modules.append(self.substitute(module, module))
        self._budget += _MOST_OBJECTS_PER_MODULE
        attributes = vars(module).copy()
        cls: Any = type(module)
        for name in kinds.class_level_state(cls):
            attributes.setdefault(name, getattr(cls, name, None))
        for name, value in attributes.items():
            kind = type(value)
            if kind in ATOMS:
                continue
            if name in _TABLES and not value and kind in (OrderedDict, dict, set):
                attributes[name] = kind()
            elif name in _REGISTRIES and isinstance(value, dict):
                attributes[name] = self.copy_values(value)
            else:
                attributes[name] = self.copy(value)
        self._swap(module, attributes)
        return module

    def _optimizer(self, optimizer: Any) -> Any:
        """Or a scheduler."""
        self.protect(optimizer, step=stubs.no_op_step, zero_grad=stubs.no_op)
        return optimizer

    def _function(self, function: FunctionType) -> FunctionType:
        return self._closures.add(function)

    def _cache(self, cache: Any) -> Callable[..., Any]:
        self.copy(cache.__wrapped__)
        return caches.private_cache(cache, self.copy)


@functools.lru_cache(maxsize=1024)
def _way_to_copy(kind: type) -> Way:
    ways: list[tuple[Any, Way]] = [
        (Tensor, Copier._tensor),
        (nn.Module, Copier._module),
        ((Optimizer, LRScheduler), Copier._optimizer),
        (FunctionType, Copier._function),
        (caches.CACHE, Copier._cache),
    ]
    return next((way for handled, way in ways if issubclass(kind, handled)), None) or way_to_rebuild(kind)
