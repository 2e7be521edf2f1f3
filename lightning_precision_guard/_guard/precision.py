"""The precision in force during one run: setting it, changing it, and logging what it really is."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, get_args

import torch
from torch.compiler import is_dynamo_compiling

from .. import _flags
from .._check.formats import half_weight_type
from .._flags import environment
from .._flags.device_state import precision_state
from .._flags.override import FlagOverride, overriding
from .._options import Stage
from .._policy import FP32, Policy, switches_set_to, without_tf32
from .._replay.step import HOOK
from .._replay.thread_state import in_shadow, thread
from .._report.precision_state import PrecisionState, describe_measurement
from .._report.records import Event
from .._report.summary import UNCHECKED_FP8
from .._strict import float8, strict_state
from .._strict.region import HALF_WEIGHTS, is_marked
from .._utils.force_eager import outside_dynamo
from .._utils.patching import assign_shared
from .._utils.wording import listed
from .context import RunContext
from .run_flags import RunFlags
from .start_line import describe_auto, start_line

_T = TypeVar("_T")
_MOST_CHOICES_TOLD = 8  # A loop may make some of its calls inside a block without TF32, at every step.
_MOST_RANKS_NAMED = 8


class RunPrecision:
    """Keeps the policy of the present epoch and stage in force, and measures what the device makes of it."""

    def __init__(self, context: RunContext, flags: RunFlags) -> None:
        self._context = context
        self._options = context.options
        self._framework = context.framework
        self._state = context.state
        self._messenger = context.messenger
        self._flags = flags
        self._stage = context.main_stage
        self._epoch = 0
        self._asked = flags.policy
        """The policy that the options give for this epoch, whatever a cure has made of it."""
        self._fast_stages: set[str] = set()
        self._has_withdrawn_alone = False
        self._choices_told = 0

        self.strict_stages = _strict_stages(context)
        """The stages for which the flags are kept strict and the framework's autocast is off."""
        self.half = self._framework.half
        self.has_float8 = False
        self.measured: PrecisionState
        self.any_tf32 = False
        """Whether any rank's device rounds float32 under the policy."""
        self.has_shadow = False
        """Whether steps are replayed at all."""
        self.can_cure = False
        """Whether a divergence could change the precision now. It is the same on all ranks."""
        self.protects_updates = False
        """Whether a batch may be dropped when its loss or its gradient is not finite."""
        self.rounds_training = False
        """Whether the policy or the framework reduces the precision of a training step."""
        assign_shared(flags.undo, strict_state.run, "half_weights", None)
        assign_shared(flags.undo, strict_state.run, "warn_of_half_weights", self._warn_of_half_weights)

    def start(self, epoch: int, step: int) -> None:
        """Put the policy in force, and print the start line."""
        external_change = self._flags.external_change()
        self.resume(epoch, step)
        self._messenger.info(self._start_line())
        if external_change:
            self._warn_of_change(external_change)
        for conflict in environment.conflicts(self.measured.environment, self._asked, self.measured.tf32_matmul):
            self._messenger.warn_once(conflict, conflict)

    def _start_line(self) -> str:
        if reason := self._why_no_shadow():
            shadow = f"shadow off: {reason}"
        elif not (self.half or self.has_float8 or (self.is_reduced and self.is_fast(self._context.main_stage))):
            shadow = "shadow off: nothing runs in reduced precision here, unless a step lowers it itself"
        elif self._framework.cannot_replay:
            shadow = f"shadow off: {self._framework.cannot_replay}"
        else:
            shadow = "shadow on"
        return start_line(self._context, self._flags, self._asked, self.measured, self.strict_stages, shadow)

    def resume(self, epoch: int, step: int) -> None:
        """Put in force what was saved: the epoch's policy, less any cure."""
        state = self._state
        if self._options.on_divergence != "auto":  # The user has chosen otherwise, as by "pin" to get the speed back.
            state.withdrew_tf32 = False
        scores_trained_model = self._context.main_stage != "train" and state.trained_policy is not None
        self._epoch = state.trained_epoch if scores_trained_model else epoch
        self._apply(self._options.policy_at(self._epoch))
        self._measure(step, "start", jointly=True)
        self._compare_with_trained_policy()

    def _compare_with_trained_policy(self) -> None:
        """Warn if the model was trained under another policy than this run gives for the same epoch."""
        state = self._state
        asked_then = self._options.policy_at(state.trained_epoch)
        now = self.measured.policy if asked_then == self._asked else str(asked_then)
        if state.trained_policy not in (None, now) and not (state.fell_back or state.withdrew_tf32):
            text = f"the model was trained under policy '{state.trained_policy}', and this run uses '{now}'."
            self._messenger.warn_once("trained", text)

    def follow_weights(self) -> None:
        """Note the type of the weights. Call it whenever the framework's modules have changed."""
        framework = self._framework
        self.half = framework.half
        if not self.has_float8 and float8.may_use_float8(framework.modules):
            self.has_float8 = True
            self._flags.undo.enter_context(float8.bypass)  # For strict stages, and for a fallback.
            if self._options.shadow and float8.has_transformer_engine(framework.modules):
                self._context.writer.add_unchecked(UNCHECKED_FP8)
        self._update_summaries()
        if framework.casts_weights:
            strict_state.run.half_weights = self.half
        if self.strict_stages and (strict_state.run.half_weights or half_weight_type(framework.modules)):
            self._warn_of_half_weights()

    def _warn_of_half_weights(self) -> None:
        if not in_shadow():  # The search tries regions that the user never asked for.
            self._messenger.warn_once("half", HALF_WEIGHTS)

    def enter_stage(self, stage: str, step: int) -> None:
        self.follow_flags(step)
        self._stage = stage
        self._set_stage_flags()
        if not self._flags.rests_in_fp32 and _flags.read()._asdict() != self.measured.flags:
            self._measure(step, "flags", jointly=False)  # The end of a strict stage undid a change made during it.
        if stage == "train":
            self.note_training()

    def set_epoch(self, epoch: int, step: int) -> None:
        self._epoch = epoch
        if self._options.policy_at(epoch) != self._asked:
            self._apply(self._options.policy_at(epoch))
            self._measure(step, "schedule", jointly=True)
        self.note_training()

    def note_training(self) -> None:
        """Record the present policy and epoch as those that the model was trained under."""
        self._state.trained_policy = self.measured.policy
        self._state.trained_epoch = self._epoch

    def is_strict(self, stage: str) -> bool:
        """Return whether a stage runs wholly in strict FP32, without the framework's autocast."""
        return self._state.fell_back or stage in self.strict_stages

    def is_fast(self, stage: str) -> bool:
        """Return whether a stage runs under the policy's flags, and not in FP32."""
        is_outside_policy = stage != "train" and self._asked.train_only
        return not (is_outside_policy or self.is_strict(stage) or stage in self._options.strict_stages)

    def has_tf32_in(self, stage: str) -> bool:
        """Return whether a stage runs under TF32 on any rank."""
        return self.any_tf32 and self.is_fast(stage)

    @property
    def is_reduced(self) -> bool:
        """Whether anything rounds on any rank, outside the strict stages."""
        return self.any_tf32 or bool(self.half) or self.has_float8

    @property
    def has_tf32(self) -> bool:
        """Whether this rank's device rounds float32 under the policy."""
        measured = self.measured
        return measured.tf32_active or (measured.has_tf32 and (measured.tf32_matmul or measured.tf32_conv))

    @property
    def device_has_tf32(self) -> bool:
        """Whether this rank's device would round float32 if the flags allowed it."""
        return self.measured.has_tf32 or self.has_tf32 or self._options.emulate

    def flags_for(self, stage: str) -> AbstractContextManager[None]:
        """Return a context with the flags for a step, a backward pass, a transfer or the optimizer's work."""
        if not self._options.switches_flags:
            return nullcontext()
        return overriding(self._flags.fast_flags if stage in self._fast_stages else FP32, "part")

    def call_with_flags(self, stage: str, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Call a function under the flags of a stage. It does what :meth:`flags_for` does, in fewer Python calls."""
        if is_dynamo_compiling():  # Dynamo would drop the writes. A compiled optimizer's closure comes this way.
            result: _T = outside_dynamo(self.call_with_flags, stage, function, *args, **kwargs)
            return result
        if thread.replaying:  # A replay has set its own flags.
            return function(*args, **kwargs)
        override = FlagOverride(self._flags.fast_flags if stage in self._fast_stages else FP32, "part")
        setter_calls = self._flags.watch.calls
        try:
            return function(*args, **kwargs)
        finally:
            override.release(untouched=self._flags.watch.calls == setter_calls)

    def follow_flags(self, step: int) -> None:
        """Log and report what the program has done to the flags since the last step."""
        change = self._flags.external_change()
        if self._flags.has_new_choice and self._choices_told < _MOST_CHOICES_TOLD:
            self._choices_told += 1
            self._flags.accept_choice()
            self._measure(step, "flags", jointly=False)
            self._messenger.info(f"from step {step} on, {describe_auto(self._flags)}.")
        if change is None:
            return
        if self._asked.train_only:
            self._set_stage_flags()  # The work between the steps is not checked, so it must not stay on TF32.
        else:
            self._measure(step, "flags", jointly=False, as_they_are=True)
        self._warn_of_change(change)

    def _warn_of_change(self, change: str) -> None:
        """Warn that other code has changed the flags, unless the policy leaves them to the program."""
        if self._flags.follows_program or switches_set_to(self._asked, "auto"):
            return
        if self._asked.train_only:
            outcome = "The guard sets the policy's flags again."
        else:
            outcome = "The guard leaves the flags as they now are, and logs them."
        self._messenger.warn_once("flags", f"{change} during the run, against policy '{self._asked}'. {outcome}")

    def fall_back(self, step: int) -> None:
        """Run everything in strict FP32 from here on. Call it on every rank."""
        self._state.fell_back = True
        self._apply(self._asked)
        self._measure(step, "fallback", jointly=False)

    @property
    def flags_after_withdrawal(self) -> Policy | None:
        """The flags without the TF32 that the policy allows, or None if no such TF32 is in force on any rank."""
        withdrawn = without_tf32(self._asked)
        is_already_off = self._state.withdrew_tf32 or self._state.fell_back
        if withdrawn == self._asked or is_already_off or not self.any_tf32:
            return None
        return withdrawn

    def withdraw_tf32(self, step: int) -> None:
        """Take back the TF32 that the policy allows, in this and all later epochs. Call it on every rank."""
        self._state.withdrew_tf32 = True
        self._apply(self._asked)
        self._measure(step, "fallback", jointly=True)

    def withdraw_tf32_alone(self) -> None:
        """Take back the policy's TF32 on this rank only.

        The saved state is left as it is, since it has to stay the same on all ranks until the others learn of this.
        """
        self._has_withdrawn_alone = True
        self._apply(self._asked)

    def _apply(self, policy: Policy) -> None:
        """Put a policy in force, less what a fallback or a withdrawal has taken from it."""
        self._asked = policy
        if self._state.fell_back:
            policy = FP32
        elif self._state.withdrew_tf32 or self._has_withdrawn_alone:
            policy = without_tf32(policy)
        if policy != self._flags.policy:
            self._flags.set_policy(policy)
        self._flags.accept_choice()
        self._set_stage_flags()

    def _set_stage_flags(self) -> None:
        """Set the flags that the present stage has between its steps."""
        self._flags.set_strict(self.is_strict(self._stage))
        self._fast_stages = set() if self._flags.strict else {*filter(self.is_fast, get_args(Stage)), HOOK}

    def _update_summaries(self) -> None:
        """Recompute the attributes that are read at every step and seldom change."""
        can_withdraw = self._options.may_cure and self.flags_after_withdrawal is not None
        self.has_shadow = self._why_no_shadow() is None
        self.can_cure = self._options.pins_or_falls_back or can_withdraw
        self.protects_updates = self.can_cure and self.has_shadow and "train" not in self.strict_stages
        self.rounds_training = self.is_reduced and self.is_fast("train") and self._framework.dtype != torch.float64

    def _why_no_shadow(self) -> str | None:
        """Return why no step of this run is replayed, or None if the shadow is on."""
        if not self._options.shadow:
            return "shadow=False"
        if self._state.fell_back or self._framework.dtype == torch.float64:
            return "everything runs in full precision"
        return None

    def _measure(self, step: int, cause: Any, jointly: bool, as_they_are: bool = False) -> None:
        """Measure what the device does under the policy's flags, and record and log it.

        Args:
            step: The number of the training step.
            cause: The kind of the report's event.
            jointly: Whether all ranks make this call, so that they can compare their results.
            as_they_are: Whether to measure under the present flags, even between the steps.
        """
        ranks = self._framework.ranks
        is_masked = self._flags.rests_in_fp32 and not as_they_are
        with overriding(self._flags.fast_flags) if is_masked else nullcontext():
            self.measured = precision_state(self._framework.device)
        if jointly:
            description = f"policy '{self.measured.policy}', {describe_measurement(self.measured)}"
            has_tf32, descriptions = zip(*ranks.all_gather("state", (self.has_tf32, description)), strict=True)
            self.any_tf32 = any(has_tf32)
            self.compare_ranks(descriptions)
        elif not ranks.is_distributed:  # One rank must not start or stop checking on its own.
            self.any_tf32 = self.has_tf32
        text = f"policy {self.measured.policy}"
        if cause == "fallback":
            text = "all in FP32" if self._state.fell_back else "TF32 withdrawn"
        self._context.writer.set_precision_state(self.measured, self._options.emulate)
        self._context.writer.add_event(Event(step, cause, text))
        self._update_summaries()
        self.log(step)

    def agree_on_tf32(self, has_tf32: Iterable[bool]) -> None:
        """Update ``any_tf32`` from each rank's ``has_tf32``, as the program may have changed the flags."""
        self.any_tf32 = any(has_tf32)
        self._update_summaries()

    def compare_ranks(self, descriptions: Sequence[str]) -> None:
        """Warn once if the ranks describe their TF32 state differently."""
        ranks_by_description: dict[str, list[str]] = {}
        for rank, description in enumerate(descriptions):
            ranks_by_description.setdefault(description, []).append(str(rank))
        if len(ranks_by_description) > 1:
            groups = [
                f"rank {listed(ranks[:_MOST_RANKS_NAMED])}: {text}" for text, ranks in ranks_by_description.items()
            ]
            self._messenger.warn_once("ranks", f"the TF32 state differs between ranks ({'; '.join(groups)}).")

    def log(self, step: int, **readings: float | None) -> None:
        """Log the TF32 state that is in effect, together with those ``readings`` that are not None."""
        measured = self.measured
        state = self._state
        is_allowed = self.is_fast(self._context.main_stage)
        values = {
            "tf32_matmul": is_allowed and measured.tf32_matmul,
            "tf32_conv": is_allowed and measured.tf32_conv,
            "tf32_active": is_allowed and measured.tf32_active,
            "emulated": self._options.emulate,
            "diverged": state.report.diverged,
            **readings,
        }
        if self._options.pins_or_falls_back or state.has_cure:
            values["pinned"] = len({pin.scope for pin in state.pins})
            values["fallback"] = state.fell_back or state.withdrew_tf32
        self._messenger.log({name: float(value) for name, value in values.items() if value is not None}, step)


def _strict_stages(context: RunContext) -> tuple[str, ...]:
    """Return the stages that the options make strict, and those whose step is marked.

    A marked step makes its whole stage strict, which also covers the metrics' ``compute`` at its end. A loop of the
    user's own has no stages, so there each call is made strict on its own.
    """
    if context.framework.is_own_loop:
        return ()
    marked = [stage for stage, function in context.framework.step_functions.items() if is_marked(function)]
    return tuple(dict.fromkeys((*context.options.strict_steps, *marked)))
