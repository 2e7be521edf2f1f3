"""How the copier rebuilds each kind of plain value."""

import array
import copy
import functools
import io
import queue
import random
import socket
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from types import BuiltinMethodType, MappingProxyType, MethodType, MethodWrapperType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from . import kinds, stubs
from .caches import CACHE
from .kinds import ATOMS

if TYPE_CHECKING:
    from .copier import Copier

Way = Callable[["Copier", Any], Any]

_LARGE_CONTAINER = 256
# A `_foreach` operation takes a list's tensors without asking for them one by one, so those are copied up front.
_LARGE_TENSOR_LIST = 4096
_LARGE_ARRAY_BYTES = 2**26


def _shared(copier: "Copier", value: Any) -> Any:
    return value


def _tuple(copier: "Copier", items: tuple[Any, ...]) -> tuple[Any, ...]:
    kind = type(items)
    has_attributes = bool(kind.__dictoffset__ and vars(items))
    if not has_attributes and ATOMS.issuperset(map(type, items)):
        return items
    copies = [copier.copy(item) for item in items]
    try:
        duplicate = tuple.__new__(kind, copies)
    except TypeError:  # One of torch's return types.
        return kind(copies)
    return _with_attributes(copier, items, duplicate)


def _is_large(container: Any) -> bool:
    holds_tensors = type(container) is list and container and isinstance(container[0], Tensor)
    return len(container) > (_LARGE_TENSOR_LIST if holds_tensors else _LARGE_CONTAINER)


def _container(copier: "Copier", container: Any) -> Any:
    """Uses the base class's methods, as a subclass may be frozen or may mirror its items as attributes."""
    kind = type(container)
    base: Any = next(base for base in (list, OrderedDict, dict, deque) if issubclass(kind, base))
    is_table = issubclass(base, dict)
    is_flat = ATOMS.issuperset(map(type, base.values(container) if is_table else base.__iter__(container)))
    is_flat = is_flat and not (is_table and kinds.follows_its_copy(next(base.__iter__(container), None)))
    if stubs.can_copy_on_access(container):
        if is_flat:
            return _with_attributes(copier, container, container.copy())
        if _is_large(container):
            return copier.copy_on_access(container)
    duplicate = copier.substitute(container, base.__new__(kind))
    if base is list:
        list.extend(duplicate, map(copier.copy, list.copy(container)))
    elif base is deque:
        deque.__init__(duplicate, map(copier.copy, list(deque.__iter__(container))), container.maxlen)
    else:
        if is_flat and kind.__iter__ is dict.__iter__:
            dict.update(duplicate, container)
        else:
            for key, item in list(base.items(container)):
                base.__setitem__(duplicate, copier.copy_key(key), copier.copy(item))
    return _with_attributes(copier, container, duplicate)


def _default_dict(copier: "Copier", table: defaultdict[Any, Any]) -> Any:
    duplicate = copier.substitute(table, _container(copier, table))  # The factory may be the table's own `__len__`.
    duplicate.default_factory = copier.copy(table.default_factory)
    return duplicate


def _set(copier: "Copier", items: set[Any]) -> set[Any]:
    if type(items) is set and len(items) <= _LARGE_TENSOR_LIST and kinds.follows_its_copy(next(iter(items), None)):
        return set(map(copier.copy_key, items))
    return copy.copy(items)


def rebuild_object(copier: "Copier", value: object) -> object:
    kind = type(value)
    attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    # A hand-written scheduler is also reached through the Trainer. A finaliser would run for a copy, and free what
    # the original still needs.
    if isinstance(attributes.get("optimizer"), Optimizer) or hasattr(kind, "__del__"):
        return copier.isolate_in_place(value, attributes)
    try:
        duplicate = object.__new__(kind)
    except TypeError:  # Its state lies in C, as a lock's or a tokenizer's does.
        return copier.isolate_in_place(value, attributes)
    return _with_attributes(copier, value, copier.substitute(value, duplicate))


def _namespace(copier: "Copier", namespace: SimpleNamespace) -> SimpleNamespace:
    duplicate = copier.substitute(namespace, SimpleNamespace.__new__(type(namespace)))
    vars(duplicate).update(copier.copy_values(vars(namespace)))
    return duplicate


