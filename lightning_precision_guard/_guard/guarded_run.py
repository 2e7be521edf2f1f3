"""The guarded run: the one object that owns a step."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from .._flags.autocast import autocast_dtype
from .._replay.step import Call, Position
from .._replay.thread_state import thread
from . import watched_loss
from .cadence import Cadence
from .checker import Checked, Checker
from .context import RunContext
from .failures.diagnosis import Diagnosis
from .failures.loss_watch import LossWatch
from .failures.retry import Retries
from .failures.unexplained_loss import UnexplainedLoss
from .framework import RawBatch
from .framework_casts import FrameworkCasts
from .hook_checks import HookChecks
from .loop_recording import LoopRecording
from .marks import RunMarks
from .precision import RunPrecision
from .probes import ProbeTools, make_probes
from .reaction import Reactor
from .recorded_checks import RecordedChecks
from .run_flags import RunFlags
from .step_recording import StepRecording
from .steps import RealStep, StepBuilder
from .tally import Tally

_T = TypeVar("_T")


class _CurrentStep(threading.local):
    """The real step that this thread is in. Under a Trainer it lasts until its batch ends."""

    step: RealStep | None = None


class GuardedRun:
    """One fit, validation, test, prediction or loop under a guard.

    An adapter hands each step to :meth:`call`, and tells the run what happens between the steps. Unless a method says
    otherwise, the adapter calls it on every rank.
    """

    def __init__(
        self, context: RunContext, flags: RunFlags, casts: FrameworkCasts, send_to_parent: Callable[[], None]
    ) -> None:
        self._context = context
        self._framework = context.framework
        self._is_own_loop = context.framework.is_own_loop
        self._switches_flags = context.options.switches_flags
        self._current = _CurrentStep()
        self._loop_uses_autocast = False
        self._is_training = False
        self._last_updated_step = -1
        self._updated_steps = -1
        """The number of this run's steps that had an update before the present one."""

        precision = RunPrecision(context, flags)
        marks = RunMarks(context, flags.undo)
        steps = StepBuilder(context.framework, precision, casts)
        cadence = Cadence(context.options.check_every_n_steps, context.state)
        tally = Tally(context, precision, send_to_parent)
        reactor = Reactor(context, precision, marks, cadence, tally)
        unexplained_loss = UnexplainedLoss(context, precision, tally)
        checker = Checker(context, precision, cadence, tally, reactor, unexplained_loss)
        self._diagnosis = Diagnosis(context, precision, steps, checker, reactor, tally)
        self._retries = Retries(context, self._diagnosis, reactor, tally, flags.undo)
        self._losses = LossWatch(context, precision, self._diagnosis, self._retries, unexplained_loss, flags.undo)
        self._probes = make_probes(ProbeTools(context, precision, steps, cadence, checker, reactor, tally))
        recorded_checks = RecordedChecks(context, steps, checker, self._losses)
        self._step_recording = StepRecording(context.framework, checker, recorded_checks)
        self._loop_recording = LoopRecording(context.framework, cadence, checker, recorded_checks, tally)
        self._hook_checks = HookChecks(context, precision, steps, checker, tally)
        flags.undo.callback(self._loop_recording.end)
        self._precision = precision
        self._marks = marks
        self._steps = steps
        self._cadence = cadence
        self._tally = tally
        self._checker = checker

    def call(
        self,
        function: Callable[[], _T],
        call: Call,
        position: Position,
        raw_batch: RawBatch | None = None,
        is_watched: bool = True,
    ) -> _T:
        """Run one step: check it if that is due, run it, explain a failure, and watch its loss.

        Args:
            function: Runs the real step.
            call: The same step in the form in which it is replayed.
            position: Where in the run it comes.
            raw_batch: Its batch from before the framework's hooks, if :meth:`wants_raw_batch` asked for it.
            is_watched: False for a step that only gets its flags, such as one that the adapter has made strict.
        """
        if thread.replaying:
            return function()
        precision = self._precision
        precision.follow_flags(position.number)
        if self._marks.recent_starts:
            self._marks.note_step(position.number)
        if self._losses.has_dropped:
            self._losses.clean_up()
        if self._switches_flags:
            function = partial(precision.call_with_flags, position.stage, function)
        if not (is_watched and precision.has_shadow) or position.stage in precision.strict_stages:
            return function()

        step = self._loop_step(call, position) if self._is_own_loop else RealStep(call, position)
        if self._cadence.is_due(position) and not self._check_by_running_again(step, raw_batch):
            function = partial(self._step_recording.record, function, step)
        outer_step = self._current.step
        self._current.step = step
        try:
            result = self._retries.run(function, step) if precision.can_cure else function()
        except Exception as failure:
            self.explain(failure)
            raise
        finally:
            if self._is_own_loop:
                self._current.step = outer_step
        if step.gives_loss and not (step.has_run_backward or self._step_recording.pending):
            self._losses.watch(result, step, position.number)
        return result

    def _loop_step(self, call: Call, position: Position) -> RealStep:
        """Return the real step for a call in the user's own loop, which may have opened an autocast around it."""
        autocast = autocast_dtype()
        if position.stage == "train":
            self._loop_uses_autocast = autocast is not None
        return RealStep(call, position, autocast, gives_loss=call.compares != "outputs")

    def _check_by_running_again(self, real_step: RealStep, raw_batch: RawBatch | None) -> bool:
        """Check a step before it runs. Return False if its code is not safe to run again, so that it is recorded."""
        stream = real_step.position.stream
        step = self._steps.build(real_step)
        can_record = not (self._framework.frees_weights or self._framework.cannot_replay)
        if can_record and (stream in self._step_recording.streams or not step.call.can_run_again):
            return False
        if not step.call.can_run_again:
            self._checker.skip("the step can be neither run again nor recorded, as its model is sharded", step)
            return True
        if self._checker.replays_hooks_and_casts:
            step = self._steps.with_hooks_and_casts(step, raw_batch)
        if self._checker.check(step, has_other_way=can_record) is not Checked.NEEDS_OTHER_WAY:
            return True
        self._step_recording.streams.add(stream)
        return False

    def call_in_loop(self, function: Callable[[], _T], call: Call, position: Position, is_watched: bool) -> _T:
        """Run a call of the user's own loop as a step, and record the loop's code after it if a check is due.

        A module that is called for training gives no loss, so it is checked together with the code that computes one.
        """
        loop = self._loop_recording
        trains = position.stage == "train"
        leads_to_loss = trains and call.compares == "outputs"
        loop.end_if_over(position, leads_to_loss)
        if leads_to_loss and is_watched and self._precision.has_shadow and not self._framework.cannot_replay:
            loop.start_if_due(position)
            # Until the loop is known to train, the module's outputs may be all that can be compared.
            if self._is_training or any(True for _ in self._framework.optimizers()):
                position = replace(position, starts=None)
        step = partial(self.call, function, call, position, is_watched=is_watched)
        return loop.call(step, call, needs_grad=trains)

    def call_hook(self, real_call: Callable[[], _T], hook: Callable[..., object], name: str, position: Position) -> _T:
        """Run one of the user's hooks, and check what it rounds if that is due. Any rank may call it alone."""
        is_recorded = self._step_recording.recorder or self._loop_recording.recorder
        if thread.replaying or is_recorded or not (self._precision.has_shadow and self._cadence.is_due(position)):
            return real_call()
        return self._hook_checks.call(real_call, hook, name, position)

    def explain(self, failure: BaseException) -> None:
        """Say whether precision is why the present step has raised, when it is too late to take it again."""
        if step := self._current.step:
            self._diagnosis.of_late_exception(step, failure)

    # The start and the end

    def start(self, epoch: int, step: int) -> None:
        """Put the marks and the policy in force, and print the start line."""
        self.mark(has_all_modules=not self._is_own_loop)
        self._precision.start(epoch, step)
        self._tally.publish()

    def resume(self, epoch: int, step: int) -> None:
        """Put in force what a checkpoint has brought during the run."""
        self._precision.resume(epoch, step)
        self.mark(has_all_modules=False)

    def mark(self, has_all_modules: bool) -> None:
        """Apply the strict options and the pins to the framework's modules as they are now.

        Raises:
            ValueError: If all modules are there, and a name or a given pin matches nothing.
        """
        self._marks.apply(has_all_modules)
        self.follow_weights()

    def follow_weights(self) -> None:
        """Note the type in which the framework now keeps or gathers the weights."""
        self._precision.follow_weights()

    def finish(self, completed: bool) -> None:
        """Publish the final report and, if the run has completed, print its closing line."""
        self._tally.finish(completed)

    # Stages, epochs and flags

    def enter_stage(self, stage: str, step: int) -> None:
        """Switch to a stage whose loop starts or resumes."""
        self.check_pending_loss()
        self._precision.enter_stage(stage, step)
        if stage == "train":  # A sanity check or a validation may have emptied it.
            self._context.messenger.refill_mirror()

    def set_epoch(self, epoch: int, step: int) -> None:
        """Apply the policy that the schedule gives for an epoch."""
        self._precision.set_epoch(epoch, step)

    def note_training(self) -> None:
        """Record the present policy and epoch as those that the model was trained under."""
        self._precision.note_training()

    def with_flags(self, stage: str) -> Callable[..., Any]:
        """Return a function that calls ``function(*args, **kwargs)``, given as its arguments, under a stage's flags."""
        return partial(self._precision.call_with_flags, stage)

    def flags_for(self, stage: str) -> AbstractContextManager[None]:
        """Return a context with the flags of a stage. It does nothing in a replay, which has its own."""
        return nullcontext() if thread.replaying else self._precision.flags_for(stage)

    # Between the steps

    def before_backward(self, loss: Any, number: int, is_in_watched_call: bool = True) -> None:
        """Look at a loss whose step has yet to return, or that comes from no step.

        Args:
            loss: The loss that is about to be differentiated.
            number: The number of the training step.
            is_in_watched_call: False for a backward pass that the user's own loop runs between its watched calls.
        """
        self._note_update()
        step = self._current.step
        # A recording's check finds a loss that is not finite too, and names its line.
        recording = self._step_recording.recorder or self._step_recording.pending or self._loop_recording.recorder
        is_recorded = recording and not self._framework.has_engine  # It would be too late to drop an engine's batch.
        if step and step.gives_loss:
            step.has_run_backward = True
            if not is_recorded:
                self._losses.watch(loss, step, number)
        elif not (is_in_watched_call or watched_loss.is_watched(loss)):
            if not watched_loss.is_made_of_watched_losses(loss):
                self._note_unwatched_loss()
            if not is_recorded:
                self._losses.watch_loop_loss(loss, number, self._loop_uses_autocast)

    def note_watched_result(self, result: Any) -> None:
        """Remember that a watched function has returned this, so that its loss is not named as unchecked."""
        watched_loss.tag_as_watched(result)

    def note_skipped_batch(self) -> None:
        """Note that the present training step has returned None, as many do for a loss that is not finite."""
        if step := self._current.step:
            self._losses.watch_skipped_batch(step)

    def check_pending_loss(self) -> None:
        """Check a recorded step, and wait for a loss on its way from a CUDA device. Call it after backward."""
        self._step_recording.check_pending()
        if self._losses.in_transit:
            self._losses.check_pending()

    def before_update(self, optimizer: Any, number: int, has_gradients: bool = True) -> None:
        """Keep gradients that are not finite from an optimizer, and run the probes that are due.

        ``has_gradients`` is False for an optimizer that has yet to call its closure.
        """
        if self._step_recording.pending:
            self._step_recording.check_pending()
        self._note_update()
        step = self._current.step
        # Outside a watched step, a Trainer updates only for its Tuner.
        if has_gradients and self._precision.protects_updates and (step or self._is_own_loop):
            self._losses.watch_gradients(optimizer, step, number, self._loop_uses_autocast)
        if self._losses.in_transit:
            self._losses.check_pending()
        if not has_gradients:
            return
        if recorder := self._step_recording.recorder or self._loop_recording.recorder:
            recorder.pause()  # It would copy all that the optimizer writes.
        if step:
            step.has_run_backward = True
        if number != self._last_updated_step:
            self._last_updated_step = number
            self._updated_steps += 1
        for probe in self._probes:
            if self._updated_steps >= probe.next_update:
                probe.before_update(optimizer, number, self._updated_steps)

    def after_update(self) -> None:
        """Go on with a recording that :meth:`before_update` has paused, or end it."""
        if self._step_recording.recorder:
            self._step_recording.recorder.resume_after_update()
        else:
            self._loop_recording.after_update()

    def _note_update(self) -> None:
        """Count a backward pass or an optimizer's step. A real step that has begun one is not taken again."""
        self._is_training = True
        self._retries.updates += 1
        self._tally.coverage.has_rounded_training |= self._precision.rounds_training

    def end_batch(self, stage: str, index: int) -> None:
        """End the present step, now that its backward pass and its update are over."""
        if self._step_recording.pending:
            self._step_recording.check_pending()
        self._current.step = None
        if self._precision.half:
            for probe in self._probes:
                probe.after_batch(stage, index)

    def end_epoch(self, stage: str, number: int) -> None:
        """Share any cure between the ranks, and run the probes. Call it while the metrics hold the epoch's state."""
        ranks = self._framework.ranks
        # The next checkpoint should hold a cure that only one rank has needed. A rank without batches never arrives.
        if self._precision.can_cure and ranks.is_distributed and ranks.try_barrier(f"cures of {stage}/{number}", True):
            self._checker.share_cures(Position(stage, number), ranks)
        for probe in self._probes:
            probe.before_epoch_end(stage, number)

    # What the adapter needs to know, and what only it can tell

    @property
    def may_turn_autocast_off(self) -> bool:
        """Whether a whole stage is strict, or a cure may make one so."""
        context = self._context
        return bool(self._precision.strict_stages) or context.options.pins_or_falls_back or context.state.fell_back

    @property
    def quiet_steps(self) -> range:
        """Some coming training steps in which nothing is checked."""
        return range(0) if self._cadence.has_follow_ups else self._cadence.quiet_steps

    def has_checks_in(self, stage: str) -> bool:
        """Return whether something rounds in this run, and the steps of this stage are checked."""
        precision = self._precision
        return precision.is_reduced and precision.has_shadow and stage not in precision.strict_stages

    def wants_raw_batch(self, position: Position) -> bool:
        """Return whether to copy the batch of a coming step, so that its check can include the hooks and casts."""
        precision = self._precision
        if thread.replaying or not precision.has_shadow or position.stage in precision.strict_stages:
            return False
        hooks_round = precision.is_fast("transfer") and precision.is_fast(position.stage)
        if not (self._framework.casts_weights or hooks_round):
            return False
        return self._checker.replays_hooks_and_casts and self._cadence.may_be_due(position)

    def _note_unwatched_loss(self) -> None:
        coverage = self._tally.coverage
        if not (self._precision.rounds_training or self._loop_uses_autocast):
            return
        self._loop_recording.losses.note_backward()
        if not coverage.has_unwatched_loss:
            coverage.has_unwatched_loss = True
            self._tally.publish()

    def skip_check(self, reason: str, quietly: bool = False) -> None:
        """Record that a step could not be handed to :meth:`call`, and warn once for each reason."""
        self._checker.skip(reason, quietly=quietly)

    def warn_once(self, topic: str, text: str) -> None:
        """Warn on rank 0, unless this run has warned of the same topic before."""
        self._context.messenger.warn_once(topic, text)
