"""Works out what the process's other threads may write to while a replay runs."""

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._utils.frames import live_frames
from .._utils.user_code import is_plumbing, origin_of, origin_of_class, origin_of_globals, referents_of
from .bytecode import usage_of
from .layouts import attributes_of, layout_of
from .snapshots import ATOMS, SEQUENCES, Fields

_FIRST_OBJECTS = 2_000
_MOST_OBJECTS = 50_000
_LONG = 256
_MOST_ITEMS = 5_000
_SINGLE_WAITS = ("wait", "join", "_wait_for_tstate_lock")
# A thread uses these only to report its own death. They may be anyone's, as torch's hook is under DDP.
_FOR_A_CRASH = ("_stderr", "_invoke_excepthook")
_CONTAINERS = (dict, tuple, *SEQUENCES)
_IMPLICIT_NAMES = (
    "__call__",
    "__getitem__",
    "__setitem__",
    "__iter__",
    "__next__",
    "__enter__",
    "__exit__",
    "_modules",
)
_RESIZING_NAMES = frozenset(
    (
        *("append", "appendleft", "extend", "extendleft", "insert", "add", "update"),
        *("pop", "popleft", "remove", "discard", "clear", "heappush", "heappop", "insort"),
    )
)


class ThreadReach:
    """The objects that one thread can get to, from its frames and by the names that its code mentions.

    It goes by names because every thread's globals lead to the model, while few threads' code does.
    """

    def __init__(self, owner: threading.Thread, top: FrameType) -> None:
        self._objects: dict[int, Any] = {}
        self._pending: deque[Any] = deque()
        self._long_containers: list[Any] = []
        self._not_yet_named: dict[str, list[Any]] = defaultdict(list)
        self._names = set(_IMPLICIT_NAMES)
        self.stored: set[str] = set()
        """The attributes and variables that its code may assign."""
        self.computes_names = False
        self._uses_resizing_operators = False
        self._has_met_torch = False
        # These functions wait once and return, so a thread that is still in the same frame has not run.
        is_waiting = top.f_globals is vars(threading) and top.f_code.co_name in _SINGLE_WAITS
        self._waiting_frame = top if is_waiting else None
        self.add_stack(top)
        # Walk at once, since a task that a worker finishes during the replay cannot be found later. A waiting main
        # thread has no such task.
        if not (is_waiting and owner is threading.main_thread()):
            self._walk(_FIRST_OBJECTS)

    @property
    def resizes_lists(self) -> bool:
        return self._uses_resizing_operators or not _RESIZING_NAMES.isdisjoint(self._names)

    def has_slept_through(self, top: FrameType | None) -> bool:
        """Return whether the thread is still in the wait in which it was found."""
        return top is not None and top is self._waiting_frame

    def is_near(self, value: object) -> bool:
        """Return whether ``value`` is among the objects that were found so far."""
        return id(value) in self._objects

    def includes(self, value: object) -> bool:
        """Return whether the thread can get to ``value``. What lies past the walk's bound counts as out of reach."""
        self._finish_walk()
        return self.is_near(value)

    def uses_torch(self) -> bool:
        """Return whether the thread can get to anything of torch's, any of which may draw from the global stream."""
        self._finish_walk()
        return self._has_met_torch

    def _finish_walk(self) -> None:
        self._walk(_MOST_OBJECTS)
        while self._long_containers and len(self._objects) < _MOST_OBJECTS:
            self._add_referents(self._long_containers.pop())
            self._walk(_MOST_OBJECTS)

    def add_stack(self, top: FrameType) -> None:
        for frame in live_frames(top):
            self._add_frame(frame)

    def _add_frame(self, frame: FrameType) -> None:
        variables = frame.f_locals
        if variables is not frame.f_globals:
            self._pending += list(variables.values())
        if not is_plumbing(frame.f_code.co_filename):
            self._pending += [frame.f_code, frame.f_globals]

    def _walk(self, most: int) -> None:
        while self._pending and len(self._objects) < most:
            value = self._pending.popleft()
            if type(value) not in ATOMS and id(value) not in self._objects:
                self._objects[id(value)] = value
                with suppress(RuntimeError):  # The other thread may resize a container while it is read.
                    self._visit(value)

    def _visit(self, value: Any) -> None:
        cls: Any = type(value)
        self._has_met_torch = self._has_met_torch or _is_of_torch(value)
        if cls is CodeType:
            self._visit_code(value)
        elif cls is FunctionType:
            self._pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            # A framework's code is left out, as it names all that the step uses.
            if not is_plumbing(value.__code__.co_filename):
                self._pending += [value.__code__, value.__globals__]
        elif cls is property:
            self._pending += [value.fget, value.fset]
            if type(value.fget) is FunctionType:  # This includes a framework's properties, such as `module.trainer`.
                self._add_names(value.fget.__code__.co_names)
        elif cls is BuiltinMethodType:
            self._add_names([value.__name__])
            self._pending.append(value.__self__)
        elif cls is GeneratorType:
            if frame := value.gi_frame:
                self._add_frame(frame)
        elif cls is dict and "__name__" in value and "__spec__" in value:
            self._add_by_name(value)
        elif issubclass(cls, ModuleType):
            self._pending.append(attributes_of(value))
        elif issubclass(cls, type):
            if origin_of_class(value) in ("user", "library"):
                self._add_by_name(vars(value))
                self._pending += value.__bases__
        elif cls in _CONTAINERS and len(value) > _LONG:
            if len(value) <= _MOST_ITEMS:
                self._long_containers.append(value)
        elif issubclass(cls, threading.Thread):
            self._visit_thread(value)
        elif _is_followed_by_name(cls):
            self._visit_instance(value)
        elif not _is_dead_end(cls):
            self._add_referents(value)
            if layout_of(cls).has_dict:
                self._pending.append(attributes_of(value))

    def _visit_code(self, code: CodeType) -> None:
        usage = usage_of(code)
        self.stored |= usage.stored
        self.computes_names |= usage.computes_names and origin_of(code.co_filename) == "user"
        self._uses_resizing_operators |= usage.resizes_items or bool(usage.augmented)
        self._add_names(usage.names)
        self._pending += [constant for constant in code.co_consts if type(constant) is CodeType]

    def _visit_instance(self, value: Any) -> None:
        cls: Any = type(value)
        layout = layout_of(cls)
        self._pending.append(cls)
        self._add_by_name(Fields(value, layout.slots).saved)
        if layout.has_dict:
            attributes = attributes_of(value)
            self._objects[id(attributes)] = attributes
            self._add_by_name(attributes)

    def _visit_thread(self, thread: threading.Thread) -> None:
        attributes = attributes_of(thread)
        self._objects[id(attributes)] = attributes
        self._pending.append(type(thread))
        self._pending += [value for name, value in list(attributes.items()) if name not in _FOR_A_CRASH]

    def _add_referents(self, value: Any) -> None:
        self._pending += referents_of(value, _MOST_ITEMS)

    def _add_by_name(self, attributes: Mapping[str, Any]) -> None:
        for name, value in list(attributes.items()):
            if name in self._names:
                self._pending.append(value)
            elif type(value) not in ATOMS:
                self._not_yet_named[name].append(value)

    def _add_names(self, names: Iterable[str]) -> None:
        for name in names:
            self._names.add(name)
            self._pending += self._not_yet_named.pop(name, ())


