"""What follows a confirmed divergence: the fix, the files and the announcement."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from .._check.divergence import Divergence
from .._check.message import describe
from .._policy import FP32
from .._records import WHOLE_MODEL, Event, Pin, Site
from .._replay.step import UPDATING_STAGES, Step
from .._utils.distributed import RankGroup
from .._utils.errors import PrecisionDivergenceError, PrecisionDivergenceWarning, describe_error
from .._utils.wording import listed
from .report_files import ReportFiles
from .run import PrecisionRun

_MOST_PINS = 24
WITHDRAWN = "the TF32 that the policy allowed is off from here on."
_SPEED_BACK = (
    'To get the speed back, start again with the code at fault marked strict_fp32, or pass on_divergence="pin".'
)
DROPPED = "The batch is left out of the update."


class FailedStep(NamedTuple):
    """A real step that raised."""

    error: BaseException
    obstacle: str | None
    """Why the step cannot be taken again. None if it can."""


class DivergenceHandler:
    """Applies ``on_divergence``, saves the files, and warns or raises."""

    def __init__(self, run: PrecisionRun) -> None:
        self._run = run
        self.unshared: Divergence | None = None
        """A divergence that this rank found alone. The others learn of it at the next check of all ranks."""
        self.fixes = 0
        """The number of fixes that this run has put in force."""
        self.awaits_fallback = False
        """Whether this rank runs its steps in FP32 until the other ranks learn of its divergence."""
        self.has_found = False
        """Whether this run has diverged. The report may tell of an earlier one."""
        self._stages_explained: set[str] = set()
        self._unshared_pins: list[Pin] = []
        self.files = ReportFiles(run)
        self._why_no_fix = ""
        self._told_only_of_logs = False
        self._has_only_warned = False
        """Whether this run has had a divergence that withdrawing TF32 does not cure."""

    def wants_divergences(self, stage: str) -> bool:
        """Return whether a new divergence in this stage would be reported or fixed.

        The answer may differ between ranks after a check that only some of them made.
        """
        run = self._run
        if run.options.on_divergence == "auto":  # What still differs after a withdrawal is reported too.
            reacts = (run.can_cure or run.saved.withdrew_tf32) and not self._has_only_warned
        else:
            reacts = run.options.on_divergence != "warn" and not self._why_no_fix
        if self._run.context.launch and stage not in self._stages_explained:  # The command's fix covers every stage.
            return True
        return reacts or not self._run.saved.report.diverged or (stage in UPDATING_STAGES and self._told_only_of_logs)

    def _reaction_to(self, divergence: Divergence) -> str:
        """Return ``on_divergence``, with "auto" decided as "withdraw" or "warn"."""
        if self._run.options.on_divergence != "auto":
            return self._run.options.on_divergence
        return "withdraw" if divergence.is_cured_by_flags else "warn"

    def react(
        self, divergence: Divergence, step: Step, ranks: RankGroup, failure: FailedStep | None, drops_batch: bool
    ) -> str | None:
        """Record the divergence, fix it if asked to, and return the message that is left to announce, if any."""
        run = self._run
        report = self._run.saved.report
        reaction = self._reaction_to(divergence)
        self.has_found = True
        self._has_only_warned |= reaction == "warn"
        self._stages_explained.add(step.position.stage)
        several_ranks = run.context.ranks.world_size > 1
        trained = [check for check in report.checks if check.stage == "train"]
        agrees = bool(trained) and trained[-1].grad_error is not None and not trained[-1].suspicious
        message = describe(divergence, run.options, several_ranks=several_ranks, training_agrees=agrees)
        ends_run = failure is not None and failure.obstacle is not None
        if failure and failure.obstacle and reaction in ("pin", "fallback", "withdraw"):
            message += f"\n  action: none. The step cannot be taken again, as {failure.obstacle}."
        if run.context.ranks.is_distributed and not ranks.is_distributed:
            return self._react_alone(divergence, message, failure, drops_batch)
        if failure and reaction == "warn" and ranks.any("foreseen", report.message == message):
            return None  # The check before the step has warned of this very failure.
        unshared = ranks.all_gather("unshared", self.unshared and self._unshared_pins)
        was_announced = any(pins is not None for pins in unshared)
        self.unshared = None
        self._unshared_pins = []
        self.awaits_fallback = False
        is_first = was_announced or not report.diverged
        had_pins = report.diverged and bool(run.saved.pins)
        follows_logs = self._told_only_of_logs
        self._told_only_of_logs = is_first and step.position.stage not in UPDATING_STAGES
        only_adds = bool(run.context.launch) and not (is_first or failure) and reaction == "warn"
        is_known = set(map(_place, divergence.search.sites)) <= set(map(_place, report.sites))
        report.diverged = True
        self._record(divergence, adds=had_pins or follows_logs or only_adds or run.saved.withdrew_tf32)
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
        if drops_batch and fix:
            fix += f" {DROPPED}"
        elif drops_batch:
            message += f" {DROPPED}"
        if had_pins and fix and reaction != "withdraw":
            self._tell_of_further_fix(fix, step)
            return None
        if fix:
            message += _describe_action(fix, divergence, step, reaction)
        if is_first or fix or follows_logs:
            report.message = message
        elif only_adds or run.saved.withdrew_tf32:
            report.message += f"\n{message}"
        message += self.files.save_all(divergence, step, ranks)
        if was_announced and run.options.on_divergence != "raise":
            run.context.info(
                f"at step {step.position.number} the other ranks learned of the divergence. {fix or ''}".strip()
            )
            return None
        return message

    def tell_of_loss(self, message: str, step: int, ranks: RankGroup) -> None:
        """Report that 16-bit state has lost its updates over many steps. No replay shows that, and no pin helps."""
        if self._run.options.pins_or_falls_back:
            message += "\n  action: none. Neither a pin nor a fallback changes the type of a stored tensor."
        self._tell(message, step, ranks)

    def tell_of_gap(self, message: str, step: int, ranks: RankGroup) -> None:
        """Report that the weights score differently in FP32 than as trained, and switch to FP32 if the run cures."""
        run = self._run
        flags = self._run.flags_after_withdrawal
        if run.options.pins_or_falls_back:
            run.saved.add_to_fix([WHOLE_MODEL])
            run.fall_back(step)
            message += "\n  action: falling back: everything runs in FP32 from here on."
        elif run.can_cure and flags and replace(flags, train_only=False) == FP32:
            run.withdraw_tf32(step)
            message += f"\n  action: {WITHDRAWN}"
        self._tell(message, step, ranks)

    def _tell(self, message: str, step: int, ranks: RankGroup) -> None:
        run = self._run
        report = self._run.saved.report
        report.message = f"{report.message}\n{message}" if report.diverged and report.message else message
        report.diverged = self.has_found = True
        run.log(step)
        self.announce(message + self.files.save_report(ranks), ranks, may_raise=True)

    def fix_to_blame(self, failure: BaseException) -> str | None:
        """Name the fix in force if the real step's exception mentions a 16-bit type, or else return None.

        A fix can break a path through the code that its trial did not take.
        """
        saved = self._run.saved
        if not ((saved.pins or saved.fell_back) and re.search("BFloat16|Half|float16", str(failure))):
            return None
        return "the fallback" if saved.fell_back else f"the pin of {listed([pin.name for pin in saved.pins])}"

    def tell_of_types(self, failure: BaseException, fix: str) -> None:
        """Warn that a fix may have caused the step's exception by giving float32 in place of 16 bits."""
        with suppress(Warning):  # Nothing may replace the user's exception.
            self._run.context.warn_once(
                "types",
                f"the step raised {describe_error(failure).rstrip('.')}. The cause may be {fix}, which gives "
                "float32 where there were 16 bits. Cast the operands of the failing line to one type.",
            )

    def _record(self, divergence: Divergence, adds: bool) -> None:
        """Write a divergence's culprits, lines and fix to the report. With ``adds``, the earlier ones are kept."""
        report = self._run.saved.report
        search = divergence.search
        earlier_culprits = report.culprits if adds else []
        earlier_sites = report.sites if adds else []
        report.culprits = list(dict.fromkeys((*earlier_culprits, *search.culprits)))
        report.sites = list({_place(site): site for site in (*earlier_sites, *search.sites)}.values())
        self._run.saved.add_to_fix(search.fix.pins if search.fix else [])
        if search.fix or not adds:
            report.fast_share = search.fix.fast_share if search.fix else None

    def _react_alone(
        self, divergence: Divergence, message: str, failure: FailedStep | None, drops_batch: bool
    ) -> str | None:
        """React to a divergence that only this rank has found, and return the message to announce, if any.

        The run may end before the next check of all ranks, so this rank's report records it at once.
        """
        run = self._run
        report = self._run.saved.report
        reaction = self._reaction_to(divergence)
        is_new = self.unshared is None
        if is_new or not (self.unshared and self.unshared.is_cured_by_flags):  # The others have to withdraw TF32 too.
            self.unshared = divergence
        is_retaken = failure is not None and failure.obstacle is None and reaction != "warn"
        if is_retaken or drops_batch:
            outcome = "The step is taken again." if is_retaken else DROPPED
            others = "The others follow at the next check of all ranks."
            message += f"\n  action: {self._fix_alone(divergence)} {outcome} {others}"
        elif reaction != "warn" and not failure:
            message += "\n  action: it waits for the next check that all ranks make together."
        if not report.diverged:
            report.diverged = True
            report.message = message
            self._record(divergence, adds=False)
        ends_run = failure is not None and not is_retaken
        if ends_run or (is_new and run.context.ranks.claim_once("warn")):
            return message + self.files.save_report(run.context.ranks.local())
        return None

    def _fix_alone(self, divergence: Divergence) -> str:
        """Put a fix in force on this rank without saving it, and describe it.

        The saved state decides which collectives a rank makes, so it has to stay the same on all ranks.
        """
        self.fixes += 1
        pins = divergence.pins
        if self._reaction_to(divergence) == "withdraw":
            self._run.withdraw_tf32_alone()
            return f"on this rank {WITHDRAWN}"
        if not pins or set(pins) <= set(self._unshared_pins):
            self.awaits_fallback = True
            return "this rank goes on in FP32."
        self._unshared_pins += pins
        self._run.pin_unsaved(pins)
        return f"this rank has pinned {listed([pin.name for pin in pins])} to FP32."

    def _fix(self, divergence: Divergence, step: Step, ranks: RankGroup) -> str | None:
        """Withdraw TF32, pin or fall back, as the reaction asks. Return a description, or None if nothing was done."""
        run = self._run
        search = divergence.search
        reaction = self._reaction_to(divergence)
        if reaction in ("warn", "raise"):
            return None
        for judge in run.saved.judges.values():
            judge.votes.clear()
        if reaction == "withdraw":
            run.withdraw_tf32(step.position.number)
            return WITHDRAWN
        pins = divergence.pins
        is_new = run.saved.new_among(pins) and len(run.saved.pins) < _MOST_PINS
        can_fall_back = not divergence.half_weights and (search.whole_step or not search.needs_override)
        if is_new and (run.options.on_divergence == "pin" or not can_fall_back):
            run.pin(pins)
            lines = listed([pin.name for pin in pins if pin.statement])
            text = f"pinned {listed([culprit.name for culprit in search.culprits])}"
            if lines:
                text += f" at {lines}"
            run.saved.add_event(Event(step.position.number, "pin", text))
            return f"{text} to FP32 from here on."
        if ranks.any("needs half", run.needs_half) or not can_fall_back:
            own = "The weights are 16-bit" if divergence.half_weights else "The step needs its own casts"
            self._why_no_fix = "A kernel refuses float32" if can_fall_back else own
            return None
        if search.whole_step:  # The pins cover other steps that share the code.
            run.pin([*search.whole_step.pins, *pins])
        run.saved.add_to_fix([] if is_new else [WHOLE_MODEL])
        run.fall_back(step.position.number)
        run.saved.report.fast_share = 0.0
        why = "pinning does not help, so " if run.options.on_divergence == "pin" else ""
        return f"{why}falling back: everything runs in FP32 from here on."

    def _tell_of_further_fix(self, fix: str, step: Step) -> None:
        run = self._run
        text = f"the run differs from FP32 again at step {step.position.number}: {fix}"
        run.saved.report.message += f"\n  then: {text}"
        self.files.update_report()
        if run.saved.fell_back:
            run.context.warn_once("fallback", text)
        else:
            run.context.info(text)

    def announce(self, message: str, ranks: RankGroup, may_raise: bool) -> None:
        """Issue the divergence warning, or raise it under ``on_divergence="raise"``.

        ``may_raise`` is False while the user's own exception is propagating, which nothing may replace.
        """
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


def _describe_action(fix: str, divergence: Divergence, step: Step, reaction: str) -> str:
    """Return the lines of a warning that say what the guard has done."""
    text = f"\n  action: {fix}"
    if divergence.harms_training:
        before = f"The steps before step {step.position.number} were" if step.position.number else "Nothing was"
        text += f" {before} trained with the fault."
    if reaction == "withdraw" and divergence.search.fix:
        text += f"\n    {_SPEED_BACK}"
    return text


def _place(site: Site) -> tuple[str, int]:
    return site.file, site.line