def _with_attributes(copier: "Copier", value: object, duplicate: Any) -> Any:
    kind: Any = type(value)
    if kind.__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__")
        object.__setattr__(duplicate, "__dict__", duplicate if attributes is value else copier.copy_values(attributes))
    for slot in kinds.slots(kind):
        with suppress(AttributeError):  # The slot is empty.
            slot.__set__(duplicate, copier.copy(slot.__get__(value)))
    return duplicate


def _array(copier: "Copier", values: np.ndarray) -> np.ndarray:
    if values.nbytes > _LARGE_ARRAY_BYTES:
        view = values.view()
        view.flags.writeable = False
        return view
    duplicate = copier.substitute(values, copy.copy(values))
    if values.dtype == object and values.size <= _LARGE_TENSOR_LIST:
        for index, item in np.ndenumerate(values):
            duplicate[index] = copier.copy(item)
    return duplicate


def _generator(copier: "Copier", generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return generator
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).set_state(generator.get_state())
    return copy.copy(generator) if type(generator) is random.Random else copy.deepcopy(generator)


def _method(copier: "Copier", method: MethodType) -> Callable[..., Any]:
    owner, name = copier.copy(method.__self__), getattr(method, "__name__", "")
    if name in ("log", "log_dict", "manual_backward") and hasattr(type(owner), "manual_backward"):
        return stubs.muted_with_owner(method, name)
    function = copier.copy(method.__func__) if type(method.__func__) is CACHE else method.__func__
    return method if owner is method.__self__ and function is method.__func__ else MethodType(function, owner)


def _built_in(copier: "Copier", method: BuiltinMethodType | MethodWrapperType) -> Any:
    """Such as ``self.outputs.append``, kept under another name."""
    owner = method.__self__
    if not isinstance(owner, (list, deque, dict, set, Tensor, io.IOBase, Iterator, *kinds.GENERATORS)):
        return method
    duplicate = copier.copy(owner)
    if isinstance(duplicate, stubs.Tripwire):  # It has to go off only if the method is called.
        return lambda *args, **kwargs: getattr(duplicate, method.__name__)(*args, **kwargs)
    return getattr(duplicate, method.__name__)


def _partial(copier: "Copier", partial: functools.partial[Any]) -> functools.partial[Any]:
    duplicate = functools.partial(
        copier.copy(partial.func), *copier.copy(partial.args), **copier.copy_values(partial.keywords)
    )
    vars(duplicate).update(vars(partial))
    return duplicate


def _weak_reference(copier: "Copier", reference: weakref.ref[Any]) -> weakref.ref[Any]:
    target = reference()
    return weakref.ref(copier.copy(target)) if isinstance(target, (Tensor, dict)) else reference


def _muted_file(copier: "Copier", file: object) -> object:
    return stubs.MutedFile(file)


def _tripwire(copier: "Copier", value: object) -> object:
    return stubs.Tripwire(value)


_WAYS: list[tuple[Any, Way]] = [
    (kinds.CONSTANTS, _shared),
    (tuple, _tuple),
    (defaultdict, _default_dict),
    ((list, deque, dict), _container),
    (set, _set),
    ((bytearray, array.array), lambda copier, value: copy.copy(value)),
    (SimpleNamespace, _namespace),
    (MappingProxyType, lambda copier, mapping: MappingProxyType(copier.copy(dict(mapping)))),
    (np.ndarray, _array),
    (kinds.GENERATORS, _generator),
    (MethodType, _method),
    ((BuiltinMethodType, MethodWrapperType), _built_in),
    (functools.partial, _partial),
    (weakref.ref, _weak_reference),
    (weakref.ProxyTypes, _shared),
    (io.IOBase, _muted_file),
    ((Iterator, queue.Queue, queue.SimpleQueue, socket.socket, Executor), _tripwire),
]


def way_to_rebuild(kind: type) -> Way:
    for handled, way in _WAYS:
        if issubclass(kind, handled):
            return way
    home = f"{kind.__module__}."
    if home.startswith("_csv.") or kind.__name__ == "_TemporaryFileWrapper":
        return _muted_file
    if home.startswith(("multiprocessing.queues.", "sqlite3.")):
        return _tripwire
    if kinds.is_writer(kind):
        return lambda copier, value: stubs.Void()
    has_state = kind.__dictoffset__ or kinds.slots(kind)
    # A library's object with a finaliser stands for a resource, which other threads may be using.
    is_resource = hasattr(kind, "__del__") and not kinds.is_users(getattr(sys.modules.get(home[:-1]), "__dict__", {}))
    return rebuild_object if has_state and not (is_resource or kinds.is_framework(kind)) else _shared
