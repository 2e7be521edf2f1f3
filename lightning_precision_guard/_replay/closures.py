"""Finds what a step reaches by a closure or a global name."""

import dis
import functools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .._strict.functions import originals
from .._utils.patching import assign, patch, preserve
from .caches import CACHE
from .kinds import PACKAGE_FOLDER, is_users

Isolate = Callable[[Any, bool], Any]
"""Gives what the replay is to find in place of a value. The flag asks for plain data to be isolated too."""


class Closures:
    """Functions keep their identity. What their cells and global names hold is exchanged for the while."""

    def __init__(self, undo: ExitStack) -> None:
        self.names = {"forward", "__call__"}
        """All the global and attribute names in the user's code that was followed."""
        self._undo = undo
        self._pending: list[FunctionType] = []
        self._followed: set[FunctionType] = set()
        self._methods: dict[str, list[FunctionType]] = defaultdict(list)

    def add(self, function: FunctionType) -> FunctionType:
        if function not in self._followed:
            self._followed.add(function)
            self._pending.append(function)
        return function

    def add_class(self, kind: type) -> None:
        """Its methods are followed once some followed function mentions their name."""
        for name, method in _own_methods(kind):
            if name in self.names:
                self.add(method)
            else:
                self._methods[name].append(method)

    def follow(self, home: dict[str, Any] | None, isolate: Isolate) -> None:
        """``home`` is the globals of the step itself, which are followed even if it comes from an installed package."""
        while self._pending:
            function = self._pending.pop()
            is_own = function.__globals__ is home or is_users(function.__globals__)
            # A function that asks whether it is in a replay looks after its own counters and lists.
            with_data = is_own and "in_shadow" not in _uses(function.__code__).names
            self._follow_cells(function, isolate, with_data)
            if is_own:
                self._follow_names(function, isolate, with_data)

    def _follow_cells(self, function: FunctionType, isolate: Isolate, with_data: bool) -> None:
        rebound = _uses(function.__code__).rebound_cells if with_data else ()
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                if (inner := isolate(cell.cell_contents, with_data)) is not cell.cell_contents or name in rebound:
                    assign(self._undo, cell, "cell_contents", inner)

    def _follow_names(self, function: FunctionType, isolate: Isolate, with_data: bool) -> None:
        scope, uses = function.__globals__, _uses(function.__code__)
        if function.__code__.co_filename.startswith(PACKAGE_FOLDER):  # Marked strict: its body is kept aside.
            for body in originals.values():
                if isinstance(body, FunctionType) and body.__globals__ is scope:
                    self.add(body)
        self.names.update(uses.names)
        for name in uses.names:
            for method in self._methods.pop(name, ()):
                self.add(method)
        for name in uses.rebound_globals if with_data else ():
            preserve(self._undo, _Namespace(scope), name)
        for name in uses.read_globals:
            self._exchange(scope, name, isolate, with_data)
            module = scope.get(name)
            if type(module) is ModuleType and vars(module).get("__file__") and is_users(vars(module)):
                for attribute in uses.names:
                    self._exchange(vars(module), attribute, isolate, with_data)

    def _exchange(self, scope: dict[str, Any], name: str, isolate: Isolate, with_data: bool) -> None:
        if name in scope and (inner := isolate(scope[name], with_data)) is not scope[name]:
            patch(self._undo, _Namespace(scope), name, inner)


def used_by_other_threads() -> set[int]:
    """The ids of the values that the user's code names there. What it wrote to a copy would be lost."""
    frames: dict[int, Any] = sys._current_frames()
    del frames[threading.get_ident()]
    used: set[int] = set()
    for frame in frames.values():
        while frame is not None:
            if frame.f_code.co_name != "<module>" and is_users(frame.f_globals):
                used.update(id(frame.f_globals.get(name)) for name in _uses(frame.f_code).read_globals)
                used.update(map(id, list(frame.f_locals.values())))
            frame = frame.f_back
    return used


class _Namespace:
    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


class _Uses(NamedTuple):
    names: list[str]
    read_globals: list[str]
    rebound_globals: list[str]
    rebound_cells: list[str]


_FIELD_OF = {"LOAD_GLOBAL": "read_globals", "STORE_GLOBAL": "rebound_globals", "STORE_DEREF": "rebound_cells"}


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType) -> _Uses:
    """Of a function and those defined in it."""
    uses = _Uses(list(code.co_names), [], [], [])
    for instruction in dis.get_instructions(code):
        if field := _FIELD_OF.get(instruction.opname):
            getattr(uses, field).append(instruction.argval)
    inner = [_uses(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    columns = zip(uses, *inner, strict=True)
    return _Uses(*(list(dict.fromkeys(name for names in column for name in names)) for column in columns))


@functools.lru_cache(maxsize=1024)
def _own_methods(kind: type) -> list[tuple[str, FunctionType]]:
    methods, wrappers = [], (staticmethod, classmethod, FunctionType, CACHE)
    for cls in kind.__mro__:
        for name, member in vars(cls).items():
            function: Any = member.fget if type(member) is property else member
            while type(function) in wrappers and hasattr(function, "__wrapped__"):
                function = function.__wrapped__
            if type(function) is FunctionType and is_users(function.__globals__):
                methods.append((name, function))
    return methods
