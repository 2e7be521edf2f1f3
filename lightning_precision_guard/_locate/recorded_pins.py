"""Tries pins on a recording, whose calls are made without the code that a pin would change."""

import ast
import linecache
from collections.abc import Callable, Sequence
from functools import lru_cache

from torch import nn

from .._recording.entries import CallerFrame
from .._recording.playback import PinStrength
from .._report.records import Pin
from .._strict.casts import Strength
from .._strict.module_names import matching, named_modules
from .._utils.errors import UnsafeToReplay


def strength_of_pins(pins: Sequence[Pin], roots: Sequence[nn.Module]) -> PinStrength:
    """Return a function that gives the strength with which these pins would cover a recorded call."""
    if any(pin.narrows for pin in pins):
        raise UnsafeToReplay("a recording does not show which results a statement has")
    tests = [
        (_test_for(pin, roots), Strength.OVERRIDES_CASTS if pin.overrides_casts else Strength.STRICT) for pin in pins
    ]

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
        lines = statement_lines(scope.file, pin.line)
        return lambda frame: frame.code.co_filename == scope.file and frame.line in lines
    return lambda frame: frame.code.co_filename == scope.file and frame.code.co_firstlineno == scope.line


@lru_cache(maxsize=256)
def statement_lines(file: str, line: int) -> range:
    """Return the lines of the statement that holds a line. Of a statement with a body, only the header counts."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.stmt):
            body = getattr(node, "body", None)
            last_line = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
            if node.lineno <= line <= last_line:
                return range(node.lineno, last_line + 1)
    return range(line, line + 1)
