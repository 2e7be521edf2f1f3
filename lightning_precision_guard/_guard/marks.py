"""Keeps the marks of the options, and the pins, in force for one run."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext, suppress

from torch import nn

from .._locate.pinner import Pinner, describe_lost
from .._options import Options
from .._report.records import Pin, portable
from .._strict import strict_state
from .._strict.functions import mark_function
from .._strict.mixed_writes import mixed_writes
from .._strict.module_names import check_patterns, named_modules
from .._strict.pin_start import PinStart
from .._utils.patching import assign_shared
from .context import RunContext
from .state import new_pins


def mark_early(options: Options, modules: Sequence[nn.Module], undo: ExitStack) -> None:
    """Apply those of the options' marks and pins that match a model which may not be whole yet."""
    pinner = Pinner(list(modules))
    _mark_by_name(options, pinner, undo, has_all_modules=False)
    for pin in pinner.own_among(options.pins):
        pinner.pin(pin, undo)


def _mark_by_name(options: Options, pinner: Pinner, undo: ExitStack, has_all_modules: bool) -> None:
    """Apply ``strict_modules`` and ``strict_functions``. Until all modules are there, a function may be absent."""
    for pattern in options.strict_modules:
        pinner.mark_modules(pattern, undo)
    for path in options.strict_functions:
        with nullcontext() if has_all_modules else suppress(ValueError):
            mark_function(pinner.resolve(path), undo)


class RunMarks:
    """The marks and pins of a run. They last until ``undo`` closes."""

    def __init__(self, context: RunContext, undo: ExitStack) -> None:
        self._settings = context.settings
        self._framework = context.framework
        self._state = context.state
        self._writer = context.writer
        self._messenger = context.messenger
        self._undo = undo.enter_context(ExitStack())
        self.recent_starts: list[tuple[int, PinStart]] = []
        """The starts of the latest cures, each with its step. A graph that is older may still await its backward."""

    def apply(self, has_all_modules: bool) -> None:
        """Apply the strict options, the given pins and the saved pins.

        Raises:
            ValueError: If the framework has all of its modules, and a name or a given pin matches nothing.
        """
        options = self._settings.options
        pinner = self._pinner()
        if has_all_modules:
            roots = self._framework.modules
            modules = {name: module for root in roots for name, module in named_modules(root).items()}
            check_patterns(options.strict_modules, modules)
        _mark_by_name(options, pinner, self._undo, has_all_modules)
        given = pinner.own_among(options.pins)
        self._save(given)
        if self._state.fell_back:
            self._allow_mixed_writes()
        lost = [pin for pin in self._state.pins if not pinner.pin(pin, self._undo)]
        if has_all_modules:
            self._report_lost_pins(lost, given)

    def _report_lost_pins(self, lost: list[Pin], given: list[Pin]) -> None:
        """Raise for a lost pin that the user has asked for, and warn of any other."""
        required = given
        if self._settings.allows_absent_modules:
            required = [pin for pin in given if pin.scope.kind != "module"]
        if missing := [pin for pin in portable(lost) if pin in portable(required)]:
            raise ValueError(f"pins: {describe_lost(missing)}")
        for pin in lost:
            subject = "a pin" if pin in given else "a pin of the checkpoint"
            self._messenger.warn_once(f"pin {pin}", f"{subject} is left out. {describe_lost([pin])}")

    def pin(self, pins: Sequence[Pin], step: int) -> None:
        """Put pins in force, and add them to the saved state."""
        self.pin_unsaved(pins, step)
        self._save(pins)

    def pin_unsaved(self, pins: Iterable[Pin], step: int) -> None:
        """Put pins in force without adding them to the saved state."""
        pinner = self._pinner()
        start = self._start_now(step)
        for pin in pins:
            pinner.pin(pin, self._undo, start)

    def prepare_fallback(self, step: int) -> None:
        """Keep a fallback from breaking a graph that is older, or code that expects 16 bits."""
        assign_shared(self._undo, strict_state.run, "fallback_start", self._start_now(step))
        self._allow_mixed_writes()

    def _allow_mixed_writes(self) -> None:
        if self._framework.half:
            self._undo.enter_context(mixed_writes)

    def _start_now(self, step: int) -> PinStart:
        start = PinStart.now()
        self.recent_starts.append((step, start))
        return start

    def note_step(self, number: int) -> None:
        """Let the cures reach all graphs after two steps. A GAN's graph outlasts its discriminator's update."""
        while self.recent_starts and number > self.recent_starts[0][0] + 1:
            _, start = self.recent_starts.pop(0)
            start.forget_older_graphs()

    def _save(self, pins: Iterable[Pin]) -> None:
        self._state.pins += new_pins(pins, self._state.pins)
        self._writer.add_to_fix(self._state.pins)

    def _pinner(self) -> Pinner:
        return Pinner(self._framework.modules, self._framework.watched_functions)
