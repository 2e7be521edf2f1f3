"""Makes culprits strict, given only their records, which is all that another rank or a resumed run has."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import FunctionType
from typing import Any

from torch import nn

from .._records import Culprit
from .._strict import functions
from .._strict.modules import mark_module, matching, named_modules
from .._utils.user_code import find_functions


def display_name(function: Callable[..., Any]) -> str:
    return function.__qualname__.rpartition("<locals>.")[2]


class Pinner:
    """Finds functions, and the submodules of the models in ``roots``, by name, and marks them.

    ``near`` has more functions whose files may have been loaded without an import.
    """

    def __init__(self, roots: Sequence[nn.Module], near: Iterable[object] = ()) -> None:
        self._modules = [named_modules(root) for root in roots]
        self._near = [*(module for root in roots for module in root.modules()), *near]
        self._functions: dict[Culprit, list[Any]] = {}

    def know(self, culprit: Culprit, function: Callable[..., Any]) -> None:
        self._functions[culprit] = [function] if culprit.target else list({function, *self._find(culprit)})

    def mark_modules(self, pattern: str, undo: ExitStack) -> bool:
        found = [modules[name] for modules in self._modules for name in matching(pattern, modules)]
        for module in found:
            mark_module(module, undo)
        return bool(found)

    def resolve(self, path: str) -> Callable[..., Any]:
        return functions.resolve(path, self._near)

    def pin(self, culprit: Culprit, undo: ExitStack) -> bool:
        """False if the model has no such scope."""
        if culprit.kind == "module":
            return self.mark_modules(culprit.name, undo)
        if culprit not in self._functions:
            self._functions[culprit] = self._find(culprit)
        for function in self._functions[culprit]:
            functions.mark_function(function, undo)
        return bool(self._functions[culprit])

    def _find(self, culprit: Culprit) -> list[Any]:
        try:
            return [self.resolve(culprit.target or "")]
        except ValueError:
            bodies = set(functions.originals.values())
        namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        homes = [namespace for namespace in namespaces if namespace.get("__file__") == culprit.file]

        def is_it(function: FunctionType) -> bool:
            same_place = function.__code__.co_filename == culprit.file and display_name(function) == culprit.name
            return same_place and (function.__name__ != "<lambda>" or function.__code__.co_firstlineno == culprit.line)

        return [function for function in find_functions([*self._near, *homes], is_it) if function not in bodies]
