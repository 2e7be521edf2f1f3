"""Reads from a function's bytecode which names it uses. This is done once a replay has really entered the function."""

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_COMPUTED_ACCESS = {"getattr", "setattr", "delattr", "vars", "globals", "attrgetter"}
_COMPUTED_ACCESS |= {"__dict__", "__getattribute__", "__setattr__"}
_IN_PLACE = {"+=", "-=", "*=", "|=", "&=", "^="}
_STORES = {f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "DEREF")}


class NameUsage(NamedTuple):
    """What one function's own code mentions."""

    names: frozenset[str]
    """Its globals and attributes, its strings, and its own name."""
    imports: tuple[str, ...]
    """The modules that it imports inside its body."""
    stored: frozenset[str]
    """The globals, closure variables and attributes that it may assign."""
    computes_names: bool
    """Whether it may use attributes that it does not spell out."""
    augmented: frozenset[str]
    """The attributes and variables, local ones too, to which it applies an operator such as ``+=``."""
    resizes_items: bool
    """Whether it may resize a list that it does not name, as ``table[key] += items`` and ``del items[0]`` do."""


@lru_cache(maxsize=8192)
def usage_of(code: CodeType) -> NameUsage:
    instructions = list(dis.get_instructions(code))
    constants = [item for value in code.co_consts for item in (value if type(value) is tuple else (value,))]
    strings = {value for value in constants if type(value) is str and value.isidentifier()}
    stored = {instruction.argval for instruction in instructions if instruction.opname in _STORES}
    targets = _in_place_targets(instructions)
    return NameUsage(
        names=frozenset((*code.co_names, *strings, code.co_name)),
        imports=tuple(one.argval for one in instructions if one.opname == "IMPORT_NAME"),
        stored=frozenset(stored | strings),
        computes_names=not _COMPUTED_ACCESS.isdisjoint(code.co_names),
        augmented=frozenset(target for target in targets if target is not None),
        resizes_items=None in targets or any(one.opname in ("DELETE_SUBSCR", "STORE_SLICE") for one in instructions),
    )


def _in_place_targets(instructions: list[dis.Instruction]) -> set[str | None]:
    """Return the names that get the result of an operator such as ``+=``. None stands for an item of a container."""
    targets: set[str | None] = set()
    awaits_store = False
    for previous, instruction in pairwise(instructions):
        is_operator = instruction.opname == "BINARY_OP" and instruction.argrepr in _IN_PLACE
        if is_operator or instruction.opname.startswith("INPLACE_"):
            awaits_store = not _is_number(previous)
        elif awaits_store and instruction.opname.startswith("STORE_"):
            # From Python 3.13, one instruction may store a variable and load another.
            targets.add(instruction.argval[0] if type(instruction.argval) is tuple else instruction.argval)
            awaits_store = False
    return targets


def _is_number(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(instruction.argval) in (int, float)
