"""Chooses the pins for the lines and scopes at fault. Each choice is tried in a replay."""

import inspect
import linecache
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .._recording.playback import Playback
from .._replay.replayer import Replayer
from .._report.records import Pin
from .._strict import spared_calls
from .pinner import line_pin
from .recorded_pins import statement_lines
from .scopes import SAME_SHARE, Profile, Scope, function_culprit, keys_of
from .stacks import Key, Line, is_line
from .trials import Fix, Trials

_MOST_LATER_LINES = 4
_MOST_CALLS = 12
# A pin casts its result back to 16 bits only if the errors stay within this share of their goals, as other batches
# may need the precision more.
_SHARE_OF_GOAL = 0.2


class FixSearch:
    """The search for the narrowest pins that cure a step. It aims to keep each error under its level in ``goals``."""

    def __init__(self, trials: Trials, profile: Profile, replayer: Replayer, goals: Mapping[str, float]) -> None:
        self._trials = trials
        self._profile = profile
        self._replayer = replayer
        self._goals = goals
        self._lines: dict[tuple[str, int], Line] = {}
        """The line for which each statement was pinned, by the pin's file and line."""

    def pins_on(self, lines: Sequence[Line], scopes: Sequence[Scope], marks_cure: bool) -> list[list[Pin]]:
        """Return two lists of pins: on the user's nearest lines, and on the lines at fault themselves.

        A list is empty if one of its lines cannot be pinned, or if marks on the scopes cure and the list costs more.
        """
        profile = self._profile
        # One of torch's layers has no line of its own. It is pinned whole, and so for its other callers too.
        layers = [scope for scope in scopes if scope.is_torch_layer]
        lines = [line for line in lines if line not in profile.lines_in(layers)]
        most_work = min(profile.work_in(lines), profile.work_in(keys_of(scopes))) + profile.negligible_work
        choices = []
        for chosen in (profile.callers(lines, only_users=True), lines):
            pins = [self._pin_of(line) for line in chosen]
            is_fit = pins and all(pins) and (profile.work_in(chosen) <= most_work or not marks_cure)
            whole = (Pin(layer.culprit) for layer in layers)
            choices.append(list(dict.fromkeys(filter(None, (*pins, *whole)))) if is_fit else [])
        return choices

    def _pin_of(self, line: Line) -> Pin | None:
        if (function := self._profile.functions.get(line.function)) is None:
            return None
        culprit = function_culprit(function)
        self._trials.pinner.know(culprit, function)
        pin = line_pin(culprit, function, line.number)
        if pin is None and self.is_in_running_loop(Pin(culprit)):
            # The top level of a script has no source as a function, but a recording can still try its lines.
            own_lines = statement_lines(culprit.file, line.number)
            text = "".join(linecache.getline(culprit.file, number) for number in own_lines)
            pin = Pin(culprit, text.strip(), line=own_lines.start)
        if pin:
            self._lines[pin.scope.file, pin.line] = line
        return pin

    def is_in_running_loop(self, pin: Pin) -> bool:
        """Return whether a pin is in the function that runs the training loop, whose running code cannot change."""
        playback = self._replayer.step.call.function
        if not (isinstance(playback, Playback) and playback.is_still_running):
            return False
        code = inspect.unwrap(playback).__code__
        return (pin.scope.file, pin.scope.line) == (code.co_filename, code.co_firstlineno)

    def weakest(self, pins: list[Pin], has_cast: bool) -> Fix | None:
        """Try the pins at each strength, from plain ``strict_fp32`` upwards, and return the first fix that cures.

        ``has_cast`` skips the plain strength, which does not undo casts.
        """
        if not pins:
            return None
        attempts = [] if has_cast else [pins]
        if self._replayer.half:
            overriding = [replace(pin, overrides_casts=True) for pin in pins]
            attempts.append(overriding)
            attempts.append([replace(pin, narrows=_is_last(pin, pins)) for pin in overriding])
            attempts.append([replace(pin, narrows=True) for pin in overriding])
        for attempt in dict.fromkeys(map(tuple, attempts)):
            if fix := self._trials.fix(list(attempt)):
                return self._sparing_calls(fix)
        return None

    def _sparing_calls(self, fix: Fix) -> Fix:
        """Take each call out of the pinned statements that does real work and is not at fault."""
        levels = self._levels(fix, share_of_goal=1)
        for index, pin in enumerate(fix.pins):
            if not pin.statement or self._profile.work_in(self._keys_of(pin)) <= self._profile.negligible_work:
                continue
            spared: list[str] = []
            for call in spared_calls.spellings_in(pin.statement)[:_MOST_CALLS]:
                if any(call in outer for outer in spared):
                    continue
                tried = self._trials.fix(
                    _with(fix, index, replace(pin, spared_calls="\n".join([*spared, call]))), levels
                )
                if tried and (tried.fast_share or 0) > (fix.fast_share or 0) + SAME_SHARE:
                    fix = tried
                    spared.append(call)
        return fix

    def is_better(self, fix: Fix, other: Fix) -> bool:
        """Return whether only ``fix`` meets the goals, and it keeps as much work fast."""

        def meets_goals(one: Fix) -> bool:
            return all(one.remaining[name] <= goal for name, goal in self._goals.items())

        is_as_fast = (fix.fast_share or 0) >= (other.fast_share or 0) - SAME_SHARE
        return is_as_fast and meets_goals(fix) and not meets_goals(other)

    def keeping_types(self, fix: Fix) -> Fix:
        """Have the last pin of each function give 16 bits where its code did, unless the wider type is what cures."""
        levels = self._levels(fix, _SHARE_OF_GOAL)
        for index, pin in enumerate(fix.pins):
            if _is_last(pin, fix.pins) and not pin.narrows and self._profile.gives_half(self._keys_of(pin)):
                narrowing = replace(pin, overrides_casts=True, narrows=True)
                fix = self._trials.fix(_with(fix, index, narrowing), levels) or fix
        return fix

    def _levels(self, fix: Fix, share_of_goal: float) -> dict[str, float]:
        """Return the errors up to which a variant of a fix is as good as the fix."""
        return {name: max(share_of_goal * goal, 1.5 * fix.remaining[name]) for name, goal in self._goals.items()}

    def _keys_of(self, pin: Pin) -> list[Key]:
        if pin.statement:
            return [self._lines[pin.scope.file, pin.line]]
        return self._profile.keys_named(pin.scope)

    def narrowing_later(self, lines: list[Line]) -> Fix | None:
        """Try pinning the next few lines too, with the last one casting its result back to 16 bits.

        This cures a step in which the code after the lines at fault accepts only 16 bits.
        """
        profile = self._profile
        if not (lines and self._replayer.half):
            return None
        last = lines[-1]
        in_function = (line for line in profile.sizes() if is_line(line) and line.function == last.function)
        later = sorted(line for line in in_function if line.number > last.number)
        for count in range(1, min(len(later), _MOST_LATER_LINES) + 1):
            chosen = [*lines, *later[:count]]
            *pins, final = [pin and replace(pin, overrides_casts=True) for pin in map(self._pin_of, chosen)]
            if final is None or profile.work_in(chosen) > profile.work_in(lines) + profile.negligible_work:
                break
            if fix := self._trials.fix([*dict.fromkeys(filter(None, pins)), replace(final, narrows=True)]):
                return fix
        return None


def _is_last(pin: Pin, pins: Sequence[Pin]) -> bool:
    """Return whether no other pin comes after this one in its function."""
    return all(other.line <= pin.line for other in pins if other.scope == pin.scope)


def _with(fix: Fix, index: int, pin: Pin) -> list[Pin]:
    """Return the pins of a fix, with another one at ``index``."""
    return [*fix.pins[:index], pin, *fix.pins[index + 1 :]]
