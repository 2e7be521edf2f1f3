"""The one class that writes a report."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from .._locate.culprits import SearchResult
from .._report.precision_state import PrecisionState
from .._report.records import Check, Event, Pin, portable
from .._report.report import Report
from .state import GuardState

_MOST_CHECKS = 512
_OLD_CHECKS_PER_STAGE = 64
_MOST_NOTES = 64


class ReportWriter:
    """Adds what one run finds to the report of a guard's state, and keeps that report from growing without end."""

    def __init__(self, state: GuardState) -> None:
        self._state = state
        self._checks_added = 0
        self._earlier_events = len(state.report.events)
        self.has_diverged = False
        """Whether this run has diverged. The report may tell of an earlier one."""

    @property
    def _report(self) -> Report:
        return self._state.report  # Loading a checkpoint during the run replaces it.

    def set_precision_state(self, precision_state: PrecisionState, is_emulated: bool) -> None:
        self._report.state = precision_state
        self._report.emulated = is_emulated

    def set_time_share(self, share: float | None) -> None:
        self._report.time_share = share

    def add_check(self, check: Check) -> None:
        """Add a check, and thin out the older ones if there are too many."""
        checks = self._report.checks
        checks.append(check)
        self._checks_added += 1
        if len(checks) > _MOST_CHECKS:
            older = slice(-_MOST_CHECKS // 2)
            checks[older] = _subsampled(checks[older])

    def add_event(self, event: Event) -> None:
        """Add an event. Of many events, only the first and the last are kept."""
        self._report.events.append(event)
        del self._report.events[_MOST_NOTES // 2 : -_MOST_NOTES // 2]

    def add_skip(self, reason: str) -> bool:
        """Record why a check was skipped, and return whether the reason was added."""
        skipped = self._report.skipped
        is_new = reason not in skipped and len(skipped) < _MOST_NOTES
        if is_new:
            skipped.append(reason)
        return is_new

    def add_unchecked(self, text: str) -> bool:
        """Record something that was not checked, and return whether it is new."""
        is_new = text not in self._report.unchecked
        if is_new:
            self._report.unchecked.append(text)
        return is_new

    def update_unchecked(self, current: Sequence[str], outdated: Sequence[str]) -> None:
        """Add the ``current`` entries of what was not checked, and remove those others that are ``outdated``."""
        kept = [text for text in self._report.unchecked if text in current or text not in outdated]
        self._report.unchecked = list(dict.fromkeys((*kept, *current)))

    def set_diverged(self, message: str) -> None:
        """Record that the run has diverged, with the whole text that the report is to have."""
        self.has_diverged = True
        self._report.diverged = True
        self._report.message = message

    def add_cause(self, search: SearchResult, keeps_earlier: bool) -> None:
        """Record the culprits, the lines and the fix that a search has found."""
        report = self._report
        culprits = list(search.culprits)
        sites = list(search.sites)
        if keeps_earlier:
            culprits = report.culprits + culprits
            sites = report.sites + sites
        report.culprits = list(dict.fromkeys(culprits))
        report.sites = list({(site.file, site.line): site for site in sites}.values())
        if search.fix:
            self.add_to_fix(search.pins)
            report.fast_share = search.fix.fast_share
        elif not keeps_earlier:
            report.fast_share = None

    def add_to_fix(self, pins: Iterable[Pin]) -> None:
        """Add pins to the report's fix. That does not put them in force."""
        self._report.pins = portable([*self._report.pins, *pins])

    def set_nothing_fast(self) -> None:
        """Record that the fix leaves no work in reduced precision."""
        self._report.fast_share = 0.0

    def own_part(self) -> Report:
        """Return a copy of the report without what earlier runs have left in it."""
        report = self._report
        checks = report.checks[-self._checks_added :] if self._checks_added else []
        own = replace(report, checks=checks, events=report.events[self._earlier_events :])
        if self.has_diverged:
            return own
        return replace(own, diverged=False, message="", culprits=[], sites=[], fast_share=None)


def _subsampled(checks: list[Check]) -> list[Check]:
    """Return a subset of the checks that is spread evenly over their steps, and includes the first suspicious one."""
    span = max(check.step for check in checks) + 1
    first_of_each_period = {
        (check.stage, check.step * _OLD_CHECKS_PER_STAGE // span): check for check in reversed(checks)
    }
    first_suspicious = next((check for check in checks if check.suspicious), None)
    kept = {id(check) for check in (*first_of_each_period.values(), first_suspicious)}
    return [check for check in checks if id(check) in kept]
