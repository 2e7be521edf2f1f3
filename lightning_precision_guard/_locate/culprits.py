"""Runs the search on a confirmed divergence: first the scopes, then the lines in them, the reason, and the fix."""

import inspect
import linecache
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._replay.replayer import ReplayHooks
from .._replay.variants import AS_TRAINED, STRICT
from .._report.records import Culprit, Pin, Site
from .._utils.distributed import Aborted
from .._utils.errors import describe_error, log
from .._utils.user_code import Function, is_installed
from .bisection import Bisection, ScopeSearch
from .fixes import FixSearch
from .reasons import explain, operation_name
from .scopes import Profile, Scope, keys_of
from .stacks import Key, Line, is_line, lines_of
from .trials import Fix, Measured, Trials

# In a scope with at most this share of the work, lines that do little harm count too: the next batch may be worse.
_SMALL_SCOPE = 0.3
_MOST_PARENTS = 3
_WORTH_A_PIN = 2  # The least factor by which a partial cure has to reduce each error.


@dataclass
class SearchResult:
    """What is at fault, and what cures it."""

    culprits: list[Culprit] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    functions: dict[Site, str] = field(default_factory=dict)
    """The name of the function that holds each site."""
    fix: Fix | None = None
    """The narrowest pins that cure the step."""
    pins: list[Pin] = field(default_factory=list)
    """The fix as it is put in force, with 16-bit results where those do no harm. Empty if no pin reaches the code."""
    edit: Fix | None = None
    """The fix on the user's own lines, for a fault in a library. As a pin it would miss the calls made in inference."""
    marks: Fix | None = None
    """The result of putting ``strict_fp32`` on the culprits, if that cures the step."""
    whole_step: Fix | None = None
    """For a step that lowers precision itself, the pin that undoes all of that."""
    has_cast: bool = False
    """Whether the code at fault makes 16-bit values itself, by a cast or a factory."""
    has_written_cast: bool = False
    """Whether a line at fault spells out a cast that the user could remove."""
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
    No fix may raise one of the other errors above its level in ``ceilings``.
    """

    def __init__(
        self,
        measured: Measured,
        goals: dict[str, float],
        limits: dict[str, float],
        ceilings: dict[str, float],
        progress: Callable[[str], None],
    ) -> None:
        self._measured = measured
        self._replayer = measured.replayer
        self._goals = goals
        self._step = measured.replayer.step
        self._profile = Profile(self._step.modules)
        self._trials = Trials(measured, self._profile, limits, ceilings, progress)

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
        if scopes and self._step.framework_casts:
            self._settle_for_part(trials.errors(keys_of(scopes)))
        if scopes and trials.are_under(trials.limits, keys_of(scopes)) is not False:
            self._goals = self._reachable_by(scopes)
            result = self._search(scopes)
        if self._replayer.lowers_itself or result.needs_override:
            outermost = {stack[-1] for stack in profile.operations}
            whole = [Pin(scope.culprit, overrides_casts=True) for scope in scopes if scope.keys <= outermost]
            result.whole_step = trials.fix(whole)
        return replace(result, replays=trials.replays)

    def _settle_for_part(self, best: dict[str, float]) -> None:
        """Raise the limits to what pins can reach, if that is most of the way. No pin undoes a framework's casts."""
        errors = self._measured.errors
        if all(_WORTH_A_PIN * best.get(name, math.inf) < errors[name] for name in self._trials.limits):
            self._trials.limits = {name: max(limit, 1.5 * best[name]) for name, limit in self._trials.limits.items()}

    def _reachable_by(self, scopes: Sequence[Scope]) -> dict[str, float]:
        """Return the goals, raised towards the limits as far as a trial of these scopes misses them."""
        best = self._trials.errors(keys_of(scopes))
        limits = self._trials.limits
        return {name: min(max(goal, 1.5 * best.get(name, 0)), limits[name]) for name, goal in self._goals.items()}

    def _needed_as_marks(self, found: list[Scope]) -> list[Scope]:
        """Leave out the scopes without which marks on the others meet the goals.

        A mark upcasts its arguments once, and so sums their gradients in float32. A trial of operators does not, and
        then seems to need the layer that gives the argument.
        """
        for scope in sorted(found, key=lambda scope: -scope.work):
            others = [other for other in found if other is not scope]
            if others and self._trials.fix([Pin(other.culprit) for other in others], self._goals):
                found = others
        return found

    def _search(self, scopes: list[Scope]) -> SearchResult:
        """Find the scopes at fault, the lines in them, and the narrowest pins that cure the step."""
        trials = self._trials
        profile = self._profile
        search = ScopeSearch(scopes, profile, Bisection(lambda chosen: trials.are_under(self._goals, keys_of(chosen))))
        found = search.run()
        is_narrow = not (search.spread or search.capped)
        goals = self._goals
        if is_narrow and self._replayer.half:
            found = self._needed_as_marks(found)
            self._goals = self._reachable_by(found)
        lines = self._find_lines(found) if is_narrow else []
        if lines:
            deeper = self._rounding_lines(lines)
            found = self._enclosing(deeper or lines, [] if deeper else found, scopes) or found
            lines, found = self._where_harm_is_done(deeper or lines, found, scopes)
        if not lines and any(map(self._is_whole_step, found)):  # Naming the whole step would not help the user.
            return SearchResult(spread=search.spread or len(profile.operations) > 1, capped=search.capped)
        result = SearchResult(spread=search.spread, capped=search.capped)
        result.is_whole_step = any(map(self._is_whole_step, found))
        keys = lines or keys_of(found)
        result.in_full_graph = not profile.stacks.in_full_graph.isdisjoint(keys)
        self._find_casts(keys, result)
        found = self._find_fixes(lines, found, search, goals, result)
        result.culprits = [replace(scope.culprit, source=scope.source) for scope in found]
        if (found or lines) and is_narrow:
            self._add_sites(lines or profile.callers(keys_of(found)), keys, result)
        return result

    def _find_fixes(
        self, lines: list[Line], found: list[Scope], search: ScopeSearch, goals: dict[str, float], result: SearchResult
    ) -> list[Scope]:
        """Add the fixes to ``result``. Return the scopes at fault, which are larger ones if only those can be cured."""
        profile = self._profile
        fixes = FixSearch(self._trials, profile, self._replayer, goals)
        if found and not result.is_whole_step:
            result.marks = self._trials.fix([Pin(scope.culprit) for scope in found])
        own, at_fault = fixes.pins_on(lines, found, bool(result.marks))
        result.edit = fixes.weakest(own, result.has_cast)
        if at_fault != own:
            result.fix = fixes.weakest(at_fault, result.has_cast)
        result.fix = result.fix or result.edit
        if result.fix and result.marks and fixes.is_better(result.marks, result.fix):
            result.fix = result.edit = None
        if not result.fix and profile.work_in(keys_of(found)) > profile.work_in(lines) + profile.negligible_work:
            result.fix = fixes.narrowing_later(lines)
        result.fix = result.fix or result.marks
        if not (result.fix or search.capped):
            found, result.fix = self._fix_with_larger_scopes(found, search, fixes)
            result.marks = result.fix if result.fix and not result.fix.pins[0].overrides_casts else None
        if result.fix and not any(map(fixes.is_in_running_loop, result.fix.pins)):
            result.pins = fixes.keeping_types(result.fix).pins
        return found

    def _is_whole_step(self, scope: Scope) -> bool:
        """Return whether a scope is a step's own function, such as ``training_step``, which is not worth naming.

        A function that the user chose to watch or to audit is worth naming, so it does not count.
        """
        call = self._step.call
        function = inspect.unwrap(getattr(call.function, "__func__", call.function))
        return scope.defined_by is function and call.compares in ("loss", "logs")

    def _find_lines(self, scopes: Sequence[Scope]) -> list[Line]:
        """Return the fewest and cheapest lines that cure the step, in the order in which they run."""
        profile = self._profile
        inside = profile.lines_in(scopes)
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
        goals = self._goals_within(scopes)
        found = Bisection[Any](lambda chosen: self._trials.are_under(goals, chosen)).smallest_set(candidates)
        return [line for line in sizes if line in found and is_line(line)]

    def _goals_within(self, scopes: Sequence[Scope]) -> dict[str, float]:
        """Return the goals for the lines of some scopes. They are stricter where the scopes do little work."""
        if self._profile.work_in(keys_of(scopes)) > _SMALL_SCOPE * self._profile.total_work:
            return self._goals
        best = self._trials.errors(keys_of(scopes))
        return {name: min(goal, max(goal / 5, 2 * best.get(name, goal))) for name, goal in self._goals.items()}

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

    def _where_harm_is_done(
        self, lines: list[Line], found: list[Scope], scopes: list[Scope]
    ) -> tuple[list[Line], list[Scope]]:
        """Return the lines whose own rounding does the harm, and the scopes around them.

        Under 16 bits, the code found so far may cure only because its float32 result widens the lines after it.
        """
        profile = self._profile
        goals = self._goals_within(found)

        def cures_alone(keys: Collection[Key]) -> bool | None:
            return self._trials.are_under(goals, keys, is_confined=True)

        if not self._replayer.half or (cures_alone(lines) and cures_alone(keys_of(found))):
            return lines, found
        sizes = profile.sizes()
        most_work = min(profile.work_in(lines), profile.work_in(keys_of(found))) + profile.negligible_work
        layers = [scope for scope in found if scope.is_torch_layer]
        rounding = {line for stack in (*profile.rounders, *profile.casts) for line in lines_of(stack)}
        candidates = [
            key for key in sizes if key in keys_of(layers) or (key in rounding and sizes[key].work <= most_work)
        ]
        candidates.sort(key=sizes.__getitem__)
        harmful = Bisection[Key](cures_alone).smallest_set(candidates) if cures_alone(candidates) else []
        if not harmful or profile.work_in(harmful) > most_work:
            return lines, found
        if set(lines) <= set(harmful):  # They are at fault themselves, and other scopes only take their wider result.
            return [line for line in sizes if line in harmful and line in {*lines, *profile.lines_in(found)}], found
        layers = [scope for scope in layers if not scope.keys.isdisjoint(harmful)]
        lines = [line for line in sizes if is_line(line) and (line in harmful or line in profile.lines_in(layers))]
        return lines, self._enclosing(
            lines, [scope for scope in found if scope in layers or not scope.is_torch_layer], scopes
        )

    def _enclosing(self, lines: list[Line], found: list[Scope], scopes: list[Scope]) -> list[Scope]:
        """Return the scopes in ``found`` that hold any of the lines, and the smallest scope around each other line."""
        kept = [scope for scope in found if not self._profile.lines_in([scope]).isdisjoint(lines)]
        for line in lines:
            if line not in self._profile.lines_in(kept):
                outer_parts = [set(stack[stack.index(line) :]) for stack in self._profile.stacks_in([line])]
                around = set.intersection(*outer_parts)
                kept += [scope for scope in scopes if scope.keys <= around][:1]
        return kept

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
        result.has_written_cast = not self._profile.written_casts.isdisjoint(stacks)

    def _fix_with_larger_scopes(
        self, found: list[Scope], search: ScopeSearch, fixes: FixSearch
    ) -> tuple[list[Scope], Fix | None]:
        """Try pins on these scopes, then on larger ones around them. Return the first that cure, with the fix."""
        tried: list[Scope] = []
        while found and len(tried) <= _MOST_PARENTS and not any(map(self._is_whole_step, found)):
            if fix := fixes.weakest([Pin(scope.culprit) for scope in found], has_cast=not tried):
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
            calls += [*profile.callers([line], only_users=True)[:1], line]
            is_cast = result.has_cast and not profile.written_casts.isdisjoint(stacks)
            operations[inner] = "cast" if is_cast or not rounding else operation_name(profile.rounders[rounding[0]])
        reason = explain(self._trials, profile.stacks, frozenset(keys), self._replayer, list(operations))
        sites = {line: _site(line, "call", "") for line in calls if line not in operations}
        sites |= {line: _site(line, name, reason.replace("{operation}", name)) for line, name in operations.items()}
        # A comprehension and the function around it share their line.
        result.sites = list({(site.file, site.line): site for site in sites.values()}.values())
        result.functions = {site: self._name_of(line.function) for line, site in sites.items()}

    def _name_of(self, function: Function) -> str:
        """Return a function's name. A comprehension gets the name of the function that holds it."""
        holder = self._profile.functions.get(function)
        return holder.__name__ if holder and function.name.startswith("<") else function.name


def _site(line: Line, operation: str, reason: str) -> Site:
    file = line.function.file
    return Site(file, line.number, linecache.getline(file, line.number).strip(), operation, reason)
