"""What follows a confirmed divergence: the cure, the files and the announcement."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .._errors import PrecisionDivergenceError, PrecisionDivergenceWarning
from .._replay.step import Step
from .._team import Team, describe_error
from .._wording import listed
from .evidence import save_failure
from .finding import Finding, describe
from .run import Run

_MOST_PINS = 12


class Reaction:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.unshared: Finding | None = None
        """Found by this rank alone. The others learn of it at the next check that all ranks make."""
        self._report_path: Path | None = None
        self._is_out_of_cures = False

    @property
    def wants_findings(self) -> bool:
        """It differs between ranks after a check that only some of them made."""
        reacts = self._run.options.on_divergence != "warn" and not self._is_out_of_cures
        return reacts or not self._run.memory.report.diverged

    def react(self, finding: Finding, step: Step, team: Team) -> str | None:
        """Record the finding and cure it if asked to. Returns what is left to announce."""
        run, report = self._run, self._run.memory.report
        several_ranks = run.host.team.world_size > 1
        message = describe(finding, run.options, several_ranks=several_ranks)
        if run.host.team.talks and not team.talks:
            return self._react_alone(finding, message)
        was_announced = any(unshared is not None for unshared in team.exchange("unshared", self.unshared and True))
        self.unshared = None
        is_first, had_pins = was_announced or not report.diverged, bool(run.memory.pins)
        report.diverged = True
        if finding.blame.culprits or not had_pins:
            report.culprits = list(dict.fromkeys((*run.memory.pins, *finding.blame.culprits)))
        cure = None if finding.failure else self._cure(finding, step, team)
        if self._is_out_of_cures and not cure:
            message += "\n  action: none. A kernel refuses float32, so the run cannot fall back to FP32."
        if had_pins and cure:
            self._tell_of_further_cure(cure, step)
            return None
        if cure:
            before = f"The steps before step {step.number} were" if step.number else "No step before it was"
            message += f"\n  action: {cure} {before} trained with the fault."
        report.message = message if is_first or cure else report.message
        message += self._save_files(finding, step, team)
        if was_announced and run.options.on_divergence != "raise":
            run.host.say(f"at step {step.number} all ranks took up the divergence. {cure or ''}".strip())
            return None
        return message

    def _react_alone(self, finding: Finding, message: str) -> str | None:
        """The run may end before the next check of all ranks, so this rank's report tells of it at once."""
        run, report = self._run, self._run.memory.report
        is_new, self.unshared = self.unshared is None, finding
        if run.options.on_divergence != "warn" and not finding.failure:
            message += "\n  action: it waits for the next check that all ranks make together."
        if not report.diverged:
            report.diverged, report.culprits, report.message = True, list(finding.blame.culprits), message
        return message if finding.failure or (is_new and run.host.team.is_first_to("warn")) else None

    def _cure(self, finding: Finding, step: Step, team: Team) -> str | None:
        run, culprits = self._run, finding.blame.culprits
        if run.options.on_divergence not in ("pin", "fallback"):
            return None
        for judge in run.memory.judges.values():
            judge.suspicions.clear()
        is_new = not set(culprits) & set(run.memory.pins) and len(run.memory.pins) < _MOST_PINS
        if run.options.on_divergence == "pin" and finding.can_be_pinned and is_new:
            run.pin(culprits, step.number)
            return f"pinned {listed([culprit.name for culprit in culprits])} to FP32 from here on."
        if team.any("needs half", run.needs_half):
            self._is_out_of_cures = True
            return None
        run.fall_back(step.number)
        why = "pinning does not help, so " if run.options.on_divergence == "pin" else ""
        return f"{why}falling back: everything runs in FP32 from here on."

    def _tell_of_further_cure(self, cure: str, step: Step) -> None:
        run = self._run
        text = f"the run differs from FP32 again at step {step.number}: {cure}"
        run.memory.report.message += f"\n  then: {text}"
        self.save_report()
        if run.memory.fell_back:
            run.host.tell("fallback", text)
        else:
            run.host.say(text)

    def _save_files(self, finding: Finding, step: Step, team: Team) -> str:
        host, prefix = self._run.host, None
        with suppress(Exception):
            prefix = host.file_prefix() if host.team.rank == 0 else None
        prefix, lines = team.exchange("folder", prefix)[0], ""
        if prefix is not None and host.team.rank == 0:
            self._report_path = Path(f"{prefix}precision_report.json")
            lines += _attempt("report", self._report_path, self._run.memory.report.save)
        if self._run.options.save_failure and not step.sharded and finding.check.step == step.number:
            path = Path(f"{prefix or ''}precision_failure.pt")
            has_it = finding.check.rank == host.team.rank
            line = _attempt("failing step", path, lambda path: save_failure(step, path)) if has_it else ""
            lines += "".join(team.exchange("evidence", line))
        return lines

    def save_report(self) -> None:
        if self._report_path:
            _attempt("report", self._report_path, self._run.memory.report.save)

    def announce(self, message: str, team: Team, may_raise: bool) -> None:
        """``may_raise`` is False while the user's own exception is on its way out, which nothing may replace."""
        host = self._run.host
        is_shared = team.talks or not host.team.talks
        if may_raise and is_shared and self._run.options.on_divergence == "raise":
            raise PrecisionDivergenceError(message)
        if host.team.rank == 0 or not is_shared:
            try:
                warnings.warn(message, PrecisionDivergenceWarning, stacklevel=2)
            except PrecisionDivergenceWarning:
                if may_raise:
                    raise
                host.print(message)


def _attempt(what: str, path: Path, write: Callable[[Path], None]) -> str:
    try:
        write(path)
    except Exception as error:
        return f"\n  {what}: could not be written to {path} ({describe_error(error)})"
    return f"\n  {what}: {path}"
