"""Decides how to react to a divergence. These are pure functions, and ``reaction.py`` carries their decisions out."""

from dataclasses import dataclass, replace
from typing import Literal

from .._options import Reaction
from .._replay.step import UPDATING_STAGES
from .._report.records import Pin
from .._utils.wording import listed
from .state import new_pins

MOST_PINS = 24
WITHDRAWN = "the TF32 that the policy allowed is off from here on."
FALLING_BACK = "falling back: everything runs in FP32 from here on."
DROPPED = "The batch is left out of the update."
_RETRIED = "The step is taken again."
_SPEED_BACK = (
    'To get the speed back, start again with the code at fault marked strict_fp32, or pass on_divergence="pin".'
)

Action = Literal["warn", "raise", "withdraw", "pin", "fallback"]
"""A value of ``on_divergence``, with "auto" decided."""


@dataclass(frozen=True)
class Finding:
    """A confirmed divergence, and what the search has found out about it."""

    description: str
    """The warning's text, up to what the guard does about it."""
    stage: str = "train"
    step: int = 0
    harms_training: bool = False
    is_cured_by_flags: bool = False
    """Whether a replay without the policy's TF32 was free of the difference."""
    culprits: tuple[str, ...] = ()
    lines: frozenset[tuple[str, int]] = frozenset()
    """The file and the number of each line at fault."""
    has_fix: bool = False
    """Whether the search has found code whose marking would cure a new run."""
    pins: tuple[Pin, ...] = ()
    """The pins that would cure this run."""
    whole_step_pins: tuple[Pin, ...] = ()
    """For a step that lowers precision itself, the pins that undo all of that."""
    why_no_fallback: str = ""
    """Why FP32 flags and no autocast would not bring the step to FP32. Empty if they would."""
    has_raised: bool = False
    """Whether the real step has raised."""
    why_no_retry: str = ""
    """Why a step that has raised cannot be taken again. Empty if it can."""
    drops_batch: bool = False
    has_gradients: bool = False
    """Whether the real step's backward pass has run, so that a cure comes too late for its batch."""


@dataclass(frozen=True)
class Situation:
    """What the run has found and done before this divergence."""

    on_divergence: Reaction
    has_diverged: bool = False
    report_message: str = ""
    known_lines: frozenset[tuple[str, int]] = frozenset()
    pins: tuple[Pin, ...] = ()
    withdrew_tf32: bool = False
    has_told_only_of_logs: bool = False
    """Whether the one divergence so far was in a stage that does not change the weights."""
    why_no_cure: str = ""
    """Why an earlier divergence could not be cured."""
    needs_half: bool = False
    """Whether a kernel refuses float32 on any rank."""
    was_foreseen: bool = False
    """Whether the report already has this very text, on any rank."""
    was_announced: bool = False
    """Whether a rank that found this divergence alone has already warned of it."""
    explains_every_stage: bool = False


@dataclass(frozen=True)
class Cure:
    """A change of the precision in force."""

    kind: Literal["withdrawal", "pin", "fallback"]
    text: str
    """The sentence that tells the user of it."""
    pins: tuple[Pin, ...] = ()
    event: str = ""
    """The text of the report's event for a pin."""
    needs_whole_model: bool = False
    """Whether a fallback has no narrower fix to offer."""


@dataclass(frozen=True)
class Decision:
    """What to do about a divergence."""

    notice: Literal["divergence", "warning", "info", "none"]
    """How to tell the user: by the divergence warning or error, by a plain warning, or by a printed line."""
    message: str = ""
    report_message: str | None = None
    """The report's whole text from now on. None leaves the report as it is."""
    keeps_earlier_causes: bool = False
    saves_files: bool = False
    cure: Cure | None = None
    why_no_cure: str = ""
    has_told_only_of_logs: bool = False


def action_for(finding: Finding, on_divergence: Reaction) -> Action:
    """Return ``on_divergence``, with "auto" decided: it withdraws TF32 where that cures, and otherwise warns."""
    if on_divergence != "auto":
        return on_divergence
    return "withdraw" if finding.is_cured_by_flags else "warn"


def decide(finding: Finding, situation: Situation) -> Decision:
    """Decide on a divergence that all ranks know of."""
    action = action_for(finding, situation.on_divergence)
    if finding.has_raised and action == "warn" and situation.was_foreseen:
        # The check before the step has warned of this very failure.
        return Decision(
            "none", why_no_cure=situation.why_no_cure, has_told_only_of_logs=situation.has_told_only_of_logs
        )

    is_first = situation.was_announced or not situation.has_diverged
    follows_pins = situation.has_diverged and bool(situation.pins)
    follows_logs = situation.has_told_only_of_logs
    adds_a_stage = situation.explains_every_stage and action == "warn" and not (is_first or finding.has_raised)
    cure, why_no_cure = _choose_cure(finding, situation, action)
    decision = Decision(
        "none",
        report_message=situation.report_message,
        keeps_earlier_causes=follows_pins or follows_logs or adds_a_stage or situation.withdrew_tf32,
        cure=cure,
        why_no_cure=why_no_cure,
        has_told_only_of_logs=is_first and finding.stage not in UPDATING_STAGES,
    )
    if adds_a_stage and finding.lines <= situation.known_lines and not follows_logs:
        return decision
    if cure and cure.kind != "withdrawal" and follows_pins:
        return _as_further_cure(decision, finding, cure)

    message = _message(finding, action, cure, why_no_cure)
    if is_first or cure or follows_logs:
        decision = replace(decision, report_message=message)
    elif adds_a_stage or situation.withdrew_tf32:
        decision = replace(decision, report_message=f"{situation.report_message}\n{message}")
    if situation.was_announced and action != "raise":
        news = f"at step {finding.step} the other ranks learned of the divergence."
        if cure:
            news += f" {_cure_text(finding, cure)}"
        return replace(decision, notice="info", message=news, saves_files=True)
    return replace(decision, notice="divergence", message=message, saves_files=True)


