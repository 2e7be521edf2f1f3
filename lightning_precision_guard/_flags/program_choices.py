"""Works out from a program's calls of torch's setters which switches it wants off.

A guard keeps the flags in FP32 between its steps, so such a call may change nothing that could be read back.
"""

from collections.abc import Iterable
from types import CodeType
from typing import NamedTuple


class BlockPart(NamedTuple):
    """The start or the end of a ``with`` block."""

    method: str
    """Either "__enter__" or "__exit__"."""
    manager: int
    """The id of the context manager."""


class SetterCall(NamedTuple):
    """One call of a setter by the program."""

    turns_off: dict[str, bool | None]
    """For each of "matmul" and "conv" that it writes, whether it turns TF32 off. None leaves that to torch."""
    block_part: BlockPart | None
    """Set if a context manager makes the call."""
    function: tuple[str, CodeType, int]
    """The setter's name, and the code and the frame's id of the function that calls it."""
    position: int
    """Where in that function's code the call is."""


class ProgramChoices:
    """The switches that a program keeps off, for good or inside a ``with`` block."""

    def __init__(self, turned_off: Iterable[str]) -> None:
        self.turned_off = set(turned_off)
        self._before_blocks: dict[int, set[str]] = {}
        """What was turned off before each open block, by its manager."""
        self._last_part: BlockPart | None = None
        self._to_restore: set[str] | None = None
        """While a block is ending, what was turned off before it."""
        self._last_calls: dict[str, tuple[SetterCall, bool]] = {}

    def follow(self, call: SetterCall) -> None:
        """Update ``turned_off`` for one call of a setter."""
        if call.block_part != self._last_part:
            self._begin(call.block_part)
        for switch in call.turns_off:
            if self._is_off_after(call, switch):
                self.turned_off.add(switch)
            else:
                self.turned_off.discard(switch)

    def _begin(self, part: BlockPart | None) -> None:
        """Save the choices when a block starts, and look them up when it ends. None is a write outside any block.

        This is done once for all writes of a start or an end, since the end may make more writes than the start did.
        """
        self._last_part = part
        self._to_restore = None
        if part and part.method == "__enter__":
            self._before_blocks[part.manager] = set(self.turned_off)
        elif part:
            self._to_restore = self._before_blocks.pop(part.manager, None)

    def _is_off_after(self, call: SetterCall, switch: str) -> bool:
        """Return whether the program wants a switch off after a call. The end of a block restores what it found."""
        if self._to_restore is not None:
            return switch in self._to_restore
        was_off = switch in self.turned_off
        turns_off = call.turns_off[switch]
        starts_block = call.block_part is not None and call.block_part.method == "__enter__"
        if not starts_block and (last := self._last_calls.pop(switch, None)):
            earlier, was_off_earlier = last
            # Code that saves a flag, turns it off and restores it writes back the guard's FP32, which is not a choice.
            is_second_write = earlier.function == call.function and earlier.position != call.position
            if turns_off and is_second_write:
                return was_off_earlier
        if turns_off and call.block_part is None:
            self._last_calls[switch] = (call, was_off)
        return was_off if turns_off is None else turns_off
