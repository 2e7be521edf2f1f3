"""The precision in force during one run: setting it, changing it, and reporting what it really is."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, TypeVar, get_args

import torch
from torch.compiler import is_dynamo_compiling

from .. import _flags
from .._check.formats import half_weight_type
from .._flags import environment
from .._flags.override import FlagOverride, overriding
from .._flags.probe import precision_state
from .._locate.pins import Pinner, describe_lost
from .._options import Options, Stage
from .._policy import FP32, Policy, switches_set_to, without_tf32
from .._records import Event, Pin, PrecisionState, portable
from .._replay.current import in_shadow, thread
from .._report.summary import describe_measurement
from .._strict import strict_state
from .._strict.functions import mark_function
from .._strict.modules import check_patterns, named_modules
from .._strict.region import HALF_WEIGHTS
from .._utils.force_eager import outside_dynamo
from .._utils.patching import assign
from .._utils.wording import listed
from .context import RunContext
from .guard_state import GuardState
from .policy_manager import PolicyManager
from .start_line import describe_auto, start_line

_T = TypeVar("_T")
_MOST_CHOICES_TOLD = 8  # A loop may make some of its calls inside a block without TF32, at every step.


def mark_options(options: Options, pinner: Pinner, undo: ExitStack, complete: bool) -> None:
    """Apply ``strict_modules`` and ``strict_functions``. Unless the model is ``complete``, a function may be absent."""
    for pattern in options.strict_modules:
        pinner.mark_modules(pattern, undo)
    for path in options.strict_functions:
        with nullcontext() if complete else suppress(ValueError):
            mark_function(pinner.resolve(path), undo)


class PrecisionRun:
    """Keeps the policy, the marks and the pins in force, and logs what the device really does.

    Args:
        main_stage: What the run is for: "train", "validate", "test" or "predict".
        strict_stages: The stages for which the flags are held strict and the framework's autocast is off.
    """

    def __init__(
        self,
        options: Options,
        saved: GuardState,
        manager: PolicyManager,
        context: RunContext,
        main_stage: str,
        strict_stages: tuple[str, ...],
    ) -> None:
        self.options = options
        self.saved = saved
        self.manager = manager
        self.context = context
        self.main_stage = self.stage = main_stage
        self.strict_stages = strict_stages
        self.epoch = 0
        self.half = context.half
        self.any_tf32 = False
        """Whether any rank's device rounds float32 under the policy."""
        self.needs_half = False
        """Whether a kernel refuses float32, so that the step cannot run wholly in FP32."""
        self.state: PrecisionState
        self.can_cure = False
        """Whether a divergence could change the precision now. It is the same on all ranks."""
        self.rounds_training = False
        """Whether the policy or the framework reduces the precision of a training step."""
        self.has_shadow = False
        """Whether steps are replayed at all."""
        self._fast_stages: set[str] = set()
        self._has_withdrawn_alone = False
        self._choices_told = 0
        self._marks = manager.undo.enter_context(ExitStack())
        self.asked = manager.policy
        """The policy that the options give for this epoch, whatever a cure has made of it."""
        self._switches_flags = options.switches_flags
        assign(manager.undo, strict_state.run, "half_weights", None)
        assign(manager.undo, strict_state.run, "tell_half_weights", self._tell_half_weights)

    def _tell_half_weights(self) -> None:
        if not in_shadow():  # The search tries regions that the user never asked for.
            self.context.warn_once("half", HALF_WEIGHTS)

    def start(self, epoch: int, step: int, complete: bool) -> None:
        external_change = self.manager.external_change()
        self.mark(complete)
        self.resume(epoch, step)
        self.context.info(start_line(self))
        if external_change:
            self._tell_of(external_change)
        for conflict in environment.conflicts(self.state.environment, self.asked, self.state.tf32_matmul):
            self.context.warn_once(conflict, conflict)

    def resume(self, epoch: int, step: int) -> None:
        """Put in force what was saved: the epoch's policy, or a fallback."""
        saved = self.saved
        trained_policy = saved.trained_policy
        trained_epoch = saved.trained_epoch
        if self.options.on_divergence != "auto":  # The user has chosen otherwise, as by "pin" to get the speed back.
            saved.withdrew_tf32 = False
        self.epoch = epoch if self.main_stage == "train" or trained_policy is None else trained_epoch
        self._apply(self.options.policy_at(self.epoch))
        self._observe(step, "start", jointly=True)
        asked_then = self.options.policy_at(trained_epoch)
        now = self.state.policy if asked_then == self.asked else str(asked_then)
        if trained_policy not in (None, now) and not (saved.fell_back or saved.withdrew_tf32):
            self.context.warn_once(
                "trained", f"the model was trained under policy '{trained_policy}', and this run uses '{now}'."
            )

    def mark(self, complete: bool = False) -> None:
        """Apply the strict options and the pins.

        ``complete`` says that the context has all of its modules, so that each name has to match.
        """
        options = self.options
        context = self.context
        pinner = Pinner(self.context.modules, self.context.near)
        if complete:
            modules = {name: module for root in context.modules for name, module in named_modules(root).items()}
            check_patterns(options.strict_modules, modules)
        mark_options(options, pinner, self._marks, complete)
        given = pinner.own_among(options.pins)
        self.saved.add_pins(given)
        lost = [pin for pin in self.saved.pins if not pinner.pin(pin, self._marks) and complete]
        # An added guard gives the same pins to every model of the program, and only some have the submodule.
        needed = portable(pin for pin in given if not (self.manager.is_added and pin.scope.kind == "module"))
        if missing := [pin for pin in portable(lost) if pin in needed]:
            raise ValueError(f"pins: {describe_lost(missing)}")
        for pin in lost:
            origin = "" if pin in given else " of the checkpoint"
            context.warn_once(f"pin {pin}", f"a pin{origin} is left out. {describe_lost([pin])}")
        self.half = context.half
        self._update_summaries()
        if context.casts_weights:
            strict_state.run.half_weights = self.half
        if self.strict_stages and (strict_state.run.half_weights or half_weight_type(context.modules)):
            self._tell_half_weights()

    def enter_stage(self, stage: str, step: int) -> None:
        self.watch_flags(step)
        self.stage = stage
        self._set_strict()
        if not self.manager.rests_in_fp32 and _flags.read()._asdict() != self.state.flags:
            self._observe(step, "flags", jointly=False)  # The end of a strict stage undid a change made during it.
        if stage == "train":
            self.note_training()

    def is_strict(self, stage: str) -> bool:
        return self.saved.fell_back or stage in self.strict_stages

    def is_fast(self, stage: str) -> bool:
        """Return whether a stage runs under the policy's flags, and not in FP32."""
        between = stage != "train" and self.asked.train_only
        return not (between or self.is_strict(stage) or stage in self.options.strict_stages)

    def flags_for(self, stage: str) -> AbstractContextManager[None]:
        """Return a context that holds the flags for a step, a backward pass, a transfer or the optimizer's work."""
        return overriding(self._flags_of(stage), "part") if self._switches_flags else nullcontext()

    def _flags_of(self, stage: str) -> Policy:
        return self.manager.fast_flags if stage in self._fast_stages else FP32

    def call_with_flags(self, stage: str, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Call a function under the flags of a stage. It does what :meth:`flags_for` does, in fewer Python calls."""
        if is_dynamo_compiling():  # Dynamo would drop the writes. A compiled optimizer's closure comes this way.
            return outside_dynamo(self.call_with_flags, stage, function, *args, **kwargs)
        if thread.replaying:  # A replay has set its own flags.
            return function(*args, **kwargs)
        hold = FlagOverride(self.manager.fast_flags if stage in self._fast_stages else FP32, "part")
        setter_calls = self.manager.watch.calls
        try:
            return function(*args, **kwargs)
        finally:
            hold.release(untouched=self.manager.watch.calls == setter_calls)

    def set_epoch(self, epoch: int, step: int) -> None:
        self.epoch = epoch
        if self.options.policy_at(epoch) != self.asked:
            self._apply(self.options.policy_at(epoch))
            self._observe(step, "schedule", jointly=True)
        self.note_training()

    def note_training(self) -> None:
        """Record the present policy and epoch as those that the model was trained under."""
        self.saved.trained_policy = self.state.policy
        self.saved.trained_epoch = self.epoch

    def watch_flags(self, step: int) -> None:
        """Log and report what the program has done to the flags since the last step."""
        change = self.manager.external_change()
        if self.manager.has_new_choice and self._choices_told < _MOST_CHOICES_TOLD:
            self._choices_told += 1
            self.manager.accept_choice()
            self._observe(step, "flags", jointly=False)
            self.context.info(f"from step {step} on, {describe_auto(self.manager)}.")
        if change and self.asked.train_only:
            self._set_strict()  # The work between the steps is not checked, so it must not stay on TF32.
        elif change:
            self._observe(step, "flags", jointly=False, as_they_are=True)
        if change:
            self._tell_of(change)

    def _tell_of(self, change: str) -> None:
        """Warn that other code has changed the flags, unless the policy leaves them to the program."""
        if self.manager.follows_program or switches_set_to(self.asked, "auto"):
            return
        if self.asked.train_only:
            outcome = "The guard sets the policy's flags again."
        else:
            outcome = "The guard leaves the flags as they now are, and logs them."
        self.context.warn_once("flags", f"{change} during the run, against policy '{self.asked}'. {outcome}")

    def pin(self, pins: list[Pin]) -> None:
        self.pin_unsaved(pins)
        self.saved.add_pins(pins)

    def pin_unsaved(self, pins: list[Pin]) -> None:
        """Put pins in force without adding them to the saved state."""
        pinner = Pinner(self.context.modules, self.context.near)
        for pin in pins:
            pinner.pin(pin, self._marks)

    def fall_back(self, step: int) -> None:
        self.saved.fell_back = True
        self._apply(self.asked)
        self._observe(step, "fallback", jointly=False)

    @property
    def flags_after_withdrawal(self) -> Policy | None:
        """The flags without the TF32 that the policy allows, or None if no such TF32 is in force on any rank."""
        withdrawn = without_tf32(self.asked)
        if withdrawn == self.asked or self.saved.withdrew_tf32 or self.saved.fell_back or not self.any_tf32:
            return None
        return withdrawn

    def withdraw_tf32(self, step: int) -> None:
        """Take back the TF32 that the policy allows, in this and all later epochs. Call it on every rank."""
        self.saved.withdrew_tf32 = True
        self._apply(self.asked)
        self._observe(step, "fallback", jointly=True)

    def withdraw_tf32_alone(self) -> None:
        """Take back the policy's TF32 on this rank only.

        The saved state is left as it is, since it has to stay the same on all ranks until the others learn of this.
        """
        self._has_withdrawn_alone = True
        self._apply(self.asked)

    def _apply(self, policy: Policy) -> None:
        """Put a policy in force, less what a fallback or a withdrawal has taken from it."""
        self.asked = in_force = policy
        if self.saved.fell_back:
            in_force = FP32
        elif self.saved.withdrew_tf32 or self._has_withdrawn_alone:
            in_force = without_tf32(policy)
        if in_force != self.manager.policy:
            self.manager.set_policy(in_force)
        self.manager.accept_choice()
        self._set_strict()

    def _set_strict(self) -> None:
        """Hold the flags that the present stage has between its steps."""
        self.manager.set_strict(self.is_strict(self.stage))
        self._fast_stages = set() if self.manager.strict else set(filter(self.is_fast, get_args(Stage)))

    def _update_summaries(self) -> None:
        """Recompute ``has_shadow``, ``can_cure`` and ``rounds_training``, which are read often and seldom change."""
        can_withdraw = self.options.cures and self.flags_after_withdrawal is not None
        self.has_shadow = self.why_no_shadow() is None
        self.can_cure = self.options.pins_or_falls_back or can_withdraw
        self.rounds_training = self.is_reduced and self.is_fast("train") and self.context.dtype != torch.float64

    def _observe(self, step: int, cause: str, jointly: bool, as_they_are: bool = False) -> None:
        """Probe the device under the policy's flags, or under the flags ``as_they_are``, and log what it does."""
        ranks = self.context.ranks
        report = self.saved.report
        is_masked = self.manager.rests_in_fp32 and not as_they_are
        with overriding(self.manager.fast_flags) if is_masked else nullcontext():
            self.state = state = precision_state(self.context.device)
        if jointly:
            states = ranks.all_gather(
                "state", (self.has_tf32, f"policy '{state.policy}', {describe_measurement(state)}")
            )
            self.any_tf32 = any(has_tf32 for has_tf32, _ in states)
            self.compare_ranks([description for _, description in states])
        elif not ranks.is_distributed:  # One rank must not start or stop checking on its own.
            self.any_tf32 = self.has_tf32
        report.state = state
        report.emulated = self.options.emulate
        text = f"policy {state.policy}"
        if cause == "fallback":
            text = "all in FP32" if self.saved.fell_back else "TF32 withdrawn"
        self.saved.add_event(Event(step, cause, text))
        self._update_summaries()
        self.log(step)

    @property
    def is_reduced(self) -> bool:
        """Whether anything rounds on any rank, outside the strict stages."""
        return self.any_tf32 or bool(self.half)

    @property
    def has_tf32(self) -> bool:
        """Whether this rank's device rounds float32 under the policy."""
        state = self.state
        return state.tf32_active or (state.has_tf32 and (state.tf32_matmul or state.tf32_conv))

    def agree_on_tf32(self, has_tf32: Iterable[bool]) -> None:
        """Update ``any_tf32`` from each rank's ``has_tf32``, as the program may have changed the flags."""
        self.any_tf32 = any(has_tf32)
        self._update_summaries()

    def compare_ranks(self, descriptions: list[str]) -> None:
        """Warn once if the ranks describe their TF32 state differently."""
        if len(set(descriptions)) > 1:
            groups = {text: [str(r) for r, own in enumerate(descriptions) if own == text] for text in descriptions}
            parts = "; ".join(f"rank {listed(ranks[:8])}: {text}" for text, ranks in groups.items())
            self.context.warn_once("ranks", f"the TF32 state differs between ranks ({parts}).")

    def log(self, step: int, **readings: float | None) -> None:
        state = self.state
        saved = self.saved
        allowed = self.is_fast(self.main_stage)
        values = {
            "tf32_matmul": allowed and state.tf32_matmul,
            "tf32_conv": allowed and state.tf32_conv,
            "tf32_active": allowed and state.tf32_active,
            "emulated": self.options.emulate,
            "diverged": saved.report.diverged,
            **readings,
        }
        if self.options.pins_or_falls_back or saved.has_cure:
            values["pinned"] = len({pin.scope for pin in saved.pins})
            values["fallback"] = saved.fell_back or saved.withdrew_tf32
        self.context.log({name: float(value) for name, value in values.items() if value is not None}, step)

    def why_no_shadow(self) -> str | None:
        """Return why no step of this run is replayed, or None if the shadow is on."""
        if not self.options.shadow:
            return "shadow=False"
        if self.saved.fell_back or self.context.dtype == torch.float64:
            return "everything runs in full precision"
        return None
