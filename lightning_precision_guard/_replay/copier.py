"""Copies everything that a step can reach from its module and its batch.

Modules, optimizers and schedulers keep their identity and get a copied attribute dict for the while, so that hooks
and closures that hold them see the copies. Everything else is rebuilt, with one memo so that ties survive.
"""

import copy
import enum
import functools
import io
import pathlib
import queue
import random
import socket
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from .._errors import UnsafeToReplay
from .._patches import assign, patch
from . import stand_ins
from .tensors import TensorCopies

_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size))
_SHARED_TYPES = (type, ModuleType, enum.Enum, pathlib.PurePath, np.generic, frozenset, BaseException, str, int, float)
_SHARED_HOMES = (
    "lightning.", "pytorch_lightning.", "lightning_fabric.", "lightning_precision_guard.", "torch.distributed.",
    "torch._dynamo.", "torch._ops.", "logging.", "threading.", "inspect.", "typing.", "concurrent.", "unittest.",
)  # fmt: skip
_NUMPY_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_GENERATORS = (torch.Generator, random.Random, *_NUMPY_GENERATORS)
_FOLLOWED_INTO_CLOSURES = (nn.Module, Optimizer, LRScheduler, RemovableHandle, *_GENERATORS)
_HOOK_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, OrderedDict))

