"""Finds a smallest set of scopes, or of lines, whose running in FP32 cures a divergence.

The candidates are in order of size. Bisection finds the shortest prefix that cures, and its last one is at fault. That
repeats among those before it until the ones found cure on their own. Each costs about log2(candidates) replays.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Generic, TypeVar

from .._strict.module_names import matching
from .scopes import Profile, Scope, function_culprit, keys_of

MOST_REPLAYS = 60
_SMALL_SET = 5
_MOST_LINES = 8  # A real fault can take several lines: that of a VAMP score takes five.
_T = TypeVar("_T")


class _CapReached(Exception):
    """The search has used up its replays."""


@dataclass
class Bisection(Generic[_T]):
    """A search by bisection, among candidates that are known to cure the step when all are in FP32."""

    is_cured_with: Callable[[Sequence[_T]], bool | None]
    """Returns whether the step is cured with these candidates in FP32, or None if it then raises."""
    replays: int = 0

    def smallest_set(self, candidates: list[_T]) -> list[_T]:
        """Return a smallest set of candidates that cures, or an empty list if it is large or the replays run out."""
        found: list[_T] = []
        with suppress(_CapReached):
            while candidates and len(found) < _MOST_LINES:
                *candidates, last = self.shortest_prefix(found, candidates)
                found.append(last)
                if not candidates or self.attempt(found):
                    return found
        return []

    def shortest_prefix(self, found: list[_T], candidates: list[_T]) -> list[_T]:
        """Return the shortest prefix of the candidates that cures together with ``found``."""
        too_few = 0
        while len(candidates) - too_few > 1:
            middle = (too_few + len(candidates)) // 2
            verdict = self.attempt([*found, *candidates[:middle]])
            if verdict is None:
                candidates = self._without_raising_candidate(found, candidates, too_few, middle)
            elif verdict:
                candidates = candidates[:middle]
            else:
                too_few = middle
        return candidates

    def _without_raising_candidate(self, found: list[_T], candidates: list[_T], runs: int, raises: int) -> list[_T]:
        """Return the candidates without the one that makes the step raise in FP32.

        The code after it cannot take its float32 result, which would hide every culprit further on. ``runs`` and
        ``raises`` are the lengths of a prefix with which the step runs, and of one with which it raises.
        """
        while raises - runs > 1:
            middle = (runs + raises) // 2
            if self.attempt([*found, *candidates[:middle]]) is None:
                raises = middle
            else:
                runs = middle
        return [*candidates[:runs], *candidates[raises:]]

    def attempt(self, chosen: Sequence[_T]) -> bool | None:
        if self.replays >= MOST_REPLAYS:
            raise _CapReached
        self.replays += 1
        return self.is_cured_with(chosen)


@dataclass
class ScopeSearch:
    """The search among scopes, which treats the same submodule of repeated layers as one scope."""

    scopes: list[Scope]
    profile: Profile
    bisection: Bisection[Scope]
    capped: bool = False
    spread: bool = False
    """True if many scopes share the blame, and the answer is only a scope around them."""

    def run(self) -> list[Scope]:
        """Return a few scopes that cure the step, or one scope around them if there are many."""
        found: list[Scope] = []
        candidates = self.scopes
        is_cured_with = self.bisection.attempt
        try:
            while candidates and len(found) <= _SMALL_SET:
                *candidates, last = self.bisection.shortest_prefix(found, candidates)
                found = self._merge_repeats([*found, last])
                if not candidates or is_cured_with(found):
                    return self._simplest(found)
                if len(found) >= 3 and (around := self._close_parent(found)) and is_cured_with([around]):
                    self.spread = around.module is not None
                    return [around]
        except _CapReached:
            self.capped = True
            is_small_set = len(found) + len(candidates) <= _SMALL_SET
            return [*found, *candidates] if is_small_set or not found else found
        self.spread = True
        return [around] if (around := self.parent(found)) else []

    def _simplest(self, found: list[Scope]) -> list[Scope]:
        """Return the scope around ``found`` where that is the simpler answer, and otherwise ``found``.

        Several layers that make up a whole container are better named as that container.
        """
        around = self._close_parent(found)
        several = sum(len(scope.keys) for scope in found) > 1
        if around is None or not several:
            return found
        only_layers = all(scope.is_torch_layer for scope in found)
        if only_layers and around.module is not None:
            self.spread = True
            return [around]
        return [around] if len(found) >= 3 else found

    def parent(self, found: Sequence[Scope], but: Sequence[Scope] = ()) -> Scope | None:
        """Return the smallest scope around all of ``found``, other than those in ``but``."""
        stacks = self.profile.stacks_in(keys_of(found))
        common = set(stacks[0]).intersection(*stacks) if stacks else set()
        return next((scope for scope in self.scopes if scope.keys <= common and scope not in but), None)

    def _close_parent(self, found: Sequence[Scope]) -> Scope | None:
        """Return the smallest scope around ``found``, if it does not do much more work than they do."""
        around = self.parent(found)
        limit = 1.5 * self.profile.work_in(keys_of(found)) + 0.05 * self.profile.total_work
        return around if around and around.work <= limit else None

    def _merge_repeats(self, found: list[Scope]) -> list[Scope]:
        """Replace repeats of the last scope found with their whole family.

        A submodule that is at fault in three layers, or in most of them, is taken to be at fault in all.
        """
        family = self._family(found[-1])
        if family is None:
            return found
        members = [scope for scope in found if scope.keys <= family.keys]
        if len(members) >= 3 or (len(members) == 2 and len(family.keys) <= 3):
            return [*(scope for scope in found if scope not in members), family]
        return found

    def _family(self, scope: Scope) -> Scope | None:
        """Return one scope for this submodule and its counterparts in the other layers, or None."""
        if scope.module is None:
            return None
        glob = re.sub(r"(?<![^._])\d+(?![^.])|(?<=[a-z])\d+(?![^.])", "*", scope.culprit.name)
        last_kept = re.sub(r"\*$", scope.culprit.name.rpartition(".")[2], glob) if glob.endswith(".*") else glob
        for pattern in dict.fromkeys((last_kept, glob)):
            names = matching(pattern, self.profile.modules)
            alike = [name for name in names if type(self.profile.modules[name]) is type(scope.module)]
            family = replace(scope, culprit=replace(scope.culprit, name=pattern, target=pattern), keys=frozenset(alike))
            if len(alike) > 1 and self.profile.work_in(names) == self.profile.work_in(alike):
                return family
        # No glob matches only the counterparts, so the method of their class is named instead.
        if isinstance(scope.defined_by, FunctionType):
            alike = [name for name, module in self.profile.modules.items() if type(module) is type(scope.module)]
            return replace(scope, culprit=function_culprit(scope.defined_by), keys=frozenset(alike), module=None)
        return None
