"""Hands the calls of a loop of the user's own to a guarded run."""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, ClassVar, TypeVar, cast
from weakref import WeakSet

import torch
from torch import nn

from ... import in_shadow
from ..._guard import Call, Framework, Guard, GuardedRun, Position
from ..._utils.force_eager import eagerly
from ..._utils.torch_private import current_backward_id, turns_gradients_off
from ..settings import settings_for
from .call_site import calling_line, enclosing, is_recorded_by_torch, name_of, stage_of_call
from .program_stop import ProgramStop
from .step_counter import StepCounter

_F = TypeVar("_F", bound=Callable[..., Any])
_NO_EPOCH = "the schedule is not followed, as the loop's epochs are not known. Call guard.set_epoch(epoch) in each."


class LoopAdapter:
    """Makes steps of the calls of modules and watched functions, which are all that the guard sees of such a loop.

    A subclass describes its framework, and routes the loop's module calls, backward passes and updates here. Compiled
    code may call these methods, so their work is kept from dynamo.
    """

    hidden_by_compile: ClassVar[str]
    """The reason for a skipped check when a compiled graph has swallowed the guard's wrapper."""
    no_call_seen: ClassVar[str]
    """The warning for a loop that trains without any call that the guard can see."""
    is_added = False

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.counter = StepCounter()
        self.epoch: int | None = None
        self.modules: list[nn.Module] = []
        """The root modules."""
        self.watched_functions: list[Callable[..., Any]] = []
        self.optimizers: WeakSet[Any] = WeakSet()
        self.is_closed = False
        self.undo = ExitStack()
        """The stack that is closed when the present run ends."""
        self._stop = ProgramStop()
        self._has_marked_modules = False
        self._unmatched_name: str | None = None
        self._has_seen_a_call = False
        self._has_missed_a_call = False
        self._updates = 0
        self._last_phase = (-1, -1)

    def describe(self, all_ranks_come: bool) -> Framework | None:
        """Describe the framework, or return None if it is too early to begin a run.

        Unless ``all_ranks_come``, the run is to be this rank's alone if the others do not arrive soon.
        """
        raise NotImplementedError

    def has_all_modules(self) -> bool:
        """Return whether the description has every module, so that a name which matches none is a mistake."""
        return True

    def can_check(self, call: Call, stream: str) -> bool:
        """Return whether enough is known of the model to check a call of this stream."""
        return True

    # The start and the end

    def open(self) -> None:
        """Set the policy, unless it is set already."""
        self.is_closed = False
        if self.guard.options.enabled and not self.guard.is_open:
            self.undo = self.guard.open(settings_for(self.guard.options, self.is_added))

    def begin(self, all_ranks_come: bool = True) -> GuardedRun | None:
        """Return the run, after beginning it if need be. Return None if it cannot begin yet."""
        self.open()
        if self.guard.run or not self.guard.options.enabled:
            return self.guard.run
        framework = self.describe(all_ranks_come)
        if framework is None:
            return None
        self._stop.count_from(self.counter.step)
        self._has_marked_modules = False
        return self.guard.begin(framework, "train", self.epoch or 0, self.counter.step)

    def note_new_module(self) -> None:
        """Apply the marks to a module that has joined the run."""
        self._has_marked_modules = False
        self._unmatched_name = None
        if self.guard.run:
            self.guard.run.mark(has_all_modules=False)

    def _ready_run(self) -> GuardedRun | None:
        """Return the run, with all marks in force.

        A name that matches nothing raises only at a training call, since only then is it certain that all modules are
        there.
        """
        must_recheck_name = self._unmatched_name is not None and torch.is_grad_enabled() and self.has_all_modules()
        if self.guard.run and self._has_marked_modules and not must_recheck_name:
            return self.guard.run
        run = self.begin(all_ranks_come=False)
        if run is None:
            return None
        self._unmatched_name = None
        try:
            run.mark(has_all_modules=True)
        except ValueError as error:
            if torch.is_grad_enabled() and self.has_all_modules():
                raise
            self._unmatched_name = str(error)
            run.mark(has_all_modules=False)
        self._has_marked_modules = True
        return run

    def close(self, completed: bool) -> None:
        """End the run: give the flags back, and undo all marks and pins."""
        self.is_closed = True
        try:
            if run := self.guard.run:
                if completed:
                    run.check_pending_loss()
                self._report_missed_calls(run)
                if completed and self._unmatched_name:
                    run.warn_once("unmatched", self._unmatched_name)
        finally:
            self._unmatched_name = None
            self.guard.close(completed)

    # Calls

    def watch(self, function: _F, call_watched: Callable[..., Any] | None = None) -> _F:
        """Return a wrapper whose calls are steps. They go through ``call_watched``, by default this adapter's."""
        if not callable(function):
            raise TypeError(f"watch takes a function that returns the loss, not {function!r}.")

        @functools.wraps(function, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            return (call_watched or self.call_watched)(function, *args, **kwargs)

        # Only one function of each name is kept, as a loop may watch a new closure at each step.
        others = [other for other in self.watched_functions if name_of(other) != name_of(function)]
        self.watched_functions[:] = [*others, function]
        return cast(_F, watched)

    def call_watched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that returns the loss, as a step."""
        if self.is_closed or not self.guard.options.enabled:
            return function(*args, **kwargs)
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and turns_gradients_off(function):
            with torch.no_grad():  # The grad mode tells training from scoring.
                return self.call_watched(function, *args, **kwargs)
        if not self._is_own_step():
            return self.guard.call_unchecked(function, args, kwargs)
        return self._run_watched(function, args, kwargs)

    def call_module(self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a module as a step, whose outputs are compared. ``forward`` applies ``strict_stages`` itself."""
        if self.is_closed or not self._is_own_step():
            return forward(*args, **kwargs)
        return self._run_module(name, forward, args, kwargs)

    def _is_own_step(self) -> bool:
        """Note a call, and return whether it is a step, and not a part of a watched call, a replay or a graph."""
        if torch.compiler.is_compiling():
            self.note_compiled_call()
            return False
        self._has_seen_a_call = True
        return not (in_shadow() or enclosing.watched_call)

    def note_compiled_call(self) -> None:
        """Note a call that dynamo is tracing, whose graph will run without the guard."""
        self._has_seen_a_call = True
        self._has_missed_a_call = True

    @eagerly
    def _run_watched(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real_step = functools.partial(self.guard.call_unchecked, function, args, kwargs)
        run = self._ready_run()
        if run is None:
            return real_step()
        enclosing.watched_call = True
        try:
            result = self._run_step(run, name_of(function), real_step, Call(function, args, kwargs, "result"))
        finally:
            enclosing.watched_call = False
        run.note_watched_result(result)
        return result

    @eagerly
    def _run_module(self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real_step = functools.partial(forward, *args, **kwargs)
        run = self._ready_run()
        if run is None:
            return real_step()
        return self._run_step(run, name, real_step, Call(forward, args, kwargs, "outputs"))

    def _run_step(self, run: GuardedRun, name: str, real_step: Callable[[], Any], call: Call) -> Any:
        """Give a call its position, and hand it to the run."""
        stage = stage_of_call()
        is_watched = not (self.guard.is_strict_call() or self.guard.casts.is_strict_now())
        is_recomputation = current_backward_id() != -1  # A checkpoint calls it again in backward.
        if is_recomputation or is_recorded_by_torch():
            if is_watched and not is_recomputation and run.has_checks_in(stage):
                run.skip_check("torch traces, counts or transforms the call", quietly=True)
            with run.flags_for(stage):
                return real_step()
        position = self.counter.position_of_call(stage, f"{stage} {name}")
        position.expects_all_ranks = stage == "train" and any(module.training for module in self.modules)
        call.needs_grad = stage == "train"
        starts_step = position.starts is not None
        if stage == "train" and call.compares == "outputs":
            self._place_in_loop(position)
        if stage == "train" and starts_step:
            self._stop.stop_if_reached(self.counter.step)
            run.note_training()
        return run.call_in_loop(real_step, call, position, is_watched and self.can_check(call, position.stream))

    def _place_in_loop(self, position: Position) -> None:
        """Name a module's training call by its line, and have it start a step if it is the first after an update.

        A loop with several optimizers computes another loss after each of their updates.
        """
        position.stream = f"train at {calling_line()}"
        phase = (self.counter.step, self._updates)
        position.starts = "step" if phase != self._last_phase else None
        position.barrier = f"loop/{self.counter.step}/{self._updates}"
        self._last_phase = phase

    # Backward passes and updates

    def flags_for(self, stage: str) -> AbstractContextManager[None]:
        """Return a context with the flags of a stage. It does nothing in compiled code, which cannot switch them."""
        if torch.compiler.is_compiling() or self.guard.run is None:
            return nullcontext()
        return self.guard.run.flags_for(stage)

    @eagerly
    def before_backward(self, loss: Any) -> None:
        if self.guard.run and not in_shadow():
            self.guard.run.before_backward(loss, self.counter.step, enclosing.watched_call)

    @eagerly
    def after_backward(self) -> None:
        # The guard may not be shown the optimizer's step, and clipping may raise for a gradient that is NaN.
        cannot_wait = self.guard.options.may_cure or not self.counter.follows_optimizer
        if self.guard.run and cannot_wait and not in_shadow():
            self.guard.run.check_pending_loss()

    @eagerly
    def before_update(self, optimizer: Any, has_closure: bool) -> None:
        self._stop.stop_if_reached(self.counter.step)
        self.optimizers.add(optimizer)
        if self.guard.run:
            has_gradients = not (has_closure or is_recorded_by_torch())
            self.guard.run.before_update(optimizer, self.counter.step, has_gradients)

    @eagerly
    def after_update(self, optimizer: Any) -> None:
        """Count a step, and warn of a loop that the guard cannot follow."""
        self.counter.note_optimizer_step(optimizer)
        run = self._ready_run() if self.guard.run else None
        if run is None:
            return
        run.after_update()
        options = self.guard.options
        self._report_missed_calls(run)
        if self.epoch is None and any(options.schedule):
            run.warn_once("epoch", _NO_EPOCH)
        self._updates += 1
        is_blind = not self._has_seen_a_call and self._updates > 1  # One step may only warm the optimizer up.
        if is_blind and (options.strict_steps or run.has_checks_in("train")):
            run.warn_once("unseen", self.no_call_seen)

    def _report_missed_calls(self, run: GuardedRun) -> None:
        if self._has_missed_a_call and run.has_checks_in("train") and not self.guard.report.checks:
            self._has_missed_a_call = False
            run.skip_check(self.hidden_by_compile)

    # Epochs and checkpoints

    def set_epoch(self, epoch: int) -> None:
        if isinstance(epoch, bool) or not hasattr(epoch, "__index__") or epoch < 0:
            raise ValueError(f"epoch={epoch!r} is not valid. Pass an integer, counted from 0.")
        self.epoch = operator.index(epoch)
        if self.guard.run:
            self.guard.run.set_epoch(self.epoch, self.counter.step)

    def state_dict(self) -> dict[str, Any]:
        return {**self.guard.state_dict(), "step": self.counter.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        step = state.get("step", 0)
        if not isinstance(step, int):
            raise ValueError(f"The guard's saved state is damaged: step is {step!r}.")
        self.guard.load_state_dict(state)
        self.counter = StepCounter(step, self.counter.follows_optimizer)
        self.epoch = self.guard.trained_epoch
        if self.guard.run:
            self.guard.run.resume(self.epoch, step)
            self._has_marked_modules = False
