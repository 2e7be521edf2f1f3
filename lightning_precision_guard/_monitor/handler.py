"""What follows a confirmed divergence: the cure, the files and the announcement."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .._check.divergence import Divergence, describe
from .._check.failure_file import save_failure
from .._replay.step import Step
from .._utils.distributed import RankGroup
from .._utils.errors import PrecisionDivergenceError, PrecisionDivergenceWarning, describe_error
from .._utils.wording import listed
from .run import Run

_MOST_PINS = 12


class DivergenceHandler:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.unshared: Divergence | None = None
        """Found by this rank alone. The others learn of it at the next check that all ranks make."""
        self._report_path: Path | None = None
        self._is_out_of_cures = False

    @property
    def wants_divergences(self) -> bool:
        """It differs between ranks after a check that only some of them made."""
        reacts = self._run.options.on_divergence != "warn" and not self._is_out_of_cures
        return reacts or not self._run.memory.report.diverged

    def react(self, divergence: Divergence, step: Step, ranks: RankGroup) -> str | None:
        """Record the finding and cure it if asked to. Returns what is left to announce."""
        run, report = self._run, self._run.memory.report
        several_ranks = run.host.ranks.world_size > 1
        message = describe(divergence, run.options, several_ranks=several_ranks)
        if run.host.ranks.is_distributed and not ranks.is_distributed:
            return self._react_alone(divergence, message)
        was_announced = any(unshared is not None for unshared in ranks.exchange("unshared", self.unshared and True))
        self.unshared = None
        is_first, had_pins = was_announced or not report.diverged, bool(run.memory.pins)
        report.diverged = True
        if divergence.blame.culprits or not had_pins:
            report.culprits = list(dict.fromkeys((*run.memory.pins, *divergence.blame.culprits)))
        cure = None if divergence.failure else self._cure(divergence, step, ranks)
        if self._is_out_of_cures and not cure:
            message += "\n  action: none. A kernel refuses float32, so the run cannot fall back to FP32."
        if had_pins and cure:
            self._tell_of_further_cure(cure, step)
            return None
        if cure:
            before = f"The steps before step {step.number} were" if step.number else "No step before it was"
            message += f"\n  action: {cure} {before} trained with the fault."
        report.message = message if is_first or cure else report.message
        message += self._save_files(divergence, step, ranks)
        if was_announced and run.options.on_divergence != "raise":
            run.host.say(f"at step {step.number} all ranks took up the divergence. {cure or ''}".strip())
            return None
        return message

    def _react_alone(self, divergence: Divergence, message: str) -> str | None:
        """The run may end before the next check of all ranks, so this rank's report tells of it at once."""
        run, report = self._run, self._run.memory.report
        is_new, self.unshared = self.unshared is None, divergence
        if run.options.on_divergence != "warn" and not divergence.failure:
            message += "\n  action: it waits for the next check that all ranks make together."
        if not report.diverged:
            report.diverged, report.culprits, report.message = True, list(divergence.blame.culprits), message
        return message if divergence.failure or (is_new and run.host.ranks.claim_once("warn")) else None

    def _cure(self, divergence: Divergence, step: Step, ranks: RankGroup) -> str | None:
        run, culprits = self._run, divergence.blame.culprits
        if run.options.on_divergence not in ("pin", "fallback"):
            return None
        for judge in run.memory.judges.values():
            judge.suspicions.clear()
        is_new = not set(culprits) & set(run.memory.pins) and len(run.memory.pins) < _MOST_PINS
        if run.options.on_divergence == "pin" and divergence.can_be_pinned and is_new:
            run.pin(culprits, step.number)
            return f"pinned {listed([culprit.name for culprit in culprits])} to FP32 from here on."
        if ranks.any("needs half", run.needs_half):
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

    def _save_files(self, divergence: Divergence, step: Step, ranks: RankGroup) -> str:
        host, prefix = self._run.host, None
        with suppress(Exception):
            prefix = host.file_prefix() if host.ranks.rank == 0 else None
        prefix, lines = ranks.exchange("folder", prefix)[0], ""
        if prefix is not None and host.ranks.rank == 0:
            self._report_path = Path(f"{prefix}precision_report.json")
            lines += _attempt("report", self._report_path, self._run.memory.report.save)
        if self._run.options.save_failure and not step.sharded and divergence.check.step == step.number:
            path = Path(f"{prefix or ''}precision_failure.pt")
            has_it = divergence.check.rank == host.ranks.rank
            line = _attempt("failing step", path, lambda path: save_failure(step, path)) if has_it else ""
            lines += "".join(ranks.exchange("evidence", line))
        return lines

    def save_report(self) -> None:
        if self._report_path:
            _attempt("report", self._report_path, self._run.memory.report.save)

    def announce(self, message: str, ranks: RankGroup, may_raise: bool) -> None:
        """``may_raise`` is False while the user's own exception is on its way out, which nothing may replace."""
        host = self._run.host
        is_shared = ranks.is_distributed or not host.ranks.is_distributed
        if may_raise and is_shared and self._run.options.on_divergence == "raise":
            raise PrecisionDivergenceError(message)
        if host.ranks.rank == 0 or not is_shared:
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
