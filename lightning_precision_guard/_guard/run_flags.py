"""Keeps torch's flags, and the emulator, as the policy and the stage of one run ask."""

import warnings
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from .. import _flags
from .._emulator import emulate_tf32
from .._flags.override import FlagOverride, drop_stale_graphs, overrides_lock
from .._flags.program_choices import ProgramChoices, SetterCall
from .._flags.watch import FlagWatch
from .._policy import FP32, INHERIT, Policy, resolve_auto, switches_set_to
from .._strict import strict_state
from .._utils.patching import assign_shared
from .framework import RunSettings

_INDUCTOR_ADVICE = "TensorFloat32 tensor cores for float32 matrix multiplication available but not enabled"

_open_runs: list["RunFlags"] = []


def count_open_runs() -> int:
    return len(_open_runs)


def switches_off_by_program() -> set[str]:
    """Return those of "matmul" and "conv" that the program has turned off.

    A switch that only another guard has turned off does not count.
    """
    for flags in _open_runs:
        if flags.is_innermost:
            return set(flags.choices.turned_off)
    return _flags.turned_off()


class RunFlags:
    """Overrides the flags for a run, and notices when other code changes them.

    Args:
        settings: The settings of the run.
        off_in_parent: The switches that were off in the process that spawned this one, which starts with new flags.
    """

    def __init__(self, settings: RunSettings, off_in_parent: Iterable[str] = ()) -> None:
        options = settings.options
        self.settings = settings
        self.replaced = _flags.read().policy
        self.choices = ProgramChoices(switches_off_by_program().union(off_in_parent))
        self.undo = ExitStack()
        """The stack of everything that has to be undone when the run ends."""
        self.policy = options.policy_at(0)
        self.strict = False
        self.fast_flags = self.replaced
        """The policy with "auto" and "inherit" spelled out."""
        self.has_new_choice = False
        """Whether the program has changed what "auto" means since :meth:`accept_choice`."""
        self._accepted_flags = self.replaced
        self._strict_between_steps = "epoch_end" in options.strict_stages
        self._overrides: list[FlagOverride] = []
        self.watch = FlagWatch(self._follow_choice)
        try:
            last = self.undo.enter_context(ExitStack())
            if options.emulate:
                self.undo.enter_context(emulate_tf32("inherit"))
            _silence_inductor_advice(self.undo)
            self.undo.callback(self._release, 0)
            self.undo.callback(self._keep_changes, last)
            assign_shared(self.undo, strict_state.run, "stage_is_strict", False)
            assign_shared(self.undo, strict_state.run, "flags_stay_strict", False)
            _open_runs.append(self)
            self.undo.callback(_open_runs.remove, self)
            self.undo.callback(self.watch.stop)
            self.watch.start()
            self.set_policy(self.policy)
        except BaseException:
            self.undo.close()
            raise

    @property
    def is_innermost(self) -> bool:
        return bool(self._overrides) and self._overrides[-1].is_innermost

    @property
    def follows_program(self) -> bool:
        """Whether the flags are the program's own to change."""
        return self.settings.leaves_flags_to_program and self.policy == INHERIT

    @property
    def kept_off(self) -> list[str]:
        """The switches that "auto" leaves off, because the program has turned them off."""
        return [switch for switch in switches_set_to(self.policy, "auto") if switch in self.choices.turned_off]

    def _follow_choice(self, call: SetterCall) -> None:
        """Apply a write by the program to "auto" at once, so that it holds for the backward pass that follows."""
        self.choices.follow(call)
        self.fast_flags = self._spelled_out(self.policy)
        self.has_new_choice = self.fast_flags != self._accepted_flags

    def accept_choice(self) -> None:
        """Adopt ``fast_flags`` for the coming steps, and drop compiled graphs that would keep the old flags."""
        drop_stale_graphs(self._accepted_flags, self.fast_flags)
        self._accepted_flags = self.fast_flags
        self.has_new_choice = False

    def _keep_changes(self, last: ExitStack) -> None:
        """Have the present flags outlast the run, if they are the program's own to change."""
        self._release(1)
        if self.follows_program and self.is_innermost:
            last.callback(_flags.restore, _flags.snapshot())

    def _spelled_out(self, policy: Policy) -> Policy:
        """Replace "auto" by its meaning, and "inherit" by the flags that the run started with."""
        policy = resolve_auto(policy, self.choices.turned_off)
        matmul = self.replaced.matmul if policy.matmul == "inherit" else policy.matmul
        conv = self.replaced.conv if policy.conv == "inherit" else policy.conv
        return Policy(matmul, conv)

    def set_policy(self, policy: Policy) -> None:
        self._release(0)
        self.policy = policy
        self.fast_flags = self._spelled_out(policy)
        self._has_been_strict = False
        self._overrides.append(FlagOverride(resolve_auto(policy, self.choices.turned_off), "run"))
        self.accept_choice()
        self.set_strict(self.strict)

    @property
    def rests_in_fp32(self) -> bool:
        """Whether the flags are FP32 between the steps."""
        return self.strict or self.policy.train_only or self._strict_between_steps

    def set_strict(self, strict: bool) -> None:
        """Say whether the present stage is strict, and set the flags that it has between its steps."""
        self._release(1)
        self.strict = strict
        strict_state.run.stage_is_strict = strict
        if self.rests_in_fp32:
            before = _flags.read().policy
            self._overrides.append(FlagOverride(FP32, "part"))
            if not self._has_been_strict:  # Later on, the graphs compiled under FP32 are reused.
                self._has_been_strict = True
                drop_stale_graphs(before, FP32)
        strict_state.run.flags_stay_strict = strict or self.policy == FP32
        self._expected = self._own_flags()

    def _own_flags(self) -> tuple[str, ...] | None:
        """Return a fingerprint of the flags, or None while a ``precision_policy`` or another thread overrides them."""
        with overrides_lock:
            return _flags.fingerprint() if self.is_innermost else None

    def external_change(self) -> str | None:
        """Describe what other code has done to the flags since the last call, or return None."""
        if _flags.fingerprint() == self._expected or (now := self._own_flags()) is None:
            return None
        before = _flags.as_flags(self._expected or now)
        after = _flags.as_flags(now)
        self._expected = now
        switches = zip(after._fields, before, after, strict=True)
        changes = [f"{name} from {old} to {new}" for name, old, new in switches if old != new]
        if not changes:
            return None
        changes = [change for change in changes if not change.startswith("cpu_")] or changes
        author = f"the line {self.watch.last}" if self.watch.last else "other code"
        self.watch.writes.clear()
        return f"{author} changed {', '.join(changes)}"

    def _release(self, keep: int) -> None:
        """Release all but the first ``keep`` overrides, the latest first."""
        while len(self._overrides) > keep:
            self._overrides.pop().release()


def _silence_inductor_advice(undo: ExitStack) -> None:
    """Hide Inductor's advice to turn TF32 on.

    Inductor gives it whenever it compiles without TF32, as for a validation under "tf32-train".
    """
    warnings.filterwarnings("ignore", _INDUCTOR_ADVICE, UserWarning)
    undo.callback(_remove_filter, warnings.filters[0])


def _remove_filter(entry: object) -> None:
    with suppress(ValueError):  # A `catch_warnings` block that ended during the run has removed it.
        warnings.filters.remove(entry)  # type: ignore[attr-defined]
