"""Saves each object before a replay can write to it, and puts it back afterwards. Objects keep their identity.

An object is saved once it is reached, and its attribute is followed once code that names the attribute has started to
run. So the journal always is one step ahead of the replay, and never goes where the replay does not.
"""

import enum
import gc
import inspect
import pathlib
import random
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial, wraps
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from .._utils.torch_private import TENSOR_HOOKS, copy_script_function, plain_torch
from .._utils.user_code import length_of, origin_of_class, origin_of_globals
from . import snapshots, stubs
from .authorship import Authorship
from .bytecode import NameUsage
from .known_code import has_known_state, is_cython_function, is_known_class, is_known_function, is_pure_module
from .layouts import is_mock, is_shared, is_triton_module, layout_of
from .off_limits import OffLimits, is_off_limits, is_stand_in, stand_in_for
from .restore import put_back
from .side_effects import is_standard_stream
from .snapshots import ATOMS, Attributes, Change, Entries, Fields, Items, Members, ObjectSnapshot
from .thread_state import Stop, in_replay_only, patched, refuse, thread, unwatched

_CONSTANTS = (enum.Enum, pathlib.PurePath, np.generic, np.dtype, frozenset, BaseException, CodeType, FrameType)
# These names are always followed: Python code uses them without naming them, or they are needed from the start.
_IMPLICIT_NAMES = ("__call__", "__getitem__", "__wrapped__", "__class__", "_modules", "_parameters", "_buffers")
_NEVER_FOLLOWED = ("__builtins__", "__spec__", "__loader__", "__dict__")
_DEFAULTS = {name: vars(FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")}
_LONG = 256
_MOST_ITEMS = 4_000  # The most objects in long containers that are followed, in all. Each takes some microseconds.
_ITEMS_OF_A_LAYER = 10
_ATOMS_PER_ITEM = 25  # Numbers and strings are saved that much faster than objects.
_MOST_OBJECTS = 100_000
_OBJECTS_OF_A_LAYER = 50
_MOST_DEPTH = 150  # The deepest nesting of tuples and wrappers, which are followed by recursion.
_OUT_OF_REACH = "Take what the step needs out of that structure before the step"
_MOST_ARRAY_BYTES = 2**27
_FIXED: Any = object()
"""The holder of an object that cannot be replaced where it is held."""


class Journal:
    """The snapshots of one replay.

    Args:
        overrides: Gives the attributes that an object has in the replay instead of its own.
        tensor_for: Gives the tensor that the replay is to use in place of a real one. Nearly always it is the same.
        authorship: Tells which changes other threads made. Those have to stay.
    """

    def __init__(
        self,
        overrides: Callable[[Any], Mapping[str, Any]],
        tensor_for: Callable[[Tensor], Tensor],
        authorship: Authorship,
    ) -> None:
        self._overrides = overrides
        self._tensor_for = tensor_for
        self.authorship = authorship
        self.snapshots: list[ObjectSnapshot] = []
        self.found: dict[int, tuple[Any, Any]] = {}
        """Each object that was reached, paired with what the replay finds in its place, by the object's id."""
        self.opened: set[int] = set()
        """The ids of the objects all of whose attributes were followed."""
        self.has_read_only_arrays = False
        self.is_complete = True
        """False once a walk was cut short, since some objects that count as reached were then not saved."""
        self._stopped_by: Exception | None = None
        self._names = set(_IMPLICIT_NAMES)
        self._computed: set[str] = set()
        self._attributes: dict[int, list[Attributes]] = defaultdict(list)
        self._by_name: dict[str, list[Attributes]] = defaultdict(list)
        self._pending: list[tuple[Any, Any, Any, bool]] = []
        self._changes: dict[int, list[Change]] = defaultdict(list)
        self._originals: dict[int, Any] = {}
        self._items_left = _MOST_ITEMS
        self._bytes_left = _MOST_ARRAY_BYTES
        self._most_objects = _MOST_OBJECTS
        self._depth = 0

    def allow_for(self, layers: int) -> None:
        """Raise the limits on the numbers of objects and items, to allow for a model's layers."""
        self._most_objects += layers * _OBJECTS_OF_A_LAYER
        self._items_left += layers * _ITEMS_OF_A_LAYER

    def substitute(self, value: Any, replacement: Any) -> None:
        """Have the replay find ``replacement`` wherever it would find ``value``."""
        self.found[id(value)] = (value, replacement)
        self.found[id(replacement)] = (replacement, replacement)
        self._originals[id(replacement)] = value

    def reach(self, value: Any, opens: bool = False) -> Any:
        """Save what the running code can get to from ``value``, and return what the replay is to use for it.

        Args:
            value: Anything that is older than the replay.
            opens: Follow all of its attributes, whether named or not.
        """
        self._stopped_by = thread.stopped_by
        try:
            replacement = self._find(value, opens)
            while self._pending:
                holder, key, item, opens = self._pending.pop()
                if (new := self._find(item, opens)) is not item and holder is not None:
                    self._replace(holder, key, item, new)
        except BaseException:
            self.is_complete = False
            raise
        return replacement

    def reach_from_step(self, value: Any, opens: bool = False) -> Any:
        """Call :meth:`reach` in the middle of the step's code."""
        with unwatched(), plain_torch():
            return self.reach(value, opens)

    def _replace(self, holder: Any, key: Any, item: Any, new: Any) -> None:
        if is_stand_in(new) and (holder is _FIXED or isinstance(holder.target, set)):
            _refuse_reach(type(item))
        if holder is not _FIXED and holder.holds(key, item):
            holder.put(key, new)
            if isinstance(holder, Attributes):
                self.authorship.stored.add(key)
            else:
                self.authorship.touched.add(id(holder.target))

    def enter(self, usage: NameUsage, scope: dict[str, Any] | None) -> None:
        """Follow the names that a function uses, as it starts. ``scope`` is its globals, if those are followed too."""
        self.authorship.note_function(usage, is_foreign=scope is not None)
        opens = scope is not None and usage.computes_names
        if scope is not None:
            self._globals(scope)
            if "globals" in usage.names:
                self._open(scope)
            self._pending += [(None, None, sys.modules[name], False) for name in usage.imports if name in sys.modules]
        for name in usage.names - (self._computed if opens else self._names):
            self._names.add(name)
            if opens:
                self._computed.add(name)
            self._pending += [(held, name, held.saved.get(name), opens) for held in self._by_name.get(name, ())]
        if self._pending:
            with plain_torch():
                self.reach(None)

    def has_named(self, names: Iterable[str]) -> bool:
        """Return whether any function that has started to run uses one of these names."""
        return not self._names.isdisjoint(names)

    def save(self, snapshot: Any) -> Any:
        self.snapshots.append(snapshot)
        return snapshot

    def note(self, change: Change) -> None:
        """Record a change that is to outlast the replay, or one that is known to be the replay's."""
        self._changes[id(change.snapshot)].append(change)

    def restore(self) -> list[Exception]:
        """Put every object back, the latest first, and return the errors that this raised.

        If a call is interrupted, the next one goes on from the same place.
        """
        for name in self.authorship.augmented:
            self.authorship.touched.update(id(held.saved.get(name)) for held in self._by_name.get(name, ()))
        failures = []
        while self.snapshots:
            snapshot = self.snapshots[-1]
            try:
                put_back(snapshot, self._changes.pop(id(snapshot), []), self.authorship, self.original_of)
            except Exception as error:
                failures.append(error)
            self.snapshots.pop()
        for table in (self.found, self._attributes, self._by_name, self._originals):
            table.clear()
        self._pending.clear()
        return failures

    def original_of(self, value: Any) -> Any:
        """Return the object that a value stands in for in the replay, or else the value itself."""
        return self._originals.get(id(value), value)

    def _find(self, value: Any, opens: bool = False) -> Any:
        """Save ``value`` if it is new to the journal, and return what the replay is to use for it.

        With ``opens``, all of its attributes are followed, and not only those that the step's code names.
        """
        cls: Any = type(value)
        if cls in ATOMS:
            return value
        if id(value) not in self.found:
            self._visit(value, cls)
        if opens and id(value) not in self.opened:
            self._open(value)
        _, replacement = self.found[id(value)]
        return replacement

    def _visit(self, value: Any, cls: Any) -> None:
        """Save an object that was not reached before. Every walk comes through here, so this enforces the limits."""
        if thread.stopped_by is not self._stopped_by:  # Ctrl-C has come during this walk.
            raise Stop
        if len(self.found) > self._most_objects:
            refuse(f"leads to over {_MOST_OBJECTS:,} objects, which are too many to save", _OUT_OF_REACH)
        if self._depth > _MOST_DEPTH:
            refuse(f"leads to objects that are nested over {_MOST_DEPTH} deep", _OUT_OF_REACH)
        self.found[id(value)] = value, value
        self._depth += 1
        try:
            replacement = _visitor(cls)(self, value)
        finally:
            self._depth -= 1
        if replacement is not None and replacement is not value:
            self.substitute(value, replacement)

    def _open(self, value: Any) -> None:
        """Queue all attributes of an object, named or not, or all items of a short container."""
        self.opened.add(id(value))
        if type(value) in (list, tuple, dict) and len(value) <= _LONG and id(value) not in self._attributes:
            self._pending += [(None, None, item, True) for item in (value.values() if type(value) is dict else value)]
        for held in self._attributes.get(id(value), ()):
            self.authorship.touched.add(id(held.target))
            self._pending += [(held, name, item, False) for name, item in held.items() if name not in _NEVER_FOLLOWED]

    def _follow_named(self, owner: Any, held: Attributes) -> None:
        """Queue the attributes that running code has named, and index all of them for code that starts later."""
        self._attributes[id(owner)].append(held)
        for name, value in held.saved.items():
            if type(value) not in ATOMS and name not in _NEVER_FOLLOWED:
                self._by_name[name].append(held)
                if name in self._names:
                    self._pending.append((held, name, value, name in self._computed))

    def _follow_all(self, held: Entries | Items, items: Iterable[tuple[Any, Any]]) -> None:
        """Queue all of these items to be followed. ``held`` is their container's snapshot, or ``_FIXED``."""
        self._pending += [(held, key, item, False) for key, item in items if type(item) not in ATOMS]

    def _follow(self, value: Any) -> None:
        """Queue one object that cannot be replaced where it is held."""
        self._follow_all(_FIXED, [(0, value)])

    def _container(self, container: Any) -> Any:
        """Save a container, and return its replacement if it needs one.

        A long one may be a data set, of which a step uses a few items. If it has too many to follow, it gets a
        stand-in, from which the replay can read single items.
        """
        length = length_of(container)
        if length > _LONG:
            cost = length // _ATOMS_PER_ITEM
            if cost <= self._items_left:
                cost += _count_objects(gc.get_referents(container))
            if cost > self._items_left:
                return self._stand_in(container)
            self._items_left -= cost
        return self._tuple(container) if issubclass(type(container), tuple) else self._object(container)

    def _stand_in(self, value: Any) -> Any:
        """Return what the replay finds in place of an object that cannot be saved."""
        if is_standard_stream(value):
            return stubs.Muted(value)
        # Another thread may pass the object to compiled code, which would not accept a stand-in.
        cls: Any = type(value)
        is_for_compiled_code = length_of(value) > 0 or not has_known_state(cls)
        if is_for_compiled_code and self.authorship.others.is_near(value):
            _refuse_reach(cls)
        return stand_in_for(value, self.reach_from_step)

    def _globals(self, scope: dict[str, Any]) -> None:
        if id(scope) not in self.found:
            self.found[id(scope)] = scope, scope
            self._follow_named(scope, self.save(Attributes(scope)))

    def _module(self, module: ModuleType) -> None:
        scope = vars(module)
        if origin_of_globals(scope) in ("user", "library") and not is_triton_module(scope.get("__name__")):
            self._globals(scope)
            self._attributes[id(module)] = self._attributes[id(scope)]

    def _class(self, cls: type) -> None:
        # A stand-in could not pass for a class, and the profile hook does not see a call of one.
        if not (is_known_class(cls) or thread.keeps_writes):
            _refuse_reach(cls)
        origin = "library" if is_mock(cls) else origin_of_class(cls)
        if origin in ("user", "library") or (origin == "torch" and issubclass(cls, nn.Module)):
            members = self.save(Members(cls))  # A parametrization, for one, changes the class of a layer.
            if origin != "torch":
                self._follow_named(cls, members)
            self._follow_all(_FIXED, enumerate(cls.__bases__))

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        cells = function.__closure__ or ()
        if function.__defaults__ or function.__kwdefaults__:
            self._save_fields(function, _DEFAULTS)
        self._follow_named(function, self.save(Attributes(vars(function))))
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if id(cell) not in self.found:
                self.found[id(cell)] = cell, cell
                self._save_fields(cell, {name: vars(CellType)["cell_contents"]})

    def _save_fields(self, owner: Any, descriptors: Mapping[str, Any]) -> None:
        """Save the fields behind these descriptors, and queue all of their values."""
        held = self.save(Fields(owner, descriptors))
        self._follow_all(held, held.items())

    def _object(self, value: Any) -> None:
        """Save the class, the attributes, and whatever a base class that is written in C holds."""
        cls: Any = type(value)
        if issubclass(cls, dict):
            if cls is dict and "__spec__" in value and origin_of_globals(value) not in ("user", "library"):
                return  # A module's namespace, such as `__builtins__`, holds the replay's own patches.
            entries = self.save(Entries(value))
            if _has_objects(entries.saved.values()):
                self._follow_all(entries, entries.items())
            if _has_objects(entries.saved):
                self._follow_all(_FIXED, enumerate(entries.saved))
        elif issubclass(cls, snapshots.SEQUENCES):
            items = self.save(Items(value))
            self.authorship.track(items)
            if _has_objects(items.saved):
                self._follow_all(items, items.items())
        slots, fields, has_dict = layout_of(cls)
        if slots:
            self._follow_named(value, self.save(Fields(value, slots)))
        if fields:
            self._save_fields(value, fields)
        if has_dict:
            base: Any = threading.local if issubclass(cls, threading.local) else object
            attributes = base.__getattribute__(value, "__dict__")
            if id(attributes) not in self.found:
                self.found[id(attributes)] = attributes, attributes
                held = self.save(Attributes(attributes))
                self._follow_named(value, held)
                self._override(value, held)

    def _override(self, value: Any, held: Attributes) -> None:
        """Give an object the attributes that it is to have in the replay instead of its own."""
        overrides = self._overrides(value)
        held.overridden = overrides.keys()
        for name, new in overrides.items():
            self.authorship.stored.add(name)
            original = getattr(value, name, None)
            if callable(new) and callable(original):
                new = wraps(original, updated=())(stubs.MethodOverride(in_replay_only(new, original)))
            held.put(name, new)

    def _opaque(self, value: Any) -> None:
        """Follow what an object that is written in C refers to, such as a dict's view. The object is not saved."""
        self._follow_all(_FIXED, enumerate(gc.get_referents(value)))

    def _tensor(self, tensor: Tensor) -> Tensor:
        replacement = self._tensor_for(tensor)
        self.save(snapshots.TensorState(tensor))
        if tensor.requires_grad:
            self._save_fields(tensor, TENSOR_HOOKS)
        self._object(tensor)
        if replacement is not tensor:
            self.substitute(tensor, replacement)
            vars(replacement).update(vars(tensor) | vars(replacement))
            self._object(replacement)
        return replacement

    def _array(self, array: np.ndarray) -> Any:
        """Save a writeable array's elements, or return a read-only view of it if it is too large to save."""
        if array.dtype == object and array.size > self._items_left:
            return self._stand_in(array)
        if array.flags.writeable and array.nbytes > max(self._bytes_left, 2**16):
            if self.authorship.others.can_reach(array):
                refuse("may write to an array too large to save, which another thread uses", "Keep it in a tensor")
            self.has_read_only_arrays = True
            array = array.view()
            array.flags.writeable = False
        elif array.flags.writeable:
            self._bytes_left -= self.save(snapshots.Elements(np.asarray(array))).saved.nbytes
        if array.dtype == object:
            self._follow_all(_FIXED, enumerate(array.flat))
        self._object(array)
        return array

    def _generator(self, generator: Any) -> None:
        defaults = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        if not isinstance(generator, random.SystemRandom) and all(generator is not other for other in defaults):
            self.save(snapshots.GeneratorState(generator))
        if isinstance(generator, random.Random):
            self._object(generator)
        elif isinstance(generator, np.random.BitGenerator):  # `spawn` counts its children there.
            self._follow(generator._seed_seq)  # type: ignore[attr-defined]

    def _tuple(self, items: tuple[Any, ...]) -> Any:
        """Follow a tuple's items, and return a new tuple if any of them is replaced."""
        self._object(items)
        old = list(tuple.__iter__(items))
        new = list(map(self._find, old)) if _has_objects(old) else old
        if all(one is other for one, other in zip(old, new, strict=True)):
            return items
        try:
            return tuple.__new__(type(items), new)
        except TypeError:  # torch's named return types refuse `tuple.__new__`.
            return type(items)(new)

    def _method(self, method: Any) -> Any:
        """Follow a bound method, and return the one that the replay is to call for it.

        A method that is kept under another name has to follow its object's stub, or its override.
        """
        owner = method.__self__
        function = getattr(method, "__func__", None)
        is_builtin = type(method) is BuiltinMethodType
        if isinstance(owner, ModuleType) or (is_builtin and method.__module__):
            if method in patched:  # The step may hold a patched function under its own name.
                return patched[method]
            # The profile hook does not see a call that C code makes, as for `partial` and `map`.
            return stand_in_for(method, self.reach_from_step) if is_builtin and not is_known_function(method) else None
        new_owner = self._find(owner)
        if is_stand_in(new_owner):
            return stand_in_for(method, self.reach_from_step)
        name = getattr(method, "__name__", "")
        if function is None:  # C code may call a built-in method, and the profile hook would not see that.
            self.authorship.touched.add(id(owner))
        if name in self._overrides(owner) or (new_owner is not owner and hasattr(new_owner, name)):
            return getattr(new_owner, name)
        new = self._find(function)
        return method if new is function and new_owner is owner else MethodType(new, new_owner)

    def _wrapper(self, wrapper: Any) -> Any:
        """Follow a partial, a property, or a static or class method, and rebuild it if what it wraps is replaced."""
        if isinstance(wrapper, partial):
            self._pending.append((None, None, wrapper.keywords, False))
            function = self._find(wrapper.func)
            arguments = self._find(wrapper.args)
            is_same = function is wrapper.func and arguments is wrapper.args
            return wrapper if is_same else partial(function, *arguments, **wrapper.keywords)
        self._opaque(wrapper)
        old = wrapper.fget if isinstance(wrapper, property) else wrapper.__func__
        if (new := self._find(old)) is old:
            return wrapper
        return wrapper.getter(new) if isinstance(wrapper, property) else type(wrapper)(new)

    def _script_function(self, function: Any) -> Any:
        """Return a copy, since TorchScript optimizes a function after its first calls, which changes its bits."""
        return in_replay_only(copy_script_function(function), function)

    def _cython_function(self, function: Any) -> Any:
        return function if is_pure_module(str(function.__module__)) else self._stand_in(function)

    def _cache(self, cache: Any) -> Any:
        if cache.cache_parameters()["maxsize"] and cache.cache_info().currsize > _MOST_ITEMS * _ATOMS_PER_ITEM:
            return self._stand_in(cache)  # Finding the table of a bounded cache takes a pass over its entries.
        self._follow(cache.__wrapped__)
        return stubs.private_cache(cache, self.reach_from_step)


@lru_cache(maxsize=4096)
def _visitor(cls: type) -> Callable[[Journal, Any], Any]:
    """Return the method that saves an instance of ``cls``. That method may return a replacement for the instance."""
    if issubclass(cls, weakref.ProxyTypes):
        return lambda journal, proxy: journal._follow(_target_of(proxy))
    visitors: list[tuple[Any, Callable[[Journal, Any], Any]]] = [
        ((*_CONSTANTS, OffLimits), stubs.no_op),
        (Tensor, Journal._tensor),
        ((nn.Module, threading.local), Journal._object),
        (type, Journal._class),
        (ModuleType, Journal._module),
        (FunctionType, Journal._function),
        ((MethodType, BuiltinMethodType, MethodWrapperType), Journal._method),
        ((partial, property, staticmethod, classmethod), Journal._wrapper),
        (tuple, Journal._container),
        (stubs.CACHE, Journal._cache),
        (getattr(torch.jit, "ScriptFunction", ()), Journal._script_function),
        (np.ndarray, Journal._array),
        (snapshots.GENERATORS, Journal._generator),
        (np.random.Generator, lambda journal, generator: journal._follow(generator.bit_generator)),
        (weakref.ref, lambda journal, reference: journal._follow(weakref.ref.__call__(reference))),
    ]
    if visit := next((visit for handled, visit in visitors if issubclass(cls, handled)), None):
        return visit
    if origin_of_class(cls) == "guard":
        return lambda journal, value: journal._follow(inspect.getattr_static(value, "__wrapped__", None))
    if is_cython_function(cls):
        return Journal._cython_function
    if stubs.is_sink(cls):
        return lambda journal, sink: stubs.Muted(sink)
    if is_off_limits(cls):
        return Journal._stand_in
    if is_shared(cls):
        return stubs.no_op
    holds_objects = any(layout_of(cls))
    if issubclass(cls, (dict, *snapshots.SEQUENCES)):
        return Journal._container
    return Journal._object if holds_objects else Journal._opaque


def _refuse_reach(cls: type) -> NoReturn:
    refuse(f"may use a {cls.__name__} object, which a replay could not put back")


def _has_objects(items: Iterable[Any]) -> bool:
    return not ATOMS.issuperset(map(type, items))


def _count_objects(items: list[Any]) -> int:
    return len(items) - sum(map(ATOMS.__contains__, map(type, items)))


def _target_of(proxy: Any) -> Any:
    with suppress(ReferenceError, AttributeError):
        return proxy.__repr__.__self__
