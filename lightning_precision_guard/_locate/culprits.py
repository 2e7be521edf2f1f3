"""Runs the search on a confirmed divergence: first the scopes, then the lines in them, the reason, and the fix."""

import inspect
import linecache
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._recording.playback import Playback
from .._replay.replayer import ReplayHooks
from .._replay.variants import AS_TRAINED, STRICT
from .._report.records import Culprit, Pin, Site
from .._utils.distributed import Aborted
from .._utils.errors import describe_error, log
from .._utils.user_code import Function, is_installed
from .bisection import Bisection, ScopeSearch
from .pinner import line_pin
from .reasons import explain, operation_name
from .recorded_pins import statement_lines
from .scopes import Profile, Scope, function_culprit, keys_of
from .stacks import Key, Line, is_line, lines_of
from .trials import Fix, Measured, Trials

# Two fixes whose shares of the step's work are this close are equally cheap, and the one that is easier to make wins.
_SAME_WORK = 0.02
# In a scope with at most this share of the work, lines that do little harm count too: the next batch may be worse.
_SMALL_SCOPE = 0.3
_MOST_PARENTS = 3
_MOST_LATER_LINES = 4


@dataclass
class SearchResult:
    """What is at fault, and what cures it."""

    culprits: list[Culprit] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    functions: dict[Site, str] = field(default_factory=dict)
    """The name of the function that holds each site."""
    fix: Fix | None = None
    """The narrowest pins that cure the step."""
    edit: Fix | None = None
    """The fix on the user's own lines, for a fault in a library. As a pin it would miss the calls made in inference."""
    marks: Fix | None = None
    """The result of putting ``strict_fp32`` on the culprits, if that cures the step."""
    whole_step: Fix | None = None
    """For a step that lowers precision itself, the pin that undoes all of that."""
    has_cast: bool = False
    """Whether a cast that is written in the code is at fault."""
    autocast: tuple[str, int] | None = None
    """The file and the line at which the step opens the autocast that is at fault."""
    is_whole_step: bool = False
    """Whether a culprit is the step itself."""
    spread: bool = False
    """Whether many scopes share the blame."""
    capped: bool = False
    """Whether the search among scopes ran out of replays."""
    in_full_graph: bool = False
    """Whether the fault is in code compiled with ``fullgraph=True``."""
    in_running_loop: bool = False
    """Whether the fix is in the function that runs the training loop, whose running code no pin can change."""
    replays: int = 0
    failure: str = ""
    """Why there was no search."""

    @property
    def needs_override(self) -> bool:
        """Whether the step's own casts or autocast are at fault, which no flag reaches."""
        return bool(self.has_cast or self.autocast or (self.fix and self.fix.pins[0].overrides_casts))


