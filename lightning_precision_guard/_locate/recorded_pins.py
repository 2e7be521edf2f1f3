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
        lines = range(pin.line, _last_line(scope.file, pin.line) + 1)
        return lambda frame: frame.code.co_filename == scope.file and frame.line in lines
    return lambda frame: frame.code.co_filename == scope.file and frame.code.co_firstlineno == scope.line


@lru_cache(maxsize=256)
def _last_line(file: str, line: int) -> int:
    """Return the last line of the statement that starts on a line, or of its header if it has a body."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.stmt) and node.lineno == line:
            body = getattr(node, "body", None)
            return max(line, body[0].lineno - 1) if body else node.end_lineno or line
    return line
