"""The names that a function uses. The journal asks once a replay has really entered the function."""

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_COMPUTED_ACCESS = {"getattr", "setattr", "delattr", "vars", "globals", "attrgetter"}
_COMPUTED_ACCESS |= {"__dict__", "__getattribute__", "__setattr__"}
_GROWS = {"+=", "|=", "INPLACE_ADD", "INPLACE_OR", "STORE_SLICE"}
_STORES = {f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "DEREF")}


class Usage(NamedTuple):
    """What one function's own code mentions."""

    names: frozenset[str]
    """Its globals and attributes, its strings, and its own name."""
    stored: frozenset[str]
    """The globals, closure variables and attributes that it may assign."""
    computes_names: bool
    """Whether it may use attributes that it does not spell out."""
    grows_lists: bool
    """Whether it may add to a list or a set without calling one of its methods."""


@lru_cache(maxsize=8192)
def usage_of(code: CodeType) -> Usage:
    instructions = list(dis.get_instructions(code))
    constants = [item for value in code.co_consts for item in (value if type(value) is tuple else (value,))]
    strings = {value for value in constants if type(value) is str and value.isidentifier()}
    stored = {instruction.argval for instruction in instructions if instruction.opname in _STORES}
    return Usage(
        frozenset((*code.co_names, *strings, code.co_name)),
        frozenset(stored | strings),
        not _COMPUTED_ACCESS.isdisjoint(code.co_names),
        any(one.opname in _GROWS or one.argrepr in _GROWS for one in instructions),
    )
