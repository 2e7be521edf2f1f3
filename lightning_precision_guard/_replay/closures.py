"""Finds the modules, generators and optimizers that a step reaches by a closure or a global name."""

import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CodeType, FunctionType
from typing import Any

from .._patches import assign, patch
from .._strict.functions import originals
from .kinds import PACKAGE_FOLDER, is_users


class Closures:
    """Functions keep their identity. What their cells and global names hold is exchanged for the while."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._pending: list[FunctionType] = []
        self._followed: set[FunctionType] = set()
        self._kinds: set[type] = set()
        self._names = {"forward", "__call__"}
        self._methods: dict[str, list[FunctionType]] = defaultdict(list)

    def add(self, function: FunctionType) -> FunctionType:
        if function not in self._followed:
            self._followed.add(function)
            self._pending.append(function)
        return function

    def add_class(self, kind: type) -> None:
        """Its methods are followed once some followed function mentions their name."""
        if kind not in self._kinds:
            self._kinds.add(kind)
            for name, method in _own_methods(kind):
                if name in self._names:
                    self.add(method)
                else:
                    self._methods[name].append(method)

    def follow(self, home: dict[str, Any] | None, isolate: Callable[[Any], Any]) -> None:
        """Args:
        home: The globals of the step itself, which are followed even if it comes from an installed package.
        isolate: Gives what the replay is to find in place of a value.
        """
        while self._pending:
            function = self._pending.pop()
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # The cell is empty.
                    if (inner := isolate(cell.cell_contents)) is not cell.cell_contents:
                        assign(self._undo, cell, "cell_contents", inner)
            scope = function.__globals__
            if scope is not home and not is_users(scope):
                continue
            if function.__code__.co_filename.startswith(PACKAGE_FOLDER):  # Marked strict: its body is kept aside.
                for body in originals.values():
                    if isinstance(body, FunctionType) and body.__globals__ is scope:
                        self.add(body)
            names = _names_in(function.__code__)
            self._names.update(names)
            for name in names:
                for method in self._methods.pop(name, ()):
                    self.add(method)
                if name in scope and (inner := isolate(scope[name])) is not scope[name]:
                    patch(self._undo, _Namespace(scope), name, inner)


class _Namespace:
    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


@functools.lru_cache(maxsize=1024)
def _own_methods(kind: type) -> list[tuple[str, FunctionType]]:
    methods = []
    for cls in kind.__mro__:
        for name, member in vars(cls).items():
            function = member.fget if type(member) is property else member
            while type(function) in (staticmethod, classmethod, FunctionType) and hasattr(function, "__wrapped__"):
                function = function.__wrapped__  # type: ignore[union-attr]
            if type(function) is FunctionType and is_users(function.__globals__):
                methods.append((name, function))
    return methods
