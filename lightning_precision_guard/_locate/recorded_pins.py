"""Tries pins on a recording, whose calls are made without the code that a pin would change."""

import ast
import linecache
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from types import CodeType

from torch import nn

from .._recording.entries import CallerFrame
from .._recording.playback import PinStrength
from .._report.records import Pin
from .._strict import spared_calls
from .._strict.casts import Strength
from .._strict.module_names import matching, named_modules
from .._utils.errors import UnsafeToReplay
from .pinner import strength_of


def strength_of_pins(pins: Sequence[Pin], roots: Sequence[nn.Module]) -> PinStrength:
    """Return a function that gives the strength with which these pins would cover a recorded call."""
    if any(pin.narrows for pin in pins):
        raise UnsafeToReplay("a recording does not show which results a statement has")
    tests = [(_test_for(pin, roots), strength_of(pin)) for pin in pins]

    def strength(frames: tuple[CallerFrame, ...]) -> Strength | None:
        return max((strength for is_inside, strength in tests if any(map(is_inside, frames))), default=None)

    return strength


def _test_for(pin: Pin, roots: Sequence[nn.Module]) -> Callable[[CallerFrame], bool]:
    """Return a function that says whether a frame runs the code of a pin."""
    scope = pin.scope
    if scope.kind == "module":
        tables = [named_modules(root) for root in roots]
        pinned = {id(table[name]) for table in tables for name in matching(scope.name, table)}
        return lambda frame: id(frame.owner) in pinned
    if pin.statement:
        return _test_for_statement(pin)
    return lambda frame: frame.code.co_filename == scope.file and frame.code.co_firstlineno == scope.line


def _test_for_statement(pin: Pin) -> Callable[[CallerFrame], bool]:
    file = pin.scope.file
    lines = statement_lines(file, pin.line)
    statement = _statement_at(file, pin.line)
    calls = spared_calls.calls_in(statement) if statement else ()
    spared = [call for call in calls if ast.unparse(call) in pin.spared_calls.splitlines()]

    def is_inside(frame: CallerFrame) -> bool:
        if frame.code.co_filename != file or frame.line not in lines:
            return False
        return not any(_runs_part_of(call, frame.code, frame.instruction) for call in spared)

    return is_inside


@lru_cache(maxsize=1024)
def _runs_part_of(call: ast.Call, code: CodeType, instruction: int) -> bool:
    """Return whether an instruction belongs to a call. Python 3.10 cannot tell."""
    if not hasattr(code, "co_positions"):
        return False
    line, end_line, column, end_column = next(islice(code.co_positions(), instruction // 2, None))
    if column is None:
        return False
    starts_inside = (line, column) >= (call.lineno, call.col_offset)
    return bool(starts_inside and (end_line, end_column) <= (call.end_lineno, call.end_col_offset))


def statement_lines(file: str, line: int) -> range:
    """Return the lines of the statement that holds a line. Of a statement with a body, only the header counts."""
    statement = _statement_at(file, line)
    return _own_lines(statement) if statement else range(line, line + 1)


@lru_cache(maxsize=256)
def _statement_at(file: str, line: int) -> ast.stmt | None:
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    return next((node for node in nodes if isinstance(node, ast.stmt) and line in _own_lines(node)), None)


def _own_lines(statement: ast.stmt) -> range:
    body = getattr(statement, "body", None)
    last_line = max(statement.lineno, body[0].lineno - 1) if body else statement.end_lineno or statement.lineno
    return range(statement.lineno, last_line + 1)