class CulpritSearch:
    """The search that replays parts of a step in FP32, until it finds a small part that removes the error.

    It aims to bring each error under its level in ``goals``. An error above its level in ``limits`` is not cured.
    """

    def __init__(
        self, measured: Measured, goals: dict[str, float], limits: dict[str, float], progress: Callable[[str], None]
    ) -> None:
        self._measured = measured
        self._replayer = measured.replayer
        self._goals = goals
        self._step = measured.replayer.step
        self._profile = Profile(self._step.modules)
        self._trials = Trials(measured, self._profile.stacks, limits, progress)

    def run(self, is_leader: bool) -> SearchResult:
        """Run the search. Every rank must call this, and only the result of the leading rank has meaning."""
        try:
            self._take_profile()
        except Aborted as aborted:
            return SearchResult(failure=aborted.reason)
        if not is_leader:
            self._trials.follow()
            return SearchResult()
        try:
            return self._lead()
        except Exception as error:
            log.debug("The search failed.", exc_info=error)
            return SearchResult(failure=describe_error(error))
        finally:
            self._trials.end()

    def _take_profile(self) -> None:
        """Record each operator's stack in a replay as trained, as only that replay makes all the casts.

        If the step raises there, it is replayed again in FP32, so that the profile reaches its end.
        """
        ranks = self._replayer.ranks
        hooks = ReplayHooks(self._profile.observe)
        with ranks.sync_errors():
            reference = self._measured.reference()
        try:
            with ranks.sync_errors():
                self._replayer.run(AS_TRAINED, reference, hooks)
        except Aborted:
            with ranks.sync_errors():
                self._replayer.run(STRICT, reference, hooks)

    def _lead(self) -> SearchResult:
        """Search on the leading rank. If the step lowers precision itself, also try a pin on the whole of it."""
        trials = self._trials
        profile = self._profile
        scopes = profile.scopes(self._step.call.function)
        for scope in scopes:
            if scope.module is None and scope.defined_by:
                trials.pinner.know(scope.culprit, scope.defined_by)
        result = SearchResult()
        if scopes and trials.are_under(trials.limits, keys_of(scopes)) is not False:
            best = trials.errors(keys_of(scopes))
            self._goals = {
                name: min(max(goal, 1.5 * best.get(name, 0)), trials.limits[name]) for name, goal in self._goals.items()
            }
            result = self._search(scopes)
        if self._replayer.lowers_itself or result.needs_override:
            outermost = {stack[-1] for stack in profile.operations}
            whole = [Pin(scope.culprit, overrides_casts=True) for scope in scopes if scope.keys <= outermost]
            result.whole_step = trials.fix(whole)
        in_running_loop = result.fix is not None and any(map(self._is_in_running_loop, result.fix.pins))
        return replace(result, in_running_loop=in_running_loop, replays=trials.replays)

    def _is_in_running_loop(self, pin: Pin) -> bool:
        playback = self._step.call.function
        if not (isinstance(playback, Playback) and playback.is_still_running):
            return False
        code = inspect.unwrap(playback).__code__
        return (pin.scope.file, pin.scope.line) == (code.co_filename, code.co_firstlineno)

    def _search(self, scopes: list[Scope]) -> SearchResult:
        """Find the scopes at fault, the lines in them, and the narrowest pins that cure the step."""
        trials = self._trials
        profile = self._profile
        search = ScopeSearch(scopes, profile, Bisection(lambda chosen: trials.are_under(self._goals, keys_of(chosen))))
        found = search.run()
        is_narrow = not (search.spread or search.capped)
        lines = self._find_lines(found) if is_narrow else []
        if lines:
            deeper = self._rounding_lines(lines)
            found = self._enclosing(deeper or lines, [] if deeper else found, scopes) or found
            lines = deeper or lines
        if not lines and any(map(self._is_whole_step, found)):  # Naming the whole step would not help the user.
            return SearchResult(spread=search.spread or len(profile.operations) > 1, capped=search.capped)
        result = SearchResult(spread=search.spread, capped=search.capped)
        result.is_whole_step = any(map(self._is_whole_step, found))
        keys = lines or keys_of(found)
        result.in_full_graph = not profile.stacks.in_full_graph.isdisjoint(keys)
        self._find_casts(keys, result)
        if found and not result.is_whole_step:
            result.marks = trials.fix([Pin(scope.culprit) for scope in found])
        own, at_fault = self._choices(lines, found, bool(result.marks))
        result.edit = self._first_fix(own, result.has_cast)
        if at_fault != own:
            result.fix = self._first_fix(at_fault, result.has_cast)
        result.fix = result.fix or result.edit
        if not result.fix and profile.work_in(keys_of(found)) > profile.work_in(lines) + self._same_work:
            result.fix = self._narrowing_later(lines)
        result.fix = result.fix or result.marks
        if not (result.fix or search.capped):
            found, result.fix = self._fix_with_larger_scopes(found, search)
            result.marks = result.fix if result.fix and not result.fix.pins[0].overrides_casts else None
        result.culprits = [replace(scope.culprit, source=scope.source) for scope in found]
        if found and is_narrow:
            self._add_sites(lines or self._callers(keys_of(found)), keys, result)
        return result

    @property
    def _same_work(self) -> float:
        return _SAME_WORK * self._profile.total_work

    def _is_whole_step(self, scope: Scope) -> bool:
        """Return whether a scope is a step's own function, such as ``training_step``, which is not worth naming.

        A function that the user chose to watch or to audit is worth naming, so it does not count.
        """
        call = self._step.call
        function = inspect.unwrap(getattr(call.function, "__func__", call.function))
        return scope.defined_by is function and call.compares in ("loss", "logs")

    def _lines_of(self, scopes: Sequence[Scope]) -> set[Line]:
        """Return the lines inside these scopes, and for one of torch's layers or functions the line that calls it."""
        keys = keys_of(scopes)
        lines = set[Line]()
        for stack in self._profile.stacks_in(keys):
            last = max(place for place, key in enumerate(stack) if key in keys)
            lines.update(lines_of(stack[:last]) or lines_of(stack)[:1])
        return lines

    def _find_lines(self, scopes: Sequence[Scope]) -> list[Line]:
        """Return the fewest and cheapest lines that cure the step, in the order in which they run."""
        profile = self._profile
        inside = self._lines_of(scopes)
        if not all(map(lines_of, profile.stacks_in(keys_of(scopes)))):
            return []
        # A layer may cure only because its float32 result makes a cheaper line after it float32 too.
        sizes = profile.sizes()
        work = profile.work_in(keys_of(scopes))
        rounding = {line for stack in (*profile.rounders, *profile.casts) for line in lines_of(stack)}
        candidates = [key for key in sizes if key in inside or (key in rounding and sizes[key].work < work)]
        # For the same reason, of lines that cure equally cheaply, the last to run is where the harm is done.
        start = {key: place for place, stack in reversed(list(enumerate(profile.operations))) for key in stack}
        candidates.sort(
            key=lambda line: (sizes[line].work, line not in inside, -start[line], sizes[line].negated_depth)
        )
        goals = self._goals
        if work <= _SMALL_SCOPE * profile.total_work:
            best = self._trials.errors(keys_of(scopes))
            goals = {name: min(goal, max(goal / 5, 2 * best.get(name, goal))) for name, goal in goals.items()}
        found = Bisection[Any](lambda chosen: self._trials.are_under(goals, chosen)).smallest_set(candidates)
        return [line for line in sizes if line in found and is_line(line)]

    def _rounding_lines(self, lines: list[Line]) -> list[Line]:
        """Replace a library's lines that only pass a call on with the lines that round.

        The library may reach those by other calls at the next step, and in inference. The result is empty unless the
        new lines differ from the old, and cure at little more cost.
        """
        profile = self._profile
        candidates = list[Line]()
        for line in lines:
            rounding = [stack for stack in profile.stacks_in([line]) if stack in profile.rounders]
            inner = [lines_of(stack)[0] for stack in rounding] if is_installed(line.function.file) else []
            candidates += inner or [line]
        candidates = sorted(dict.fromkeys(candidates), key=lambda line: profile.work_in([line]))
        is_cheap = profile.work_in(candidates) <= profile.work_in(lines) + _SMALL_SCOPE * profile.total_work
        if set(candidates) == set(lines) or not (is_cheap and self._trials.are_under(self._goals, candidates)):
            return []
        found = Bisection[Any](lambda chosen: self._trials.are_under(self._goals, chosen)).smallest_set(candidates)
        return [line for line in profile.sizes() if line in found and is_line(line)]

    def _enclosing(self, lines: list[Line], found: list[Scope], scopes: list[Scope]) -> list[Scope]:
        """Return the scopes in ``found`` that hold any of the lines, and the smallest scope around each other line."""
        kept = [scope for scope in found if not self._lines_of([scope]).isdisjoint(lines)]
        for line in lines:
            if line not in self._lines_of(kept):
                outer_parts = [set(stack[stack.index(line) :]) for stack in self._profile.stacks_in([line])]
                around = set.intersection(*outer_parts)
                kept += [scope for scope in scopes if scope.keys <= around][:1]
        return kept

    def _callers(self, keys: Sequence[Key] | frozenset[Key], only_users: bool = False) -> list[Line]:
        """Return the nearest lines at or around these keys. ``only_users`` skips the lines of libraries."""
        found: list[Line] = []
        for stack in self._profile.stacks_in(keys):
            first = min(place for place, key in enumerate(stack) if key in keys)
            lines = lines_of(stack[first:])
            if only_users:
                lines = [line for line in lines if not is_installed(line.function.file)]
            found += lines[:1]
        return list(dict.fromkeys(found))

    def _find_casts(self, keys: Sequence[Key] | frozenset[Key], result: SearchResult) -> None:
        """Record in ``result`` whether the casts inside ``keys`` come from the step's own autocast or its code."""
        opened = self._replayer.adjustments.half_use.autocasts
        casts = self._profile.casts
        stacks = [stack for stack in self._profile.stacks_in(keys) if stack in casts]
        lines = (line for stack in stacks for line in lines_of(stack))
        openers = (line.function for line in lines if line.number >= opened.get(line.function, math.inf))
        if function := next(openers, None):
            result.autocast = function.file, opened[function]
        result.has_cast = bool(stacks) and not (result.autocast or None in opened)

    def _choices(self, lines: list[Line], scopes: list[Scope], marks_cure: bool) -> list[list[Pin]]:
        """Return two lists of pins: on the user's nearest lines, and on the lines at fault themselves.

        A list is empty if one of its lines cannot be pinned, or if marks on the scopes cure and the list costs more.
        """
        # One of torch's layers has no line of its own. It is pinned whole, and so for its other callers too.
        layers = [scope for scope in scopes if scope.module is not None and scope.defined_by is None]
        lines = [line for line in lines if line not in self._lines_of(layers)]
        work = self._profile.work_in
        most = min(work(lines), work(keys_of(scopes))) + self._same_work
        choices = []
        for chosen in (self._callers(lines, only_users=True), lines):
            pins = [self._pin_of(line) for line in chosen]
            is_fit = pins and all(pins) and (work(chosen) <= most or not marks_cure)
            whole = (Pin(layer.culprit) for layer in layers)
            choices.append(list(dict.fromkeys(filter(None, (*pins, *whole)))) if is_fit else [])
        return choices

    def _pin_of(self, line: Line) -> Pin | None:
        if (function := self._profile.functions.get(line.function)) is None:
            return None
        culprit = function_culprit(function)
        self._trials.pinner.know(culprit, function)
        pin = line_pin(culprit, function, line.number)
        if pin is None and self._is_in_running_loop(Pin(culprit)):
            # The top level of a script has no source as a function, but a recording can still try its lines.
            first_line = statement_lines(culprit.file, line.number).start
            return Pin(culprit, linecache.getline(culprit.file, first_line).strip(), line=first_line)
        return pin

    def _first_fix(self, pins: list[Pin], has_cast: bool) -> Fix | None:
        """Try the pins at each strength, from plain ``strict_fp32`` upwards, and return the first fix that cures.

        ``has_cast`` skips the plain strength, which does not undo casts.
        """
        if not pins:
            return None
        strengths = [] if has_cast else [(False, False)]
        if self._replayer.half:
            strengths += [(True, False), (True, True)]
        for overrides, narrows in strengths:
            if fix := self._trials.fix([replace(pin, overrides_casts=overrides, narrows=narrows) for pin in pins]):
                return fix
        return None

    def _narrowing_later(self, lines: list[Line]) -> Fix | None:
        """Try pinning the next few lines too, with the last one casting its result back to 16 bits.

        This cures a step in which the code after the lines at fault accepts only 16 bits.
        """
        if not (lines and self._replayer.half):
            return None
        last = lines[-1]
        later = [
            line
            for line in self._profile.sizes()
            if is_line(line) and line.function == last.function and line.number > last.number
        ]
        for count in range(1, min(len(later), _MOST_LATER_LINES) + 1):
            chosen = [*lines, *sorted(later)[:count]]
            *pins, final = [pin and replace(pin, overrides_casts=True) for pin in map(self._pin_of, chosen)]
            if final is None or self._profile.work_in(chosen) > self._profile.work_in(lines) + self._same_work:
                break
            if fix := self._trials.fix([*dict.fromkeys(filter(None, pins)), replace(final, narrows=True)]):
                return fix
        return None

    def _fix_with_larger_scopes(self, found: list[Scope], search: ScopeSearch) -> tuple[list[Scope], Fix | None]:
        """Try pins on these scopes, then on larger ones around them. Return the first that cure, with the fix."""
        tried: list[Scope] = []
        while found and len(tried) <= _MOST_PARENTS and not any(map(self._is_whole_step, found)):
            if fix := self._first_fix([Pin(scope.culprit) for scope in found], has_cast=not tried):
                return found, fix
            tried += found
            parent = search.parent(found, but=tried)
            found = [parent] if parent else []
        return [], None

    def _add_sites(self, lines: list[Line], keys: Sequence[Key] | frozenset[Key], result: SearchResult) -> None:
        """Add to ``result`` a site for each line that rounds, with the reason, and for the lines that call it."""
        profile = self._profile
        calls = list[Line]()
        operations = dict[Line, str]()
        for line in lines:
            stacks = sorted(profile.stacks_in([line]), key=lambda stack: -profile.work[stack])
            rounding = [stack for stack in stacks if stack in profile.rounders]
            # A library's line may only pass the call on to the one that rounds.
            inner = lines_of(rounding[0])[0] if rounding and is_installed(line.function.file) else line
            calls += [*self._callers([line], only_users=True)[:1], line]
            is_cast = result.has_cast and not profile.casts.isdisjoint(stacks)
            operations[inner] = "cast" if is_cast or not rounding else operation_name(profile.rounders[rounding[0]])
        reason = explain(self._trials, profile.stacks, frozenset(keys), self._replayer.half, list(operations))
        sites = {line: _site(line, "call", "") for line in calls if line not in operations}
        sites |= {line: _site(line, name, reason.replace("{operation}", name)) for line, name in operations.items()}
        result.sites = list(sites.values())
        result.functions = {site: self._name_of(line.function) for line, site in sites.items()}

    def _name_of(self, function: Function) -> str:
        """Return a function's name. A comprehension gets the name of the function that holds it."""
        holder = self._profile.functions.get(function)
        return holder.__name__ if holder and function.name.startswith("<") else function.name


def _site(line: Line, operation: str, reason: str) -> Site:
    file = line.function.file
    return Site(file, line.number, linecache.getline(file, line.number).strip(), operation, reason)