def _choose_cure(finding: Finding, situation: Situation, action: Action) -> tuple[Cure | None, str]:
    """Return the cure for a divergence. Where one is asked for and none exists, return None and the reason."""
    if action in ("warn", "raise") or finding.why_no_retry:
        return None, situation.why_no_cure
    if action == "withdraw":
        return Cure("withdrawal", WITHDRAWN), situation.why_no_cure
    can_pin = bool(new_pins(finding.pins, situation.pins)) and len(situation.pins) < MOST_PINS
    if can_pin and (action == "pin" or finding.why_no_fallback):
        return _pin(finding), situation.why_no_cure
    if finding.why_no_fallback:
        return None, finding.why_no_fallback
    if situation.needs_half:
        return None, "A kernel refuses float32"
    text = f"pinning does not help, so {FALLING_BACK}" if action == "pin" else FALLING_BACK
    # No flag undoes a step's own casts. The narrow pins cover other steps that share the code.
    pins = (*finding.whole_step_pins, *finding.pins) if finding.whole_step_pins else ()
    return Cure("fallback", text, pins, needs_whole_model=not can_pin), situation.why_no_cure


def _pin(finding: Finding) -> Cure:
    event = f"pinned {listed(list(finding.culprits))}"
    if lines := [pin.name for pin in finding.pins if pin.statement]:
        event += f" at {listed(lines)}"
    return Cure("pin", f"{event} to FP32 from here on.", finding.pins, event)


def _as_further_cure(decision: Decision, finding: Finding, cure: Cure) -> Decision:
    """Tell of a cure that follows earlier pins in one line, as the user has had the whole warning."""
    text = f"the run differs from FP32 again at step {finding.step}: {_cure_text(finding, cure)}"
    return replace(
        decision,
        notice="warning" if cure.kind == "fallback" else "info",
        message=text,
        report_message=f"{decision.report_message}\n  then: {text}",
    )


def _message(finding: Finding, action: Action, cure: Cure | None, why_no_cure: str) -> str:
    """Return the whole warning: the description, and what the guard has done."""
    message = _description(finding, action)
    if cure is None:
        if why_no_cure:
            message += f"\n  action: none. No pin helps. {why_no_cure}, so the run cannot fall back to FP32."
        if finding.drops_batch:
            message += f" {DROPPED}"
        return message
    message += f"\n  action: {_cure_text(finding, cure)}"
    if finding.harms_training and finding.step:
        message += f" The steps before step {finding.step} were trained with the fault."
    elif finding.harms_training:
        message += " Nothing was trained with the fault."
    if cure.kind == "withdrawal" and finding.has_fix:
        message += f"\n    {_SPEED_BACK}"
    return message


def _description(finding: Finding, action: Action) -> str:
    """Return the finding's description, and for a step that cannot be saved by its cure, why not."""
    if finding.why_no_retry and action not in ("warn", "raise"):
        return f"{finding.description}\n  action: none. The step cannot be taken again, as {finding.why_no_retry}."
    return finding.description


def _cure_text(finding: Finding, cure: Cure) -> str:
    """Return the sentences about a cure, and about what becomes of the batch."""
    sentences = [cure.text]
    if finding.has_raised:
        sentences.append(_RETRIED)
    if finding.drops_batch or finding.has_gradients:
        sentences.append(DROPPED)
    return " ".join(sentences)


def decide_alone(finding: Finding, on_divergence: Reaction, own_pins: tuple[Pin, ...] = ()) -> Decision:
    """Decide on a divergence that only this rank has found. It is cured at once only if the step needs that.

    Args:
        finding: The divergence.
        on_divergence: The guard's option.
        own_pins: What this rank has already pinned on its own.
    """
    action = action_for(finding, on_divergence)
    message = _description(finding, action)
    is_retried = finding.has_raised and not finding.why_no_retry and action != "warn"
    cure = None
    if is_retried or finding.drops_batch:
        cure = _cure_alone(finding, action, own_pins)
        outcome = _RETRIED if is_retried else DROPPED
        message += f"\n  action: {cure.text} {outcome} The others follow at the next check of all ranks."
    elif action != "warn" and not finding.has_raised:
        message += "\n  action: it waits for the next check that all ranks make together."
    return Decision("divergence", message, report_message=message, cure=cure)


def _cure_alone(finding: Finding, action: Action, own_pins: tuple[Pin, ...]) -> Cure:
    if action == "withdraw":
        return Cure("withdrawal", f"on this rank {WITHDRAWN}")
    if set(finding.pins) <= set(own_pins):
        return Cure("fallback", "this rank goes on in FP32.")
    return Cure("pin", f"this rank has pinned {listed([pin.name for pin in finding.pins])} to FP32.", finding.pins)