class OtherThreads:
    """The threads beside a replay's own that may run the user's code. An instance is falsy if there are none."""

    def __init__(self) -> None:
        self._reaches = {other: ThreadReach(other, top) for other, top in _top_frames().items()}
        self._active: list[ThreadReach] | None = None

    def __bool__(self) -> bool:
        return bool(self._reaches)

    def is_near(self, value: object) -> bool:
        """Return whether a short walk from one of the threads finds ``value``."""
        return any(reach.is_near(value) for reach in self._reaches.values())

    def can_reach(self, value: object) -> bool:
        return any(reach.includes(value) for reach in self._reaches.values())

    def active(self) -> list[ThreadReach]:
        """Return the reach of each thread that may have run during the replay. Call it once the replay is over."""
        if self._active is None:
            tops = _top_frames()
            self._active = [ThreadReach(other, top) for other, top in tops.items() if other not in self._reaches]
            for other, reach in self._reaches.items():
                if not reach.has_slept_through(tops.get(other)):
                    self._active.append(reach)
                    if other in tops:
                        reach.add_stack(tops[other])
        return self._active

    def writers_of(self, value: object) -> list[ThreadReach]:
        """Return the reach of each thread that may have run during the replay and can get to ``value``."""
        return [reach for reach in self.active() if reach.includes(value)]


def _top_frames() -> dict[threading.Thread, FrameType]:
    others = [other for other in threading.enumerate() if other is not threading.current_thread()]
    if not others:
        return {}
    frames = sys._current_frames()
    # This thread's entry would hold this frame in a cycle, and with it the replay's tensors.
    del frames[threading.get_ident()]
    tops = {other: frames[other.ident] for other in others if other.ident in frames}
    return {other: top for other, top in tops.items() if not _is_service(other, top)}


def _is_service(other: threading.Thread, top: FrameType) -> bool:
    """Return whether a thread is a library's own, as those of progress bars, loggers, loaders and Jupyter are."""
    if any(origin_of_globals(frame.f_globals) == "user" for frame in live_frames(top)):
        return False
    work = getattr(other, "_target", None) or type(other).run
    scope = getattr(getattr(work, "__func__", work), "__globals__", {})
    return origin_of_globals(scope) in ("library", "torch") or "multiprocessing" in scope.get("__name__", "")


def _is_of_torch(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, (Tensor, nn.Module)):
        return True
    if issubclass(cls, ModuleType):
        return origin_of_globals(attributes_of(value)) == "torch"
    defined = value if cls in (FunctionType, BuiltinMethodType, type) else cls
    return str(defined.__module__).partition(".")[0] == "torch"


@lru_cache(maxsize=4096)
def _is_followed_by_name(cls: Any) -> bool:
    """Return whether an instance's attributes are followed only when the thread's code names them.

    That works where only the user's or a library's code uses them. The names in Python's own code are not collected.
    """
    if issubclass(cls, (nn.Module, SimpleNamespace)):
        return True
    has_attributes = layout_of(cls).has_dict or bool(layout_of(cls).slots)
    is_wrapper = issubclass(cls, (*_CONTAINERS, Mapping))
    return has_attributes and not is_wrapper and origin_of_class(cls) in ("user", "library")


@lru_cache(maxsize=4096)
def _is_dead_end(cls: type) -> bool:
    """Return whether instances hold nothing of a step's, or lead to the whole process."""
    return issubclass(cls, (Tensor, np.ndarray, FrameType)) or str(cls.__module__).startswith("logging")
