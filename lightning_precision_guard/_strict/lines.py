"""Makes single statements of a live function strict, by swapping its code for a recompiled one."""

import gc
from contextlib import ExitStack
from types import CodeType, FunctionType

import torch

from . import execution, mark_registry
from .code_swaps import (
    body_of,
    codes_in,
    counterpart,
    inner_codes,
    is_recompiled,
    offer_helpers,
    original_code,
    owner_of,
    remember_recompiled,
)
from .functions import watching_torchscript
from .mark_registry import Mark, Place
from .rewrite import Edit, Source

_sources: dict[FunctionType, Source] = {}
"""The source of each function that has marked statements. It is kept, as the file may change during a run."""
_versions: dict[tuple[int, frozenset[Edit]], CodeType] = {}
"""Recompiled code, by the id of its original and its edits. With reuse, a compiler recognises pins that it has seen."""
_marks_at: dict[tuple[str, Place], list[Mark]] = {}
"""The marks on each statement, by its file and its place."""


def is_pinned(file: str, place: Place) -> bool:
    """Return whether a rewritten statement is to run in its strict form. The rewritten code calls this."""
    return torch.compiler.is_compiling() or any(mark.applies_now for mark in _marks_at.get((file, place), ()))


def source_of(function: FunctionType) -> Source | None:
    """Return the source of the code that the user wrote for a function, or None if it cannot be found."""
    function = owner_of(function)
    return _sources.get(function) or Source.of(original_code(function))


def mark_statements(function: FunctionType, source: Source, marks: list[Mark], undo: ExitStack) -> None:
    """Make statements strict until ``undo`` closes. They may be those of a function that this one defines."""
    function = owner_of(function)

    def update() -> None:
        if _edits_of(function):
            _sources.setdefault(function, source)
        else:
            _sources.pop(function, None)
        _install(function, source)

    offer_helpers(is_pinned, execution.strict_block, execution.overriding_casts, execution.narrowed, execution.evaluate)
    for mark in marks:
        assert mark.place is not None
        at_place = _marks_at.setdefault((source.code.co_filename, mark.place), [])
        at_place.append(mark)
        undo.callback(at_place.remove, mark)
    mark_registry.add_to_function(function, marks, undo, on_change=update)
    undo.enter_context(watching_torchscript)


def _edits_of(function: FunctionType) -> frozenset[Edit]:
    marks = mark_registry.on_function(function).statement_marks
    return frozenset(Edit(mark.place, mark.strength, mark.spared_calls) for mark in marks if mark.place)


def _install(function: FunctionType, source: Source) -> None:
    """Give a function the code that has exactly its marks, and update the closures that its old code made."""
    original = original_code(function)
    edits = _edits_of(function)
    # A closure also has the marks of the function that made it.
    makers = [outer for outer in _sources if outer is not function and _defines(outer, original)]
    if edits:
        new = _version(original, source, edits.union(*map(_edits_of, makers)))
    elif makers:
        new = counterpart(original, body_of(makers[-1]).__code__) or original
    else:
        new = original
    body = body_of(function)
    old = body.__code__
    body.__code__ = new
    if new is not old:
        _update_closures(old, new)


def _defines(outer: FunctionType, code: CodeType) -> bool:
    return any(inner is code for inner in inner_codes(original_code(outer)))


def _update_closures(old: CodeType, new: CodeType) -> None:
    """Give the closures that ``old`` has made their code from ``new``, or they would keep the old marks for ever."""
    stale = [code for code in inner_codes(old) if is_recompiled(code)]
    if not stale:
        return
    for closure in gc.get_referrers(*stale):
        if type(closure) is FunctionType and owner_of(closure) not in _sources:
            closure.__code__ = counterpart(closure.__code__, new) or closure.__code__


def _version(original: CodeType, source: Source, edits: frozenset[Edit]) -> CodeType:
    """Return the code for ``original`` with these edits, compiling it on first use."""
    if known := _versions.get((id(original), edits)):
        return known
    compiled = source.compile(edits)
    for code in codes_in(compiled):
        is_named = not code.co_name.startswith("<")  # One line can hold several lambdas or comprehensions.
        if is_named and (own := counterpart(code, original)):
            remember_recompiled(code, own)  # This keeps `own` alive, so its id is not reused.
            _versions.setdefault((id(own), edits), code)
    return compiled