_LARGE_CONTAINER = 256
_LARGE_ARRAY_BYTES = 2**26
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
        self._real_attributes: list[tuple[object, dict[str, Any]]] = []
        self._functions: list[FunctionType] = []
        self._undo = ExitStack()

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if len(self._kept_alive) > _MOST_OBJECTS + _MOST_OBJECTS_PER_MODULE * len(self.modules):
            raise UnsafeToReplay(f"the module and the batch hold more than {_MOST_OBJECTS} objects to copy")
        return self.substitute(value, _way_to_copy(kind)(self, value))

    def substitute(self, value: Any, replacement: Any) -> Any:
        """Have the replay find ``replacement`` wherever it would find ``value``."""
        self._kept_alive.append(value)
        self._copies[id(value)] = self._copies[id(replacement)] = replacement
        return replacement

    def has_seen(self, value: object) -> bool:
        return id(value) in self._copies

    def protect(self, owner: object, **overrides: Any) -> None:
        """Keep assignments to the owner's attributes from lasting, without copying what they hold."""
        self._swap(self.substitute(owner, owner), {**vars(owner), **overrides})

    def follow_closures(self, entry: Callable[..., Any]) -> None:
        """Isolate the modules, generators and known containers that functions reach by closure or global name."""
        entry = getattr(entry, "__func__", entry)
        self.copy(entry)
        home = getattr(entry, "__globals__", None)
        while self._functions:
            function = self._functions.pop()
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # The cell is empty.
                    if (inner := self._copy_outside(cell.cell_contents)) is not cell.cell_contents:
                        assign(self._undo, cell, "cell_contents", inner)
            if function.__globals__ is home and home is not None:
                for name in home.keys() & function.__code__.co_names:
                    if (inner := self._copy_outside(home[name])) is not home[name]:
                        patch(self._undo, _Namespace(home), name, inner)

    def restore(self) -> None:
        while self._real_attributes:
            owner, attributes = self._real_attributes[-1]
            object.__setattr__(owner, "__dict__", attributes)
            self._real_attributes.pop()
        self._undo.close()
        self._copies.clear()
        self._kept_alive.clear()

    def _copy_outside(self, value: Any) -> Any:
        kind = type(value)
        followed = issubclass(kind, (FunctionType, *_FOLLOWED_INTO_CLOSURES))
        if followed or self.has_seen(value) or (issubclass(kind, Tensor) and value.requires_grad):
            return self.copy(value)
        return value

    def _swap(self, owner: object, attributes: dict[str, Any]) -> None:
        self._real_attributes.append((owner, vars(owner)))
        object.__setattr__(owner, "__dict__", attributes)

    def _module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):
            raise UnsafeToReplay("the state of a TorchScript module cannot be isolated")
        if self.handles_wrapper and self.handles_wrapper(self, module):
            return module
        self.modules.append(self.substitute(module, module))
        attributes = vars(module).copy()
        for name, value in attributes.items():
            if name in _HOOK_TABLES and not value:
                attributes[name] = OrderedDict()
            elif name in ("_modules", "_parameters", "_buffers") and isinstance(value, dict):
                attributes[name] = {key: self.copy(item) for key, item in value.items()}
            elif type(value) not in _ATOMS:
                attributes[name] = self.copy(value)
        self._swap(module, attributes)
        return module

    def _optimizer(self, optimizer: Any) -> Any:
        self.protect(optimizer, step=stand_ins.step_nowhere, zero_grad=stand_ins.do_nothing)
        attributes = vars(optimizer)
        for name in attributes.keys() & {"param_groups", "optimizer", "_optimizer"}:
            attributes[name] = self.copy(attributes[name])
        if "state" in attributes:
            attributes["state"] = copy.copy(attributes["state"])
        return optimizer

    def _tuple(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(items) > _LARGE_CONTAINER and _ATOMS.issuperset(map(type, items)):
            return items
        copies = [self.copy(item) for item in items]
        if all(new is old for new, old in zip(copies, items, strict=True)):
            return items
        return tuple.__new__(type(items), copies) if hasattr(items, "_fields") else type(items)(copies)

    def _container(self, container: Any) -> Any:
        is_dict = isinstance(container, dict)
        if len(container) > _LARGE_CONTAINER and stand_ins.can_copy_on_access(container):
            if _ATOMS.issuperset(map(type, container.values() if is_dict else container)):
                return container.copy()
            return stand_ins.copied_on_access(container, self.copy)
        if type(container) in (list, dict):
            duplicate = container.copy()
        elif is_dict:
            duplicate = dict.__new__(type(container))
            if hasattr(type(container), "default_factory"):
                duplicate.default_factory = container.default_factory
        else:
            duplicate = copy.copy(container)
        self.substitute(container, duplicate)
        if is_dict:
            # The base class's methods, as a subclass may be frozen or may mirror its items as attributes.
            base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
            base.clear(duplicate)
            for key, item in list(base.items(container)):
                base.__setitem__(duplicate, self.copy(key) if isinstance(key, Tensor) else key, self.copy(item))
        else:
            for index, item in enumerate(container):
                duplicate[index] = self.copy(item)
        return self._with_attributes(container, duplicate)

    def _object(self, value: object) -> object:
        try:
            duplicate = object.__new__(type(value))
        except TypeError:  # Its state lies in C, as a lock's or a tokenizer's does.
            return value
        return self._with_attributes(value, self.substitute(value, duplicate))

    def _with_attributes(self, value: object, duplicate: Any) -> Any:
        kind = type(value)
        if kind.__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            copies = duplicate if attributes is value else {name: self.copy(item) for name, item in attributes.items()}
            object.__setattr__(duplicate, "__dict__", copies)
        for slot in _slots(kind):
            with suppress(AttributeError):  # The slot is empty.
                slot.__set__(duplicate, self.copy(slot.__get__(value)))
        return duplicate

    def _array(self, array: np.ndarray) -> np.ndarray:
        if array.nbytes <= _LARGE_ARRAY_BYTES:
            return copy.copy(array)
        view = array.view()
        view.flags.writeable = False
        return view

    def _generator(self, generator: Any) -> Any:
        if isinstance(generator, random.SystemRandom):
            return generator
        if isinstance(generator, torch.Generator):
            return torch.Generator(generator.device).set_state(generator.get_state())
        return copy.deepcopy(generator)

    def _function(self, function: FunctionType) -> FunctionType:
        self._functions.append(function)
        return function

    def _method(self, method: MethodType) -> MethodType:
        owner = self.copy(method.__self__)
        return method if owner is method.__self__ else MethodType(method.__func__, owner)

    def _built_in(self, method: Any) -> Any:
        """Such as ``self.outputs.append``, kept under another name."""
        owner = method.__self__
        return getattr(self.copy(owner), method.__name__) if isinstance(owner, (list, deque, dict, set)) else method

    def _partial(self, partial: functools.partial[Any]) -> functools.partial[Any]:
        return functools.partial(self.copy(partial.func), *self.copy(partial.args), **self.copy(partial.keywords))

    def _weak_reference(self, reference: weakref.ref[Any]) -> weakref.ref[Any]:
        target = reference()
        return weakref.ref(self.copy(target)) if isinstance(target, (Tensor, dict)) else reference


class _Namespace:
    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


_WAYS: list[tuple[Any, Callable[[Copier, Any], Any]]] = [
    (Tensor, lambda copier, tensor: copier.tensors.copy(tensor)),
    (nn.Module, Copier._module),
    ((Optimizer, LRScheduler), Copier._optimizer),
    (_SHARED_TYPES, lambda copier, value: value),
    (tuple, Copier._tuple),
    ((list, deque, dict), Copier._container),
    ((set, bytearray), lambda copier, value: copy.copy(value)),
    (np.ndarray, Copier._array),
    (_GENERATORS, Copier._generator),
    (FunctionType, Copier._function),
    (MethodType, Copier._method),
    (type(len), Copier._built_in),
    (functools.partial, Copier._partial),
    (weakref.ref, Copier._weak_reference),
    (io.IOBase, lambda copier, file: stand_ins.MutedFile(file)),
    ((Iterator, queue.Queue, queue.SimpleQueue, socket.socket), lambda copier, value: stand_ins.Tripwire(value)),
]


@functools.lru_cache(maxsize=1024)
def _way_to_copy(kind: type) -> Callable[[Copier, Any], Any]:
    for kinds, way in _WAYS:
        if issubclass(kind, kinds):
            return way
    home = f"{kind.__module__}."
    if home.startswith("_csv.") or kind.__name__ == "_TemporaryFileWrapper":
        return lambda copier, file: stand_ins.MutedFile(file)
    if home.startswith(("multiprocessing.queues.", "sqlite3.")):
        return lambda copier, value: stand_ins.Tripwire(value)
    if kind.__name__ == "SummaryWriter":
        return lambda copier, value: stand_ins.Void()
    # A finaliser would run for the copy, and free what the original still needs.
    if home.startswith(_SHARED_HOMES) or hasattr(kind, "__del__") or kind is object:
        return lambda copier, value: value
    return Copier._object


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[MemberDescriptorType]:
    classes = [cls for cls in kind.__mro__ if "__slots__" in vars(cls)]
    return [slot for cls in classes for slot in vars(cls).values() if isinstance(slot, MemberDescriptorType)]
