"""Shallow snapshots, one class for each kind of mutable thing. They run none of a subclass's own methods."""

import array
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, takewhile
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.torch_private import is_wrapper_subclass, set_version, storage_key, version, view_base

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence)
SEQUENCES = (list, deque, set, bytearray, array.array)
ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, range))
_ABSENT = object()


class ObjectSnapshot:
    """The state of ``target`` at one moment."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.saved = self.read()

    def read(self) -> Any:
        raise NotImplementedError

    def write(self) -> None:
        raise NotImplementedError

    def has_changed(self) -> bool:
        return True


def are_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _identity(value: Any) -> object:
    """Return a key that is equal for the same object.

    Numbers and other atoms go by value, since an ``array.array`` makes its numbers anew at each read.
    """
    return (type(value), value) if type(value) in ATOMS else id(value)


class Entries(ObjectSnapshot):
    """A dict's entries, in their order."""

    overridden: Collection[str] = ()
    """The keys to which the journal has given other values for the replay."""

    def __init__(self, target: Any) -> None:
        self._base: Any = OrderedDict if issubclass(type(target), OrderedDict) else dict
        super().__init__(target)

    def read(self) -> dict[Any, Any]:
        return self.target.copy() if type(self.target) is dict else dict(self._base.items(self.target))

    def items(self) -> Iterable[tuple[Any, Any]]:
        saved: dict[Any, Any] = self.saved
        return saved.items()

    def holds(self, key: Any, value: Any) -> bool:
        return (dict.get(self.target, key) if type(self.target) is dict else self.read().get(key)) is value

    def put(self, key: Any, value: Any) -> None:
        self._base.__setitem__(self.target, key, value)

    def remove(self, key: Any) -> None:
        self._base.__delitem__(self.target, key)

    def has_changed(self) -> bool:
        now = self.read()
        return not (are_same(now.values(), self.saved.values()) and are_same(now, self.saved))

    def changed_keys(self) -> list[Any]:
        now = self.read()
        return [key for key in now | self.saved if now.get(key, _ABSENT) is not self.saved.get(key, _ABSENT)]

    def merge(self, before: dict[Any, Any], after: dict[Any, Any], original_of: Callable[[Any], Any]) -> None:
        """Make the change from ``before`` to ``after`` part of the saved state, so that it is not undone."""
        merged = dict(self.saved)
        for key in before | after:
            if key in self.overridden:
                continue
            if key not in after:
                merged.pop(key, None)
            elif original_of(after[key]) is not original_of(before.get(key, _ABSENT)):
                merged[key] = original_of(after[key])
        self.saved = merged

    def write_keys(self, keys: Iterable[Any]) -> None:
        for key in keys:
            if key in self.saved:
                self.put(key, self.saved[key])
            else:
                self.remove(key)

    def write(self) -> None:
        self.write_keys(self.changed_keys())
        if not isinstance(self, Attributes) and self.has_changed():  # Only the order of the keys still differs.
            for key, value in self.saved.items():
                self.remove(key)
                self.put(key, value)


class Attributes(Entries):
    """The attribute dict of an object or a module."""


class Members(Attributes):
    """A class's attributes."""

    def read(self) -> dict[str, Any]:
        members: dict[str, Any] = vars(self.target).copy()
        return members

    def put(self, key: str, value: Any) -> None:
        type.__setattr__(self.target, key, value)

    def remove(self, key: str) -> None:
        type.__delattr__(self.target, key)


class Fields(Attributes):
    """Attributes that lie behind descriptors, such as slots, a closure's cell, or an object's class."""

    def __init__(self, target: Any, descriptors: Mapping[str, Any]) -> None:
        self._descriptors = descriptors
        super().__init__(target)

    def read(self) -> dict[str, Any]:
        values = {}
        for name, descriptor in self._descriptors.items():
            try:  # noqa: SIM105  This runs for most objects, and `suppress` is slow.
                values[name] = descriptor.__get__(self.target)
            except Exception:  # The slot or the cell is empty.
                pass
        return values

    def put(self, key: str, value: Any) -> None:
        with suppress(AttributeError):  # A read-only field is computed, so it needs no restoring.
            self._descriptors[key].__set__(self.target, value)

    def remove(self, key: str) -> None:
        with suppress(AttributeError):
            self._descriptors[key].__delete__(self.target)


