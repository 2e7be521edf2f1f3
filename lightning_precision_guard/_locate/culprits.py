"""Runs the search on a confirmed divergence. One rank leads, and the others replay with it in case it communicates."""

import inspect
import linecache
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

from .._records import Culprit, Pin
from .._replay.replayer import Replayer
from .._replay.variants import AS_TRAINED, STRICT, Variant
from .._utils.distributed import Aborted
from .._utils.errors import describe_error, log
from .pins import Pinner
from .scopes import Profiler, Scope
from .search import MOST_REPLAYS, Search

_SECONDS_BETWEEN_PROGRESS = 10
_MOST_SOURCE_LINES = 40


class Measured(Protocol):
    """What the search needs of a check's measurement."""

    replayer: Replayer

    def reference(self) -> object: ...

    def errors_of(self, variant: Variant) -> dict[str, float]: ...


@dataclass
class SearchResult:
    """The culprits, and what pinning them does."""

    culprits: list[Culprit] = field(default_factory=list)
    remaining: dict[str, float] = field(default_factory=dict)
    """The errors, measured with the culprits in FP32."""
    cured: bool = False
    fast_share: float | None = None
    spread: bool = False
    capped: bool = False
    in_full_graph: bool = False
    replays: int = 0
    failure: str = ""
    """Why there was no search."""


class CulpritSearch:
    """Pins sets of scopes and replays the step, until it knows a small set that removes the error.

    Each error is brought under its level in ``goals`` if that can be done. Above that in ``limits`` it is not cured.
    """

    def __init__(
        self, measured: Measured, goals: dict[str, float], limits: dict[str, float], say: Callable[[str], None]
    ) -> None:
        self._measured, self._goals, self._limits, self._say = measured, goals, limits, say
        self._step, self._ranks = measured.replayer.step, measured.replayer.ranks
        self._pinner = Pinner(self._step.modules, [self._step.function])
        self._results: dict[frozenset[Culprit], dict[str, float]] = {}
        self._said_at = time.monotonic()

    def run(self, leads: bool) -> SearchResult:
        """Call it on every rank. Only the leader's answer means anything."""
        profiler = Profiler(self._step.modules)
        try:
            with self._ranks.sync_errors():
                self._measured.reference()
                self._measured.replayer.run(STRICT, observer=profiler.observe)
        except Aborted as aborted:
            return SearchResult(failure=aborted.reason)
        if not leads:
            while (culprits := self._broadcast_trial(None)) is not None:
                self._replay(culprits)
            return SearchResult()
        try:
            return self._lead(profiler)
        except Exception as error:
            log.debug("The search failed.", exc_info=error)
            return SearchResult(failure=describe_error(error))
        finally:
            self._broadcast_trial(None)

    def _broadcast_trial(self, culprits: list[Culprit] | None) -> list[Culprit] | None:
        return next((given for given in self._ranks.all_gather("trial", culprits) if given is not None), None)

    def _replay(self, culprits: list[Culprit]) -> dict[str, float]:
        with suppress(Aborted), self._ranks.sync_errors(), ExitStack() as undo:
            for culprit in culprits:
                self._pinner.pin(Pin(culprit), undo)
            return self._measured.errors_of(AS_TRAINED)
        return {}

    def _errors(self, scopes: Sequence[Scope]) -> dict[str, float]:
        culprits = [scope.culprit for scope in scopes]
        key = frozenset(culprits)
        if key not in self._results:
            for _ in range(2):  # A passing failure must not read as "these scopes cannot be pinned".
                self._broadcast_trial(culprits)
                self._results[key] = self._replay(culprits)
                if self._results[key]:
                    break
            if time.monotonic() - self._said_at > _SECONDS_BETWEEN_PROGRESS:
                self._said_at = time.monotonic()
                self._say(f"searching for the cause, replay {len(self._results)} of at most {MOST_REPLAYS + 2}")
        return self._results[key]

    def _under(self, levels: dict[str, float], scopes: Sequence[Scope]) -> bool | None:
        errors = self._errors(scopes)
        return all(errors.get(name, math.inf) <= level for name, level in levels.items()) if errors else None

    def _lead(self, profiler: Profiler) -> SearchResult:
        # To name training_step itself would tell nothing. A function that the user chose to watch is worth naming.
        scopes = profiler.scopes(self._step.function, with_entry=self._step.compares not in ("loss", "logs"))
        for scope in scopes:
            if scope.module is None and scope.defined_by:
                self._pinner.know(scope.culprit, scope.defined_by)
        if not scopes or self._under(self._limits, scopes) is False:
            return SearchResult(replays=len(self._results))
        best = self._errors(scopes)
        goals = {
            name: min(max(goal, 1.5 * best.get(name, 0)), self._limits[name]) for name, goal in self._goals.items()
        }
        search = Search(scopes, profiler.profile, profiler.modules, lambda chosen: self._under(goals, chosen))
        found = search.run()
        cured = bool(found and self._under(self._limits, found))
        if not (cured or search.capped):
            found = []
        return SearchResult(
            culprits=[replace(scope.culprit, source=_source(scope)) for scope in found],
            remaining=self._errors(found) if found else {},
            cured=cured,
            fast_share=profiler.profile.fast_share(found),
            spread=search.spread,
            capped=search.capped,
            in_full_graph=any(scope.keys & profiler.profile.in_full_graph for scope in found),
            replays=len(self._results),
        )


def _source(scope: Scope) -> str:
    if code := getattr(scope.defined_by, "__code__", None):
        with suppress(OSError):
            return "".join(inspect.getsourcelines(code)[0][:_MOST_SOURCE_LINES])
    return linecache.getline(scope.culprit.file, scope.culprit.line)
