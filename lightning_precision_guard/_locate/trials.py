"""The replays of a search. One rank leads, and the others replay with it in case the step communicates."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from .._recording.playback import Playback
from .._replay.operators import Observer
from .._replay.replayer import Outcome, Replayer, ReplayHooks
from .._replay.variants import AS_TRAINED, Variant
from .._report.records import Pin
from .._utils.distributed import Aborted
from .._utils.patching import assign
from .pinner import Pinner
from .recorded_pins import strength_of_pins
from .scopes import Profile, WorkCount
from .stacks import Confinement, Key, Selection

_SECONDS_BETWEEN_PROGRESS = 10


class Measured(Protocol):
    """What the search needs of a check's measurement."""

    replayer: Replayer

    @property
    def errors(self) -> dict[str, float]: ...

    def reference(self) -> Outcome: ...

    def errors_of(self, variant: Variant, hooks: ReplayHooks) -> dict[str, float]: ...


@dataclass
class Fix:
    """Pins, and what a replay with them in force gave."""

    pins: list[Pin]
    remaining: dict[str, float]
    fast_share: float | None


class _Trial(NamedTuple):
    """The part of a replay that is in FP32: the operators inside or outside ``keys``, and the code under ``pins``."""

    keys: frozenset[Key] | None = None
    inverts: bool = False
    pins: Sequence[Pin] = ()
    is_confined: bool = False
    """Whether the operators outside ``keys`` round as they do in training, even if their operands are now float32."""


class Trials:
    """The replays of one step with parts of it in FP32.

    Args:
        limits: The errors up to which the step counts as cured.
        ceilings: The errors that no trial may exceed in the other values. A partial cure can undo errors that
            cancelled.
        progress: Is called with a progress message during a long search.
    """

    def __init__(
        self,
        measured: Measured,
        profile: Profile,
        limits: Mapping[str, float],
        ceilings: Mapping[str, float],
        progress: Callable[[str], None],
    ) -> None:
        self._measured = measured
        self._profile = profile
        self._ceilings = ceilings
        self.limits = limits
        self._progress = progress
        self._ranks = measured.replayer.ranks
        step = measured.replayer.step
        self.pinner = Pinner(step.modules, [step.call.function], for_replays=True)
        self._errors: dict[_Trial, dict[str, float]] = {}
        self.replays = 0
        self._progress_time = time.monotonic()

    def follow(self) -> None:
        """Run the same replays as the leading rank, until it calls :meth:`end`."""
        while (trial := self._broadcast(None)) is not None:
            self._replay(trial, None)

    def end(self) -> None:
        self._broadcast(None)

    def errors(self, keys: Iterable[Key], is_confined: bool = False) -> dict[str, float]:
        """Return the errors with the operators inside ``keys`` in FP32, or an empty dict if the step then raises."""
        trial = _Trial(frozenset(keys), is_confined=is_confined)
        if trial not in self._errors:
            # A failed replay is tried again, so that a transient failure is not blamed on these keys.
            self._errors[trial] = self._lead(trial) or self._lead(trial)
        return self._errors[trial]

    def are_under(self, levels: Mapping[str, float], keys: Iterable[Key], is_confined: bool = False) -> bool | None:
        """Return whether the errors are within ``levels`` with ``keys`` in FP32, or None if the step then raises."""
        errors = self.errors(keys, is_confined)
        return _are_under({**self._ceilings, **levels}, errors) if errors else None

    def fix(self, pins: list[Pin], levels: Mapping[str, float] = {}) -> Fix | None:
        """Replay with these pins acting as they would in the real run. Return the result if they cure the step.

        ``levels`` may ask for smaller errors than the limits do.
        """
        pins = [replace(pin, widens=bool(self._measured.replayer.half)) for pin in pins]
        work = WorkCount()
        errors = self._lead(_Trial(pins=pins), work)
        cures = errors and all(_are_under(wanted, errors) for wanted in (self.limits, self._ceilings, levels))
        return Fix(pins, errors, work.fast_share) if cures else None

    def observe(self, reduced: Iterable[Key] | None, observer: Observer) -> None:
        """Pass ``observer`` each operator of a replay in which only those inside ``reduced`` round, or all if None."""
        self._lead(_Trial(frozenset(reduced or ()), inverts=reduced is not None), observer)

    def _lead(self, trial: _Trial, observer: Observer | None = None) -> dict[str, float]:
        """Send a trial to the other ranks, replay it, and return its errors."""
        self._broadcast(trial)
        errors = self._replay(trial, observer)
        self.replays += 1
        if time.monotonic() - self._progress_time > _SECONDS_BETWEEN_PROGRESS:
            self._progress_time = time.monotonic()
            self._progress(f"searching for the cause, replay {self.replays}")
        return errors

    def _broadcast(self, trial: _Trial | None) -> _Trial | None:
        return next((given for given in self._ranks.all_gather("trial", trial) if given is not None), None)

    def _replay(self, trial: _Trial, observer: Observer | None) -> dict[str, float]:
        stacks = self._profile.stacks
        hooks = ReplayHooks(observer)
        if trial.keys is not None:
            confiner = Confinement(stacks, trial.keys, self._profile.half_roundings) if trial.is_confined else None
            hooks = ReplayHooks(observer, Selection(stacks, trial.keys, trial.inverts), confiner=confiner)
        with suppress(Aborted), self._ranks.sync_errors(), ExitStack() as undo:
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "RNN module weights")  # A trial may hand cuDNN upcast copies of them.
            # A rank that never ran this code may lack it. The leader's errors show whether its own pins hold.
            for pin in trial.pins:
                self.pinner.pin(pin, undo)
            step = self._measured.replayer.step
            if isinstance(step.call.function, Playback):
                assign(undo, step.call.function, "pin_strength", strength_of_pins(trial.pins, step.modules))
            return self._measured.errors_of(AS_TRAINED, hooks)
        return {}


def _are_under(levels: Mapping[str, float], errors: Mapping[str, float]) -> bool:
    return all(errors.get(name, math.inf) <= level for name, level in levels.items())