class Items(ObjectSnapshot):
    """The items of a list, a deque, a set, a bytearray or an ``array.array``."""

    def __init__(self, target: Any) -> None:
        self._base: Any = next(base for base in SEQUENCES if issubclass(type(target), base))
        super().__init__(target)

    def read(self) -> Any:
        # The items are read in one call of C code, so that no other thread changes a deque or a set meanwhile.
        if type(self.target) is self._base:
            return list(self.target)
        return list(chain.from_iterable(map(self._base.__iter__, [self.target])))

    def items(self) -> Iterable[tuple[int, Any]]:
        return enumerate(self.saved)

    def holds(self, index: int, value: Any) -> bool:
        length: int = self._base.__len__(self.target)
        return length == len(self.saved)

    def put(self, index: int, value: Any) -> None:
        if self._base is set:
            set.symmetric_difference_update(self.target, (self.saved[index], value))
        else:
            self._base.__setitem__(self.target, index, value)

    def has_changed(self) -> bool:
        return not are_same(self.read(), self.saved)

    def merge(self, before: list[Any], after: list[Any], original_of: Callable[[Any], Any]) -> None:
        """Make the change from ``before`` to ``after`` part of the saved state, so that it is not undone."""
        before = list(map(original_of, before))
        after = list(map(original_of, after))
        old_keys = list(map(_identity, before))
        new_keys = list(map(_identity, after))
        if old_keys == list(map(_identity, self.saved)):
            self.saved = after
        elif len(before) == len(after) and self._base not in (set, deque):
            assigned = {index: after[index] for index, key in enumerate(new_keys) if key != old_keys[index]}
            self.saved = [assigned.get(index, item) for index, item in enumerate(self.saved)]
        else:
            removed = Counter(old_keys) - Counter(new_keys)
            self.saved = _without(self.saved, removed) + _without(after, Counter(old_keys))

    def write_difference(self, now: list[Any]) -> None:
        """Restore only the items in which ``now`` differs, so that one which another thread is just adding stays."""
        start = _common_length(now, self.saved)
        suffix = _common_length(now[start:][::-1], self.saved[start:][::-1])
        unwanted = now[start : len(now) - suffix]
        missing = self.saved[start : len(self.saved) - suffix]
        if self._base is list:
            list.__setitem__(self.target, slice(start, start + len(unwanted)), missing)
        elif self._base is set:
            set.difference_update(self.target, set(unwanted).difference(missing))
            set.update(self.target, missing)
        elif self._base is deque and self.target.maxlen is None:
            for _ in unwanted:
                deque.__delitem__(self.target, start)
            for item in reversed(missing):
                deque.insert(self.target, start, item)
        else:
            self.write()

    def write(self) -> None:
        if self._base in (deque, set):
            self._base.clear(self.target)
            add_all = set.update if self._base is set else deque.extend
            add_all(self.target, self.saved)
        else:
            items = array.array(self.target.typecode, self.saved) if self._base is array.array else self.saved
            self._base.__setitem__(self.target, slice(None), items)


def _common_length(first: list[Any], second: list[Any]) -> int:
    """Return how many items two lists have in common at their start."""
    return sum(takewhile(bool, map(is_, first, second)))


def _without(items: Iterable[Any], unwanted: Counter[object]) -> list[Any]:
    """Return the items without the first ones that ``unwanted`` counts. It uses the counts up."""
    remaining = []
    for item in items:
        if unwanted[_identity(item)] > 0:
            unwanted[_identity(item)] -= 1
        else:
            remaining.append(item)
    return remaining


class Change(NamedTuple):
    """The content of a snapshot's target before and after something that the replay did."""

    snapshot: Entries | Items
    before: Any
    after: Any
    is_kept: bool

    def added(self) -> list[Any]:
        """Return the values that only the later content holds."""
        if isinstance(self.snapshot, Entries):
            return [value for key, value in self.after.items() if self.before.get(key, _ABSENT) is not value]
        return _without(self.after, Counter(map(_identity, self.before)))


class Elements(ObjectSnapshot):
    """A NumPy array's elements."""

    def read(self) -> Any:
        return self.target.copy()

    def has_changed(self) -> bool:
        return self.target.dtype.hasobject or not np.array_equal(self.target, self.saved)

    def write(self) -> None:
        np.copyto(self.target, self.saved)


class GeneratorState(ObjectSnapshot):
    """A random generator of torch, NumPy or Python."""

    def _accessors(self) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
        generator = self.target
        if isinstance(generator, np.random.BitGenerator):
            return lambda: generator.state, lambda state: setattr(generator, "state", state)
        if isinstance(generator, np.random.RandomState):
            return lambda: generator.get_state(legacy=False), generator.set_state
        if isinstance(generator, np.random.SeedSequence):
            return lambda: generator.__reduce__()[2], generator.__setstate__  # type: ignore[attr-defined]
        if isinstance(generator, random.Random):
            # The C base class is used, since `Random`'s own methods need attributes that a new instance lacks.
            in_c: Any = random.Random.__base__
            return partial(in_c.getstate, generator), partial(in_c.setstate, generator)
        return generator.get_state, generator.set_state

    def read(self) -> Any:
        get_state, _ = self._accessors()
        return get_state()

    def write(self) -> None:
        _, set_state = self._accessors()
        set_state(self.saved)


class TensorValues(ObjectSnapshot):
    """The elements of one view of a storage."""

    target: Tensor

    def read(self) -> Tensor:
        return self.target.clone()

    def write(self) -> None:
        with torch.inference_mode(self.target.is_inference()):
            self.target.copy_(self.saved)


def is_leaf(tensor: Tensor) -> bool:
    """Return whether a tensor is a leaf, and ``True`` if torch refuses to say.

    torch refuses for a view that was made without gradients, once an optimizer has updated its base.
    """
    try:
        return tensor.is_leaf
    except RuntimeError:
        return True


class TensorState(ObjectSnapshot):
    """All of a tensor but its elements: where its data lies, its gradient, its history and its count of writes."""

    def read(self) -> Any:
        tensor = self.target
        data = None if is_wrapper_subclass(type(tensor)) else tensor.data
        gradient = tensor.grad if is_leaf(tensor) else None
        return data, is_leaf(tensor), tensor.requires_grad, gradient, version(tensor)

    def write(self) -> None:
        tensor = self.target
        data, was_leaf, requires_grad, gradient, writes = self.saved
        if was_leaf and not is_leaf(tensor) and view_base(tensor) is None:
            tensor.detach_()
        if data is not None and _geometry(tensor) != _geometry(data):
            tensor.data = data
        if is_leaf(tensor) and tensor.requires_grad != requires_grad:
            tensor.requires_grad = requires_grad
        if is_leaf(tensor) and tensor.grad is not gradient:
            tensor.grad = gradient
        if version(tensor) != writes:  # A real graph may have saved it, and would take it for overwritten.
            set_version(tensor, writes)


def _geometry(tensor: Tensor) -> object:
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor.dtype
    return storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
