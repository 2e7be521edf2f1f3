"""Makes single statements of a live function strict, by swapping its code for a recompiled one."""

import gc
from collections.abc import Iterable
from contextlib import ExitStack
from types import CodeType, FunctionType

from . import mark_registry
from .casts import Strength
from .code_swaps import (
    body_of,
    codes_in,
    counterpart,
    inner_codes,
    is_recompiled,
    original_code,
    owner_of,
    remember_recompiled,
)
from .functions import watching_torchscript
from .mark_registry import Mark, Place
from .rewrite import Source

Edit = tuple[Place, Strength]
"""A statement to make strict, and how strict."""

_sources: dict[FunctionType, Source] = {}
"""The source of each function that has marked statements. It is kept, as the file may change during a run."""
_versions: dict[tuple[int, frozenset[Edit]], CodeType] = {}
"""Recompiled code, by the id of its original and its edits. With reuse, a compiler recognises pins that it has seen."""


def source_of(function: FunctionType) -> Source | None:
    """Return the source of the code that the user wrote for a function, or None if it cannot be found."""
    function = owner_of(function)
    return _sources.get(function) or Source.of(original_code(function))


def mark_statements(function: FunctionType, source: Source, edits: Iterable[Edit], undo: ExitStack) -> None:
    """Make statements strict until ``undo`` closes. They may be those of a function that this one defines."""
    function = owner_of(function)

    def update() -> None:
        if _edits_of(function):
            _sources.setdefault(function, source)
        else:
            _sources.pop(function, None)
        _install(function, source)

    mark_registry.add_to_function(
        function, [Mark(strength, place) for place, strength in edits], undo, on_change=update
    )
    undo.enter_context(watching_torchscript)


def _edits_of(function: FunctionType) -> frozenset[Edit]:
    return frozenset(mark_registry.on_function(function).statements.items())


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
    compiled = source.compile(dict(sorted(edits)))  # Of two strengths at one place, the greater comes last.
    for code in codes_in(compiled):
        is_named = not code.co_name.startswith("<")  # One line can hold several lambdas or comprehensions.
        if is_named and (own := counterpart(code, original)):
            remember_recompiled(code, own)  # This keeps `own` alive, so its id is not reused.
            _versions.setdefault((id(own), edits), code)
    return compiled
