"""Finds a smallest set of scopes whose running in FP32 cures a divergence.

The scopes are in order of size. Bisection finds the shortest prefix that cures, and its last scope is a culprit.
That repeats among the scopes before it until the culprits cure on their own. Each costs about log2(scopes) replays.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType

from torch import nn

from .._strict.modules import matching
from .scopes import Profile, Scope, function_culprit

MOST_REPLAYS = 60
_SMALL_SET = 5


class _CapReached(Exception):
    """The search has used up its replays."""


@dataclass
class Search:
    """The bisection, over scopes in order of size."""

    scopes: list[Scope]
    profile: Profile
    modules: Mapping[str, nn.Module]
    cures: Callable[[Sequence[Scope]], bool | None]
    """None where pinning the scopes makes the step raise."""
    replays: int = 0
    capped: bool = False
    spread: bool = False
    """True if many scopes share the blame, and the answer is only a scope around them."""

    def run(self) -> list[Scope]:
        """Call it unless pinning all scopes is known to run and not to cure."""
        found: list[Scope] = []
        candidates = self.scopes
        try:
            while candidates and len(found) <= _SMALL_SET:
                too_few = 0
                while len(candidates) - too_few > 1:
                    middle = (too_few + len(candidates)) // 2
                    verdict = self._cures([*found, *candidates[:middle]])
                    if verdict is None:
                        candidates = self._without_breaker(found, candidates, too_few, middle)
                    elif verdict:
                        candidates = candidates[:middle]
                    else:
                        too_few = middle
                found, candidates = self._merge_repeats([*found, candidates[-1]]), candidates[:-1]
                if not candidates or self._cures(found):
                    return self._simplest(found)
                if len(found) >= 3 and (around := self._snug_parent(found)) and self._cures([around]):
                    self.spread = around.module is not None
                    return [around]
        except _CapReached:
            self.capped = True
            return [*found, *candidates] if len(found) + len(candidates) <= _SMALL_SET or not found else found
        self.spread = True
        return [around] if (around := self._parent(found)) else []

    def _without_breaker(self, found: list[Scope], candidates: list[Scope], runs: int, raises: int) -> list[Scope]:
        """A scope whose float32 result its caller cannot take would hide every culprit after it."""
        while raises - runs > 1:
            middle = (runs + raises) // 2
            runs, raises = (runs, middle) if self._cures([*found, *candidates[:middle]]) is None else (middle, raises)
        return [*candidates[:runs], *candidates[raises:]]

    def _cures(self, scopes: Sequence[Scope]) -> bool | None:
        if self.replays >= MOST_REPLAYS:
            raise _CapReached
        self.replays += 1
        return self.cures(scopes)

    def _simplest(self, found: list[Scope]) -> list[Scope]:
        """Several layers that make up a whole container are better named as that container."""
        around = self._snug_parent(found)
        several = sum(len(scope.keys) for scope in found) > 1
        if around is None or not several:
            return found
        only_layers = all(scope.module is not None and scope.defined_by is None for scope in found)
        if only_layers and around.module is not None:
            self.spread = True
            return [around]
        return [around] if len(found) >= 3 else found

    def _parent(self, found: Sequence[Scope]) -> Scope | None:
        """The smallest scope around all of ``found``."""
        stacks = self.profile.stacks_in(found)
        common = set(stacks[0]).intersection(*stacks) if stacks else set()
        return next((scope for scope in self.scopes if scope.keys <= common), None)

    def _snug_parent(self, found: Sequence[Scope]) -> Scope | None:
        around = self._parent(found)
        limit = 1.5 * self.profile.work_in(found) + 0.05 * self.profile.total_work
        return around if around and around.work <= limit else None

    def _merge_repeats(self, found: list[Scope]) -> list[Scope]:
        """The same submodule in three layers, or in most of them, is taken to be at fault in all."""
        family = self._family(found[-1])
        if family is None:
            return found
        members = [scope for scope in found if scope.keys <= family.keys]
        if len(members) >= 3 or (len(members) == 2 and len(family.keys) <= 3):
            return [*(scope for scope in found if scope not in members), family]
        return found

    def _family(self, scope: Scope) -> Scope | None:
        if scope.module is None:
            return None
        glob = re.sub(r"(?<![^._])\d+(?![^.])|(?<=[a-z])\d+(?![^.])", "*", scope.culprit.name)
        last_kept = re.sub(r"\*$", scope.culprit.name.rpartition(".")[2], glob) if glob.endswith(".*") else glob
        for pattern in dict.fromkeys((last_kept, glob)):
            names = matching(pattern, self.modules)
            alike = [name for name in names if type(self.modules[name]) is type(scope.module)]
            family = replace(scope, culprit=replace(scope.culprit, name=pattern, target=pattern), keys=frozenset(alike))
            matched = replace(family, keys=frozenset(names))
            if len(alike) > 1 and self.profile.work_in([matched]) == self.profile.work_in([family]):
                return family
        # No glob tells them from their neighbours, but their class does.
        if isinstance(scope.defined_by, FunctionType):
            alike = [name for name, module in self.modules.items() if type(module) is type(scope.module)]
            return replace(scope, culprit=function_culprit(scope.defined_by), keys=frozenset(alike), module=None)
        return None
