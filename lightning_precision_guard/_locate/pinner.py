"""Puts pins in force, given only their records, which is all that another rank or a resumed run has."""

import inspect
import ntpath
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from .._report.records import Culprit, Pin
from .._strict import code_swaps, functions, lines
from .._strict.casts import Strength
from .._strict.code_swaps import codes_in
from .._strict.mark_registry import STRICT_MARK, Mark
from .._strict.mixed_writes import mixed_writes
from .._strict.module_names import matching, named_modules
from .._strict.modules import mark_module
from .._strict.pin_start import PinStart
from .._strict.rewrite import Statement, spellings
from .._utils.torch_private import has_compiled_code
from .._utils.user_code import find_functions


def display_name(function: Callable[..., Any]) -> str:
    return function.__qualname__.rpartition("<locals>.")[2]


def strength_of(pin: Pin) -> Strength:
    if not pin.overrides_casts:
        return Strength.STRICT
    return Strength.NARROWS if pin.narrows else Strength.OVERRIDES_CASTS


def line_pin(scope: Culprit, function: FunctionType, line: int) -> Pin | None:
    """Return the pin of the statement that holds a line of ``function``, or None if it cannot be pinned.

    Statements that share the line, as in ``if ready: y = x @ w``, are pinned together.
    """
    source = lines.source_of(function)
    statements = source.statements(source.code) if source else []
    on_line = [statement for statement in statements if _first_line(statement) <= line <= statement.last_line]
    if not (source and on_line):
        return None
    wanted = [statement.spelling for statement in on_line]
    # If the function is marked now, the scope may hold the place of its trampoline and not of its source.
    scope = replace(scope, file=source.code.co_filename, line=source.code.co_firstlineno)
    runs = _occurrences(wanted, statements)
    return Pin(scope, "\n".join(wanted), runs.index(on_line), _first_line(on_line[0]), occurrences=len(runs))


def _first_line(statement: Statement) -> int:
    line, *_ = statement.place
    return line


def _occurrences(wanted: list[str], statements: list[Statement]) -> list[list[Statement]]:
    """Return each run of consecutive statements whose spellings are ``wanted``."""
    runs = (statements[start : start + len(wanted)] for start in range(len(statements)))
    return [run for run in runs if run and [statement.spelling for statement in run] == wanted]


def describe_lost(pins: Iterable[Pin]) -> str:
    """Return a sentence for each of these pins, which says that its code was not found."""

    def describe(pin: Pin) -> str:
        scope = pin.scope
        file = ntpath.basename(pin.scope.file)
        if scope.kind == "module":
            return f"The model has no submodule {scope.name!r}."
        what = f"line `{pin.statement}` of {scope.name} ({pin.name})" if pin.statement else f"function {scope.name}"
        return f"The {what} is gone or has changed, or {file} is not imported, or was edited after its import."

    return " ".join(map(describe, pins))


