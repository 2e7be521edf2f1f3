"""Runs one guard across all of its runs. The adapters report their steps to it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from .._locate.pins import Pinner
from .._options import Options
from .._records import Report
from .._replay.step import Step
from .beside_steps import BesideSteps
from .cast_record import CastRecord
from .context import RunContext
from .diagnosis import Diagnosis
from .guard_state import GuardState
from .handler import FailedStep
from .launch import Launch, write_record
from .loss_watch import LossWatch
from .policy_manager import PolicyManager, switches_off_by_program
from .retake import Retakes
from .run import PrecisionRun, mark_options
from .scheduler import CheckScheduler
from .spawn import SpawnStateFile
from .step_start import RealStep

_T = TypeVar("_T")


class Monitor:
    """Runs a guard: :meth:`open` sets the policy early, and :meth:`begin` follows once the model is whole.

    Outside a run, the methods for its steps do nothing.

    Args:
        is_added: Whether the guard came from outside the program, which knows nothing of it.
    """

    def __init__(self, options: Options, is_added: bool = False) -> None:
        self.options = options
        self.is_added = is_added
        self._record_file: Path | None = None
        self._saved = GuardState()
        self._spawn_file = SpawnStateFile()
        self._was_loaded = False
        self._manager: PolicyManager | None = None
        self.run: PrecisionRun | None = None
        self._scheduler: CheckScheduler | None = None
        self.beside: BesideSteps | None = None
        self._diagnosis: Diagnosis | None = None
        self._retakes: Retakes | None = None
        self._losses: LossWatch | None = None
        self._off_in_parent: list[str] = []
        self.casts = CastRecord()

    def to_plain(self) -> dict[str, Any]:
        """Return everything that outlasts a run, in built-in types."""
        plain: dict[str, Any] = {
            "options": asdict(self.options),
            "state": self.state_dict(),
            "time_share": self.report.time_share,
        }
        address = self._spawn_file.address if get_spawning_popen() else None  # Any other copy is a guard of its own.
        if get_spawning_popen():
            plain["off_in_parent"] = sorted(switches_off_by_program())
        return {**plain, "was_loaded": self._was_loaded, "spawn_file": address, "is_added": self.is_added}

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "Monitor":
        monitor = Monitor(Options.parse(plain["options"]), plain.get("is_added", False))
        monitor._adopt(plain)
        monitor._was_loaded = plain["was_loaded"]
        monitor._spawn_file = SpawnStateFile(plain["spawn_file"])
        monitor._off_in_parent = plain.get("off_in_parent", [])
        return monitor

    def __reduce__(self) -> tuple[Any, ...]:
        return Monitor.from_plain, (self.to_plain(),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle of release 0.1, which holds the objects themselves."""
        vars(self).update(vars(Monitor(state["options"])), _saved=state["_memory"], _was_loaded=state["_was_loaded"])

    def _adopt(self, plain: dict[str, Any]) -> None:
        self._saved = GuardState.from_state(plain["state"])
        self._saved.report.time_share = plain["time_share"]

    @property
    def saved(self) -> GuardState:
        """The guard's state. Between runs, it first takes in what a spawned rank 0 has sent back."""
        if self.run is None and (plain := self._spawn_file.receive()):
            self._adopt(plain)
        return self._saved

    @property
    def report(self) -> Report:
        return self.saved.report

    def open(self) -> ExitStack:
        """Set the policy, and return the stack that is closed when the run ends. Adapters add their patches to it."""
        self._manager = self._manager or PolicyManager(self._options_of_run(), self.is_added, self._off_in_parent)
        return self._manager.undo

    def mark_early(self, model: nn.Module, undo: ExitStack) -> None:
        """Apply those of the options' marks and pins that match already, for what runs before :meth:`begin`."""
        pinner = Pinner([model])
        mark_options(self.options, pinner, undo, complete=False)
        for pin in pinner.own_among(self.options.pins):
            pinner.pin(pin, undo)

    def _options_of_run(self) -> Options:
        """Return the options, with ``precision-guard run --emulate`` applied.

        Such a preflight has to see every fault, so it withdraws nothing.
        """
        options = self.options
        launch = Launch.current()
        if not (launch and launch.emulate):
            return options
        if options.on_divergence == "auto" and not self.is_added:  # An added guard has the command's own choice.
            options = replace(options, on_divergence="warn")
        return replace(options, emulate=True)

    def begin(
        self,
        context: RunContext,
        stage: str,
        epoch: int,
        step: int,
        strict_stages: tuple[str, ...] = (),
        complete: bool = True,
    ) -> None:
        """Start a run. ``complete`` says that the context already has all of its modules."""
        self.open()
        assert self._manager is not None
        model = type(context.modules[0]).__qualname__ if context.modules else None
        starts_over = (stage == "train" and step == 0) or self.saved.model not in (None, model)
        if starts_over and self.saved.report.events and not self._was_loaded:
            self._saved = GuardState()
        self._saved.model = model
        self._was_loaded = False
        self._record_file = context.launch.new_record_file() if context.launch else None
        self.run = PrecisionRun(self._options_of_run(), self._saved, self._manager, context, stage, strict_stages)
        self._scheduler = CheckScheduler(self.run, self._publish)
        self.beside = BesideSteps(self.run, self._scheduler)
        self._diagnosis = Diagnosis(self.run, self._scheduler)
        self._retakes = Retakes(self.run, self._scheduler, self._diagnosis) if self.run.options.cures else None
        self._losses = LossWatch(self.run, self._scheduler, self._diagnosis, self._retakes)
        self.run.start(epoch, step, complete)
        self._publish()

    def watches(self, stage: str) -> bool:
        """Return whether steps of this stage are checked, provided that they round anything."""
        return self.run is not None and stage not in self.run.strict_stages and self.run.has_shadow

    def is_validation_due(self, stream: str, number: int, is_last: bool = False) -> bool:
        """Return whether a validation that starts now is checked. Call it once for each validation."""
        return self._scheduler is not None and self._scheduler.is_validation_due(stream, number, is_last)

    @property
    def takes_whole_steps(self) -> bool:
        """Whether checks include the hooks and casts before a step. False once such a replay has failed."""
        return self._scheduler is not None and not self._scheduler.needs_plain_steps

    def wants_raw_batch(self, stage: str, stream: str, number: int, is_first: bool) -> bool:
        """Return whether to keep the coming batch, so that its step can be checked together with its batch hooks."""
        scheduler = self._scheduler
        return bool(scheduler and self.takes_whole_steps and scheduler.is_due(stage, stream, number, is_first))

    def before_step(self, stage: str, stream: str, number: int, is_first: bool, describe: Callable[[], Step]) -> None:
        """Check a step that is watched, if a check is due.

        Args:
            stage: "train", or another for a step without gradients.
            stream: Tells apart the steps whose values cannot be compared.
            number: The number of the training step.
            is_first: Whether it is the first of its stream in this training step, or in this validation.
            describe: Builds the :class:`Step`, which is too slow to do at every step.
        """
        if self._losses and self._losses.has_dropped:
            self._losses.clean_up()
        if self._scheduler and self._scheduler.is_due(stage, stream, number, is_first):
            self._scheduler.check(describe())

    def watch_loss(self, result: Any, real_step: RealStep, number: int) -> None:
        """React if the loss in ``result`` is not finite.

        On CUDA the reaction may wait for the next loss, or for :meth:`settle`.
        """
        if self._losses:
            self._losses.watch(result, real_step, number)

    def watch_skipped_batch(self, real_step: RealStep) -> None:
        """Note a training step that returned None in place of a loss, and diagnose it now and then."""
        if self._losses:
            self._losses.watch_skipped_batch(real_step)

    def note_unwatched_loss(self, is_half: bool) -> None:
        """Report that no check covers the training loss. ``is_half`` says that the loop has used autocast."""
        run = self.run
        scheduler = self._scheduler
        if run and scheduler and (run.rounds_training or is_half) and not scheduler.coverage.has_unwatched_loss:
            scheduler.coverage.has_unwatched_loss = True
            scheduler.publish()

    def watch_loops_loss(self, loss: Any, number: int, is_half: bool) -> None:
        """React if a loss that the loop has computed itself, where no replay can reach it, is not finite."""
        if self._losses and self._protects_updates(is_half):
            self._losses.watch(loss, None, number)

    def _protects_updates(self, is_half: bool) -> bool:
        """Return whether a batch may be dropped when its loss or gradient is not finite."""
        run = self.run
        return bool(run and run.can_cure and self.watches("train") and (run.options.pins_or_falls_back or not is_half))

    def before_update(self, real_step: RealStep | None, number: int, is_half: bool) -> None:
        """React if the loss or the gradients that an optimizer is about to use are not finite."""
        losses = self._losses
        if losses and losses.in_transit:
            losses.settle()
        if losses and losses.last_number != number and self._protects_updates(is_half):
            losses.watch_gradients(real_step, number)

    def settle(self) -> None:
        """Wait for the last loss. Call it before the weights change, when backward keeps the device busy."""
        if self._losses and self._losses.in_transit:
            self._losses.settle()

    def take(self, attempt: Callable[[], _T], arguments: Any, real_step: RealStep | None) -> _T:
        """Run the real step. If it raises because of precision, a run that cures applies the cure and runs it again."""
        if self._losses and self._losses.has_dropped:  # After a fallback no step is watched, so none has cleaned up.
            self._losses.clean_up()
        if self._retakes and real_step and self.run and self.run.can_cure:
            return self._retakes.take(attempt, arguments, real_step)
        return attempt()

    def note_update(self) -> None:
        """Count a backward pass or an optimizer's step. A real step that has begun one is not taken again."""
        if self._retakes:
            self._retakes.updates += 1
        if self.run and self._scheduler:
            self._scheduler.coverage.has_rounded_training |= self.run.rounds_training

    def on_error(self, failure: BaseException, step: Step) -> None:
        """Say whether precision is why the real step raised, when it is too late to take it again."""
        if self._diagnosis and self._diagnosis.may_explain(step, failure):
            self._diagnosis.of_exception(step, FailedStep(failure, "it failed after its forward pass"))

    def skip(self, reason: str, quietly: bool = False) -> None:
        if self._scheduler:
            self._scheduler.skip(reason, quietly=quietly)

    def close(self, completed: bool) -> None:
        """Undo everything. A second call does nothing."""
        try:
            if self._manager:
                self._manager.undo.close()
            if self._scheduler:
                self._scheduler.finish(completed)
        finally:
            self._manager = self.run = self._scheduler = self.beside = None
            self._diagnosis = self._retakes = self._losses = None
            self.casts = CastRecord()

    def _publish(self) -> None:
        """Send the state to the process that spawned this one, and the record to ``precision-guard run``."""
        if self._spawn_file.in_child and self.run and self.run.context.ranks.rank == 0:
            self._spawn_file.send({"state": self._saved.to_state(), "time_share": self._saved.report.time_share})
        if self._record_file and self._scheduler:
            write_record(self._record_file, self._scheduler.record())

    def state_dict(self) -> dict[str, Any]:
        return self.saved.to_state()

    def load_state_dict(self, state: dict[str, Any], keep_report: bool = False) -> None:
        """Load a checkpoint's state.

        ``keep_report`` keeps the present report, as when the best checkpoint of this guard's own fit is tested.
        """
        loaded = GuardState.from_state(state)
        if keep_report and self.saved.report.checks and self.saved.model == loaded.model:
            loaded.report = self._saved.report
        vars(self.saved).update(vars(loaded))
        self._was_loaded = self.run is None
