"""One guard across all of its runs: its options, its saved state, and the run that is going on."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch import nn

from .._options import Options
from .._report.report import Report
from .._strict.region import call_strictly
from .context import RunContext
from .framework import Framework, RunSettings
from .framework_casts import FrameworkCasts
from .guarded_run import GuardedRun
from .marks import mark_early
from .messenger import Messenger
from .report_writer import ReportWriter
from .run_flags import RunFlags, count_open_runs, switches_off_by_program
from .spawn import ParentLink
from .state import GuardState


class Guard:
    """Starts and ends guarded runs, and keeps what outlasts them.

    A run starts in two steps. :meth:`open` sets the policy as early as possible, and :meth:`begin` follows once the
    model, its device and the ranks are known.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.run: GuardedRun | None = None
        """The run that has begun and has not been closed."""
        self.casts = FrameworkCasts()
        self._state = GuardState()
        self._was_loaded = False
        self._parent = ParentLink()
        self._off_in_parent: list[str] = []
        self._flags: RunFlags | None = None
        self._early_marks = ExitStack()

    @property
    def report(self) -> Report:
        return self._current_state().report

    @property
    def has_cure(self) -> bool:
        """Whether the guard has changed the precision of the model."""
        return self._current_state().has_cure

    @property
    def trained_epoch(self) -> int:
        """The epoch in which the model was last trained."""
        return self._current_state().trained_epoch

    @property
    def is_open(self) -> bool:
        return self._flags is not None

    @staticmethod
    def count_open() -> int:
        """Return the number of guards that are open in this process."""
        return count_open_runs()

    def open(self, settings: RunSettings) -> ExitStack:
        """Set the policy, and return a stack that is closed when the run ends. An adapter adds its patches to it."""
        self._flags = RunFlags(settings, self._off_in_parent)
        self._flags.undo.enter_context(self._early_marks)
        return self._flags.undo

    def mark_early(self, modules: Sequence[nn.Module]) -> None:
        """Apply those of the options' marks and pins that match already, for what runs before :meth:`begin`."""
        mark_early(self.options, modules, self._early_marks)

    def begin(self, framework: Framework, stage: str, epoch: int, step: int) -> GuardedRun:
        """Start the run of a guard that is open.

        Args:
            framework: The description of the framework.
            stage: What the run is for: "train", "validate", "test" or "predict".
            epoch: The epoch that it starts in.
            step: The number of its first training step.
        """
        assert self._flags is not None
        self._early_marks.close()
        if self._starts_over(framework, stage, step):
            self._state = GuardState()
        self._state.model = framework.model_name
        self._was_loaded = False
        messenger = Messenger(framework.output, framework.ranks.rank)
        context = RunContext(self._flags.settings, framework, stage, self._state, ReportWriter(self._state), messenger)
        self.run = GuardedRun(context, self._flags, self.casts, self._send_to_parent)
        self.run.start(epoch, step)
        return self.run

    def _starts_over(self, framework: Framework, stage: str, step: int) -> bool:
        """Return whether the state belongs to an earlier training or to another model, and was not loaded for this."""
        state = self._current_state()
        is_new_training = stage == "train" and step == 0
        is_other_model = state.model not in (None, framework.model_name)
        return (is_new_training or is_other_model) and bool(state.report.events) and not self._was_loaded

    def close(self, completed: bool) -> None:
        """Undo everything, and finish the run. A second call does nothing."""
        try:
            if self._flags:
                self._flags.undo.close()
            if self.run:
                self.run.finish(completed)
        finally:
            self._flags = None
            self.run = None
            self.casts = FrameworkCasts()

    def is_strict_call(self) -> bool:
        """Return whether ``strict_stages`` covers a call made now in a loop of the user's own.

        Only the grad mode tells training from scoring there.
        """
        stages = self.options.strict_steps
        if torch.is_grad_enabled():
            return "train" in stages
        return any(stage != "train" for stage in stages)

    def call_unchecked(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function of the user's own loop, in strict FP32 if ``strict_stages`` covers it."""
        if self.is_strict_call():
            return call_strictly(function, args, kwargs)
        return function(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return self._current_state().to_state()

    def load_state_dict(self, state_dict: dict[str, Any], keep_report: bool = False) -> None:
        """Load a checkpoint's state.

        ``keep_report`` keeps the present report, as when the best checkpoint of this guard's own fit is tested.
        """
        loaded = GuardState.from_state(state_dict)
        state = self._current_state()
        if keep_report and state.report.checks and state.model == loaded.model:
            loaded.report = state.report
        vars(state).update(vars(loaded))  # The parts of a run that is going on refer to this object.
        self._was_loaded = self.run is None

    def to_plain(self) -> dict[str, Any]:
        """Return everything that outlasts a run, in built-in types."""
        plain = {"options": asdict(self.options), **self._findings(), "was_loaded": self._was_loaded}
        if get_spawning_popen():
            return {**plain, "spawn_file": self._parent.address, "off_in_parent": sorted(switches_off_by_program())}
        return {**plain, "spawn_file": None}  # Any other copy is a guard of its own.

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "Guard":
        guard = Guard(Options.parse(plain["options"]))
        guard._adopt(plain)
        guard._was_loaded = plain["was_loaded"]
        guard._parent = ParentLink(plain["spawn_file"])
        guard._off_in_parent = plain.get("off_in_parent", [])
        return guard

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard.from_plain, (self.to_plain(),)

    def _findings(self) -> dict[str, Any]:
        """Return the state, together with the timing that a checkpoint leaves out."""
        return {"state": self.state_dict(), "time_share": self._state.report.time_share}

    def _adopt(self, findings: dict[str, Any]) -> None:
        self._state = GuardState.from_state(findings["state"])
        ReportWriter(self._state).set_time_share(findings["time_share"])

    def _current_state(self) -> GuardState:
        """Return the state. Between runs, first take in what a spawned rank 0 has sent back."""
        if self.run is None and (findings := self._parent.receive()):
            self._adopt(findings)
        return self._state

    def _send_to_parent(self) -> None:
        if self._parent.in_child:
            self._parent.send(self._findings())