class Pinner:
    """An object that finds functions, and the submodules of the models in ``roots``, by name, and marks them.

    Args:
        roots: The models.
        near: More functions, whose files may have been loaded without an import.
        for_replays: Whether the pins end before compiled code runs again, which can then keep its graphs.
    """

    def __init__(self, roots: Sequence[nn.Module], near: Iterable[object] = (), for_replays: bool = False) -> None:
        self._roots = roots
        self._for_replays = for_replays
        self._modules = [named_modules(root) for root in roots]
        self._near = [*(module for root in roots for module in root.modules()), *near]
        self._functions: dict[Culprit, list[Any]] = {}
        """The live functions for each scope: the scope's own function, or those that define it when they run."""

    def know(self, culprit: Culprit, function: Callable[..., Any]) -> None:
        """Record the live function behind a culprit, so that its pins need not search for it."""
        function = code_swaps.owner_of(function)
        self._functions[culprit] = [function] if culprit.target else list({function, *self._find(culprit)})

    def mark_modules(self, pattern: str, undo: ExitStack, mark: Mark = STRICT_MARK) -> bool:
        """Mark the submodules that match a name or a glob, until ``undo`` closes. Return whether any matched."""
        found = [modules[name] for modules in self._modules for name in matching(pattern, modules)]
        for module in found:
            mark_module(module, undo, mark)
        return bool(found)

    def resolve(self, path: str) -> Callable[..., Any]:
        return functions.resolve(path, self._near)

    def own_among(self, pins: Iterable[Pin]) -> list[Pin]:
        """Return the pins that apply to these models, without those for another of the program's models."""
        classes = {None, *(cls.__qualname__ for root in self._roots for cls in type(root).__mro__)}
        return [replace(pin, model=None) for pin in pins if pin.model in classes]

    def pin(self, pin: Pin, undo: ExitStack, start: PinStart | None = None) -> bool:
        """Keep a pin in force until ``undo`` closes. Return False if its scope or its statement no longer exists."""
        scope = pin.scope
        spared_calls = frozenset(spellings(pin.spared_calls))
        mark = Mark(strength_of(pin), pin_start=start or PinStart(), spared_calls=spared_calls)
        if pin.widens:
            undo.enter_context(mixed_writes)
        if scope.kind == "model":
            for root in self._roots:
                mark_module(root, undo, mark)
            return True
        if scope.kind == "module":
            return self.mark_modules(scope.name, undo, mark)
        if scope not in self._functions:
            self._functions[scope] = self._find(scope)
        found = self._functions[scope]
        before = _codes(found)
        results = [_pin_in(function, pin, mark, undo) for function in found]
        # Dynamo does not notice new code in a method that it has inlined.
        if _codes(found) != before and not self._for_replays and has_compiled_code():
            torch.compiler.reset()
        return any(results)

    def _find(self, scope: Culprit) -> list[Any]:
        """Return the live functions that are this scope or that define it.

        A file may be imported under another name than in training, and its code may have moved to another file.
        """
        name = ntpath.basename(scope.file)  # ntpath splits both Windows and POSIX paths.

        def is_home(file: object) -> bool:
            return isinstance(file, str) and file.endswith(name) and ntpath.basename(file) == name

        def holds_it(function: FunctionType) -> bool:
            return is_home(code_swaps.original_code(function).co_filename) and bool(_definitions(function, scope))

        def starts_on_its_line(function: FunctionType) -> bool:
            return any(code.co_firstlineno == scope.line for code in _definitions(function, scope))

        by_path = _loaded_function(scope)
        if by_path and is_home(code_swaps.original_code(inspect.unwrap(by_path)).co_filename):
            return [by_path]
        namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        homes = [namespace for namespace in namespaces if is_home(namespace.get("__file__"))]
        found = list(dict.fromkeys(map(code_swaps.owner_of, find_functions([*self._near, *homes], holds_it))))
        # Names need not be unique, so those that are still in the recorded place come first.
        in_file = [
            function for function in found if code_swaps.original_code(function).co_filename.endswith(scope.file)
        ]
        found = in_file or found
        on_line = [function for function in found if starts_on_its_line(function)]
        found = on_line or found
        if not found and by_path:
            return [by_path]
        return found


def _loaded_function(scope: Culprit) -> Any:
    """Return the function at the scope's dotted path, or None. Nothing is imported, as a pin may come from a file."""
    found = sys.modules.get((scope.target or "").removesuffix(f".{scope.name}"))
    for name in scope.name.split("."):
        found = inspect.getattr_static(found, name, None)
    found = found.__func__ if isinstance(found, (staticmethod, classmethod)) else found
    return found if callable(found) and isinstance(inspect.unwrap(found), FunctionType) else None


def _codes(found: Iterable[Any]) -> list[Any]:
    """Return the code objects of some functions, and of the functions that they wrap."""
    codes = [getattr(function, "__code__", None) for function in found]
    if wrapped := [function.__wrapped__ for function in found if hasattr(function, "__wrapped__")]:
        codes += _codes(wrapped)
    return codes


def _definitions(function: FunctionType, scope: Culprit) -> list[CodeType]:
    """Return the function's code if it has the scope's name, or else the code of its local functions of that name."""
    own, *inner = codes_in(code_swaps.original_code(function))
    if display_name(function) == scope.name:
        is_another_lambda = own.co_name == "<lambda>" and own.co_firstlineno != scope.line
        return [] if is_another_lambda else [own]
    found = [code for code in inner if code.co_name == scope.name.rpartition(".")[2] and not scope.target]
    return [code for code in found if code.co_firstlineno == scope.line] or found


def _pin_in(function: Any, pin: Pin, mark: Mark, undo: ExitStack) -> bool:
    """Apply a pin to one live function, or to a local function in it. Return whether anything matched."""
    is_it = bool(pin.scope.target) or display_name(function) == pin.scope.name
    if is_it and pin.statement is None:
        functions.mark_function(function, undo, mark)
        return True
    wrapped = getattr(function, "__wrapped__", None)
    if is_it and wrapped and _pin_in(wrapped, pin, mark, undo):
        return True
    if not isinstance(function, FunctionType) or not (source := lines.source_of(function)):
        return False
    marks: list[Mark] = []
    for code in [source.code] if is_it else _definitions(function, pin.scope):
        statements = source.statements(code)
        if pin.statement is None:  # A function that is made anew at each call has no object to mark.
            inner = mark._replace(strength=min(mark.strength, Strength.OVERRIDES_CASTS))
            marks += [
                (mark if statement.returns else inner)._replace(place=statement.place) for statement in statements
            ]
        else:
            runs = _occurrences(spellings(pin.statement), statements)
            if pin.occurrences in (0, len(runs)):  # If their number has changed, all occurrences are pinned.
                runs = runs[pin.occurrence :][:1]
            marks += [mark._replace(place=statement.place) for run in runs for statement in run]
    if marks:
        lines.mark_statements(function, source, marks, undo)
    return bool(marks)
