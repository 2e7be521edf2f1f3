"""Makes single statements of a live function strict, by swapping its code for a recompiled one."""

import gc
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import NamedTuple

from . import scripting
from .casts import Strength
from .functions import body_of, owner_of
from .rewrite import Place, Source, codes_in, counterpart

Edit = tuple[Place, Strength]


class _Version(NamedTuple):
    """A code object that was compiled from the source of the user's code, ``original``, with ``edits`` applied."""

    code: CodeType
    original: CodeType
    edits: frozenset[Edit]


_versions: dict[int, _Version] = {}
"""Every version, by the id of its code. They are reused, so that a compiler recognises pins that it has seen."""
_marked: dict[FunctionType, tuple[Source, Counter[Edit]]] = {}


def original_code(function: FunctionType) -> CodeType:
    """Return the code that the user wrote, whatever marks and pins the function has now."""
    code = body_of(function).__code__
    return _versions[id(code)].original if id(code) in _versions else code


def source_of(function: FunctionType) -> Source | None:
    function = owner_of(function)
    return _marked[function][0] if function in _marked else Source.of(original_code(function))


def pinned_lines(function: FunctionType) -> list[int]:
    return sorted({line for (line, _), _ in +_marked[function][1]}) if function in _marked else []


def mark_statements(function: FunctionType, source: Source, edits: Iterable[Edit], undo: ExitStack) -> None:
    """Make statements strict until ``undo`` closes. They may be those of a function that this one defines."""
    function = owner_of(function)
    added = Counter(edits)
    _, counts = _marked.setdefault(function, (source, Counter()))

    def take_back() -> None:
        counts.subtract(added)
        if not +counts:
            _marked.pop(function, None)
        _install(function, source, frozenset(+counts))

    counts.update(added)
    undo.callback(take_back)
    undo.enter_context(scripting.watching)
    _install(function, source, frozenset(+counts))


def _install(function: FunctionType, source: Source, edits: frozenset[Edit]) -> None:
    """Give a function the code that has exactly these edits, and update the closures that its old code made."""
    body = body_of(function)
    original = original_code(function)
    old = body.__code__
    unedited = original
    for outer, (_, counts) in _marked.items():  # A closure also has the pins of the function that made it.
        if outer is not function and any(code is original for code in list(codes_in(original_code(outer)))[1:]):
            unedited = counterpart(original, body_of(outer).__code__) or original
            edits = edits and edits.union(+counts)
    body.__code__ = new = _version(original, source, edits) if edits else unedited
    # A closure that the function made while it was pinned would keep those pins for ever.
    stale = [code for code in list(codes_in(old))[1:] if id(code) in _versions and new is not old]
    for closure in gc.get_referrers(*stale) if stale else ():
        if type(closure) is FunctionType and owner_of(closure) not in _marked:
            closure.__code__ = counterpart(closure.__code__, new) or closure.__code__


def _version(original: CodeType, source: Source, edits: frozenset[Edit]) -> CodeType:
    """Return the code for ``original`` with these edits, compiling it on first use."""
    for version in _versions.values():
        if version.original is original and version.edits == edits:
            return version.code
    compiled = source.compile(dict(sorted(edits)))  # Of two strengths at one place, the greater comes last.
    for code in codes_in(compiled):
        if not code.co_name.startswith("<") and (own := counterpart(code, original)):
            _versions[id(code)] = _Version(code, own, edits)
    return compiled
