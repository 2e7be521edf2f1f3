"""Keeps the policy, the strict stage, the marks and the emulator in force for one run."""

from contextlib import AbstractContextManager, ExitStack

from .. import _flags
from .._emulator import emulate_tf32
from .._flags.override import FlagOverride, drop_stale_graphs, overrides_lock, overriding
from .._flags.watch import FlagWatch
from .._options import Options
from .._policy import FP32, INHERIT, Policy
from .._strict import strict_state
from .._utils.patching import assign


class PolicyManager:
    """Holds the flags for a run, and notices when other code changes them.

    Args:
        is_added: Whether the program knows nothing of the guard. Under "inherit" the flags then stay the program's
            own to change, and its changes outlast the run.
    """

    def __init__(self, options: Options, is_added: bool) -> None:
        policy = options.policy_at(0)
        self._strict_between_steps, self.is_added = "epoch_end" in options.strict_stages, is_added
        self.replaced = _flags.read().policy
        self.undo = ExitStack()
        """Takes what has to be undone when the run ends."""
        self.policy, self.strict = policy, False
        self._overrides: list[FlagOverride] = []
        self._watch = FlagWatch()
        try:
            last = self.undo.enter_context(ExitStack())
            if options.emulate:
                self.undo.enter_context(emulate_tf32("inherit"))
            self.undo.callback(self._release, 0)
            self.undo.callback(self._keep_changes, last)
            assign(self.undo, strict_state.run, "stage_is_strict", False)
            assign(self.undo, strict_state.run, "holds_fp32", False)
            self.undo.callback(self._watch.stop)
            self._watch.start()
            self.set_policy(policy)
        except BaseException:
            self.undo.close()
            raise

    @property
    def follows_program(self) -> bool:
        """Whether a change of the flags by other code is as it should be."""
        return self.is_added and self.policy == INHERIT

    def _keep_changes(self, last: ExitStack) -> None:
        self._release(1)
        if self.follows_program and self._overrides and self._overrides[0].is_innermost:
            last.callback(_flags.restore, _flags.snapshot())

    def set_policy(self, policy: Policy) -> None:
        before = _flags.read()
        self._release(0)
        self.policy, self._has_been_strict = policy, False
        self._overrides.append(FlagOverride(policy))
        self._in_force = _flags.read().policy  # With "inherit" spelled out.
        drop_stale_graphs(before)
        self.set_strict(self.strict)

    @property
    def rests_in_fp32(self) -> bool:
        """Whether the flags are FP32 between the steps."""
        return self.strict or self.policy.train_only or self._strict_between_steps

    def applying(self, fast: bool) -> AbstractContextManager[None]:
        """The policy's flags or FP32's for a part of a batch. A strict stage stays strict."""
        return overriding(self._in_force if fast and not self.strict else FP32)

    def set_strict(self, strict: bool) -> None:
        self._release(1)
        self.strict = strict_state.run.stage_is_strict = strict
        if self.rests_in_fp32:
            before = _flags.read()
            self._overrides.append(FlagOverride(FP32))
            if not self._has_been_strict:  # From then on the stage finds its own graphs.
                self._has_been_strict = True
                drop_stale_graphs(before)
        strict_state.run.holds_fp32 = strict or self.policy == FP32
        self._expected = self._own_flags()

    def _own_flags(self) -> tuple[str, ...] | None:
        """The flags, unless a ``precision_policy`` of the user's, or another thread, holds them just now."""
        with overrides_lock:
            return _flags.fingerprint() if self._overrides[-1].is_innermost else None

    def external_change(self) -> str | None:
        """What other code did to the flags since the last call, if anything."""
        if _flags.fingerprint() == self._expected or (now := self._own_flags()) is None:
            return None
        before, after = _flags.as_flags(self._expected or now), _flags.as_flags(now)
        self._expected = now
        changes = [f"{name} from {a} to {b}" for name, a, b in zip(after._fields, before, after, strict=True) if a != b]
        if not changes:
            return None
        changes = [change for change in changes if not change.startswith("cpu_")] or changes
        author = f"the line {self._watch.last}" if self._watch.last else "other code"
        self._watch.writes.clear()
        return f"{author} changed {', '.join(changes)}"

    def _release(self, keep: int) -> None:
        while len(self._overrides) > keep:
            self._overrides.pop().release()
