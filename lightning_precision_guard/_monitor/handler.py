"""What follows a confirmed divergence: the fix, the files and the announcement."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .._check.divergence import Divergence
from .._check.failure_file import save_failure
from .._check.message import describe
from .._records import WHOLE_MODEL, Event, Pin, Site
from .._replay.step import UPDATING_STAGES, Step
from .._report.files import REPORT_FILE
from .._utils.distributed import RankGroup
from .._utils.errors import PrecisionDivergenceError, PrecisionDivergenceWarning, describe_error
from .._utils.wording import listed
from .run import PrecisionRun

_MOST_PINS = 24


class FailedStep(NamedTuple):
    """A real step that raised."""

    error: BaseException
    obstacle: str | None
    """Why it cannot be taken again. None if it can."""


class DivergenceHandler:
    """Applies ``on_divergence``, saves the files, and warns or raises."""

    def __init__(self, run: PrecisionRun) -> None:
        self._run = run
        self.unshared: Divergence | None = None
        """Found by this rank alone. The others learn of it at the next check that all ranks make."""
        self.fixes = 0
        """How many have been put in force."""
        self.awaits_fallback = False
        """Whether this rank's steps that raise are to be taken again in FP32, until the others learn why."""
        self.has_found = False
        """Whether this run has diverged. The report may tell of an earlier one."""
        self._stages_explained: set[str] = set()
        self._unshared_pins: list[Pin] = []
        self._report_path: str | None = None
        self._why_no_fix, self._told_only_of_logs = "", False

    def wants_divergences(self, stage: str) -> bool:
        """Whether one would be news, or be acted on. It differs between ranks after a check that only some made."""
        reacts = self._run.options.on_divergence != "warn" and not self._why_no_fix
        if self._run.context.launch and stage not in self._stages_explained:  # Its one fix has to cover all stages.
            return True
        return reacts or not self._run.saved.report.diverged or (stage in UPDATING_STAGES and self._told_only_of_logs)

    def react(self, divergence: Divergence, step: Step, ranks: RankGroup, failure: FailedStep | None) -> str | None:
        """Record the divergence and fix it if asked to. Returns what is left to announce."""
        run, report = self._run, self._run.saved.report
        self.has_found = True
        self._stages_explained.add(step.stage)
        several_ranks = run.context.ranks.world_size > 1
        trained = [check for check in report.checks if check.stage == "train"]
        agrees = bool(trained) and trained[-1].grad_error is not None and not trained[-1].suspicious
        message = describe(divergence, run.options, several_ranks=several_ranks, training_agrees=agrees)
        ends_run = failure is not None and failure.obstacle is not None
        if failure and failure.obstacle and run.options.cures:
            message += f"\n  action: none. The step cannot be taken again, as {failure.obstacle}."
        if run.context.ranks.is_distributed and not ranks.is_distributed:
            return self._react_alone(divergence, message, failure)
        unshared = ranks.all_gather("unshared", self.unshared and self._unshared_pins)
        was_announced = any(pins is not None for pins in unshared)
        self.unshared, self._unshared_pins, self.awaits_fallback = None, [], False
        is_first, had_pins = was_announced or not report.diverged, report.diverged and bool(run.saved.pins)
        follows_logs, self._told_only_of_logs = (
            self._told_only_of_logs,
            is_first and step.stage not in UPDATING_STAGES,
        )
        only_adds = bool(run.context.launch) and not (is_first or failure) and run.options.on_divergence == "warn"
        is_known = set(map(_place, divergence.search.sites)) <= set(map(_place, report.sites))
        report.diverged = True
        self._record(divergence, adds=had_pins or follows_logs or only_adds)
        if only_adds and is_known and not follows_logs:
            return None
        fix = None if ends_run else self._fix(divergence, step, ranks)
        self.fixes += bool(fix)
        if was_announced and run.options.on_divergence == "pin":
            run.pin(run.saved.new_among(pin for pins in unshared for pin in pins or ()))
        if fix and failure:
            fix += " The step is taken again."
        if self._why_no_fix and not fix:
            message += f"\n  action: none. No pin helps. {self._why_no_fix}, so the run cannot fall back to FP32."
        if had_pins and fix:
            self._tell_of_further_fix(fix, step)
            return None
        if fix:
            before = f"The steps before step {step.number} were" if step.number else "Nothing was"
            message += f"\n  action: {fix}" + f" {before} trained with the fault." * divergence.harms_training
        if is_first or fix or follows_logs:
            report.message = message
        elif only_adds:
            report.message += f"\n{message}"
        message += self._save_files(divergence, step, ranks)
        if was_announced and run.options.on_divergence != "raise":
            run.context.info(f"at step {step.number} the other ranks learned of the divergence. {fix or ''}".strip())
            return None
        return message

    def tell_of_loss(self, message: str, step: int, ranks: RankGroup) -> None:
        """For what 16-bit state loses over many steps. No replay shows that, and no pin helps."""
        if self._run.options.cures:
            message += "\n  action: none. Neither a pin nor a fallback changes the type of a stored tensor."
        self._tell(message, step, ranks)

    def tell_of_gap(self, message: str, step: int, ranks: RankGroup) -> None:
        """For weights that score otherwise in FP32 than in the format that they were trained in."""
        if self._run.options.cures:
            self._run.saved.add_to_fix([WHOLE_MODEL])
            self._run.fall_back(step)
            message += "\n  action: falling back: everything runs in FP32 from here on."
        self._tell(message, step, ranks)

    def _tell(self, message: str, step: int, ranks: RankGroup) -> None:
        run, report = self._run, self._run.saved.report
        report.message = f"{report.message}\n{message}" if report.diverged and report.message else message
        report.diverged = self.has_found = True
        run.log(step)
        self.announce(message + self._save_report_file(ranks)[1], ranks, may_raise=True)

    def fix_to_blame(self, failure: BaseException) -> str | None:
        """The fix in force, if the real step raised for its types. A trial of a fix takes only one path."""
        saved = self._run.saved
        if not ((saved.pins or saved.fell_back) and re.search("BFloat16|Half|float16", str(failure))):
            return None
        return "the fallback" if saved.fell_back else f"the pin of {listed([pin.name for pin in saved.pins])}"

    def tell_of_types(self, failure: BaseException, fix: str) -> None:
        with suppress(Warning):  # Nothing may replace the user's exception.
            self._run.context.warn_once(
                "types",
                f"the step raised {describe_error(failure).rstrip('.')}. The cause may be {fix}, which gives "
                "float32 where there were 16 bits. Cast the operands of the failing line to one type.",
            )

    def _record(self, divergence: Divergence, adds: bool) -> None:
        """With ``adds``, what is pinned stays in the report."""
        report, search = self._run.saved.report, divergence.search
        report.culprits = list(dict.fromkeys((*report.culprits * adds, *search.culprits)))
        report.sites = list({_place(site): site for site in (*report.sites * adds, *search.sites)}.values())
        self._run.saved.add_to_fix(search.fix.pins if search.fix else [])
        if search.fix or not adds:
            report.fast_share = search.fix.fast_share if search.fix else None

    def _react_alone(self, divergence: Divergence, message: str, failure: FailedStep | None) -> str | None:
        """The run may end before the next check of all ranks, so this rank's report tells of it at once."""
        run, report = self._run, self._run.saved.report
        is_new, self.unshared = self.unshared is None, divergence
        if failure and failure.obstacle is None:
            message += f"\n  action: {self._fix_alone(divergence)} The others follow at the next check of all ranks."
        elif run.options.on_divergence != "warn" and not failure:
            message += "\n  action: it waits for the next check that all ranks make together."
        if not report.diverged:
            report.diverged, report.message = True, message
            self._record(divergence, adds=False)
        ends_run = failure is not None and failure.obstacle is not None
        return message if ends_run or (is_new and run.context.ranks.claim_once("warn")) else None

    def _fix_alone(self, divergence: Divergence) -> str:
        """The saved state decides which collectives a rank makes, so it has to stay the same on all."""
        self.fixes, pins = self.fixes + 1, divergence.pins
        if not pins or set(pins) <= set(self._unshared_pins):
            self.awaits_fallback = True
            return "this rank takes the step again in FP32."
        self._unshared_pins += pins
        self._run.pin_unsaved(pins)
        return f"this rank has pinned {listed([pin.name for pin in pins])} to FP32, and takes the step again."

    def _fix(self, divergence: Divergence, step: Step, ranks: RankGroup) -> str | None:
        run, search = self._run, divergence.search
        if not run.options.cures:
            return None
        for judge in run.saved.judges.values():
            judge.votes.clear()
        pins = divergence.pins
        is_new = run.saved.new_among(pins) and len(run.saved.pins) < _MOST_PINS
        can_fall_back = not divergence.half_weights and (search.whole_step or not search.needs_override)
        if is_new and (run.options.on_divergence == "pin" or not can_fall_back):
            run.pin(pins)
            lines = listed([pin.name for pin in pins if pin.statement])
            text = f"pinned {listed([culprit.name for culprit in search.culprits])}{f' at {lines}' * bool(lines)}"
            run.saved.add_event(Event(step.number, "pin", text))
            return f"{text} to FP32 from here on."
        if ranks.any("needs half", run.needs_half) or not can_fall_back:
            own = "The weights are 16-bit" if divergence.half_weights else "The step needs its own casts"
            self._why_no_fix = "A kernel refuses float32" if can_fall_back else own
            return None
        if search.whole_step:  # The pins cover other steps that share the code.
            run.pin([*search.whole_step.pins, *pins])
        run.saved.add_to_fix([] if is_new else [WHOLE_MODEL])
        run.fall_back(step.number)
        run.saved.report.fast_share = 0.0
        why = "pinning does not help, so " if run.options.on_divergence == "pin" else ""
        return f"{why}falling back: everything runs in FP32 from here on."

    def _tell_of_further_fix(self, fix: str, step: Step) -> None:
        run = self._run
        text = f"the run differs from FP32 again at step {step.number}: {fix}"
        run.saved.report.message += f"\n  then: {text}"
        self.save_report()
        if run.saved.fell_back:
            run.context.warn_once("fallback", text)
        else:
            run.context.info(text)

    def _save_report_file(self, ranks: RankGroup) -> tuple[str | None, str]:
        """Returns how the paths of the guard's files start, and a line for the warning."""
        context, prefix = self._run.context, None
        with suppress(Exception):
            prefix = context.file_prefix() if context.ranks.rank == 0 else None
        prefix = ranks.all_gather("folder", prefix)[0]
        if prefix is None or context.ranks.rank != 0:
            return prefix, ""
        self._report_path = prefix + REPORT_FILE
        return prefix, _attempt("report", self._report_path, self._run.saved.report.save)

    def _save_files(self, divergence: Divergence, step: Step, ranks: RankGroup) -> str:
        context, (prefix, lines) = self._run.context, self._save_report_file(ranks)
        if self._run.options.save_failure and not (step.sharded or step.title) and divergence.check.step == step.number:
            path = f"{prefix or ''}precision_failure.pt"
            has_it = divergence.check.rank == context.ranks.rank
            line = (
                _attempt("failing step", path, lambda path: save_failure(step.plainer or step, path)) if has_it else ""
            )
            lines += "".join(ranks.all_gather("failure file", line))
        return lines

    def save_report(self) -> None:
        if self._report_path:
            _attempt("report", self._report_path, self._run.saved.report.save)

    def announce(self, message: str, ranks: RankGroup, may_raise: bool) -> None:
        """``may_raise`` is False while the user's own exception is on its way out, which nothing may replace."""
        context = self._run.context
        is_shared = ranks.is_distributed or not context.ranks.is_distributed
        if may_raise and is_shared and self._run.options.on_divergence == "raise":
            raise PrecisionDivergenceError(message)
        if context.ranks.rank == 0 or not is_shared:
            try:
                warnings.warn(message, PrecisionDivergenceWarning, stacklevel=2)
            except PrecisionDivergenceWarning:
                if may_raise:
                    raise
                context.print(message)


def _place(site: Site) -> tuple[str, int]:
    return site.file, site.line


def _attempt(what: str, path: str, write: Callable[[str], None]) -> str:
    try:
        write(path)
    except Exception as error:
        return f"\n  {what}: could not be written to {path} ({describe_error(error)})"
    return f"\n  {what}: {path}"
