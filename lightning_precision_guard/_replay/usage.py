"""The names that a function uses. The journal asks once a replay has really entered the function."""

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_COMPUTED_ACCESS = {"getattr", "setattr", "delattr", "vars", "globals", "attrgetter"}
_COMPUTED_ACCESS |= {"__dict__", "__getattribute__", "__setattr__"}
_GROWS = {"+=", "|=", "INPLACE_ADD", "INPLACE_OR", "STORE_SLICE"}
_STORES = {f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "DEREF")}
_VARIABLES = {f"{verb}_{place}" for verb in ("LOAD", "STORE") for place in ("GLOBAL", "DEREF")}
_PART_OF_A_CALL = ("PUSH_NULL", "PRECALL", "CALL", "TO_BOOL", "COPY", "EXTENDED_ARG")
_ENDS = ("RETURN", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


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
    shadow_offsets: frozenset[int]
    """Its instructions that run only where ``in_shadow()`` is true."""
    shadow_variables: frozenset[str]
    """The globals and closure variables that it writes in a replay on purpose."""


@lru_cache(maxsize=8192)
def usage_of(code: CodeType) -> Usage:
    instructions = list(dis.get_instructions(code))
    constants = [item for value in code.co_consts for item in (value if type(value) is tuple else (value,))]
    strings = {value for value in constants if type(value) is str and value.isidentifier()}
    stored = {instruction.argval for instruction in instructions if instruction.opname in _STORES}
    offsets: set[int] = set()
    variables: set[str] = set()
    if "in_shadow" in (*code.co_names, *code.co_freevars):
        offsets, is_only_tested = _shadow_branches(instructions)
        uses = [instruction for instruction in instructions if instruction.opname in _VARIABLES]
        unguarded = {use.argval for use in uses if use.offset not in offsets and is_only_tested}
        variables = {use.argval for use in uses} - unguarded
    return Usage(
        frozenset((*code.co_names, *strings, code.co_name)),
        frozenset(stored | strings),
        not _COMPUTED_ACCESS.isdisjoint(code.co_names),
        any(one.opname in _GROWS or one.argrepr in _GROWS for one in instructions),
        frozenset(offsets),
        frozenset(variables),
    )


def _shadow_branches(instructions: list[dis.Instruction]) -> tuple[set[int], bool]:
    """The offsets that only a true ``in_shadow()`` leads to, and whether its result is used only to branch."""
    following = {one.offset: two.offset for one, two in pairwise(instructions)}
    edges = {one.offset: [following.get(one.offset)] * (not one.opname.startswith(_ENDS)) for one in instructions}
    for instruction in instructions:
        if instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
            edges[instruction.offset].append(instruction.argval)
    in_replay, is_only_tested = [], True
    for index, instruction in enumerate(instructions):
        if instruction.argval == "in_shadow" and instruction.opname in (*_VARIABLES, "LOAD_ATTR", "LOAD_METHOD"):
            user = next(later for later in instructions[index + 1 :] if not later.opname.startswith(_PART_OF_A_CALL))
            if "JUMP" in user.opname and "IF" in user.opname:
                in_replay.append(edges[user.offset].pop("TRUE" in user.opname))
            else:
                is_only_tested = False

    def reachable(pending: list[int | None]) -> set[int]:
        for offset in pending:
            pending += [target for target in edges.get(offset, ()) if target not in pending]  # type: ignore[arg-type]
        return {offset for offset in pending if offset is not None}

    return reachable(in_replay) - reachable([instructions[0].offset]), is_only_tested
