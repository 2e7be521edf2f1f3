"""Checks the calls of set-up modules and watched functions, which are all that the guard sees of a Fabric loop."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ..._flags.autocast import autocast_dtype
from ..._monitor.monitor import Monitor
from ..._replay.current import in_shadow
from ..._replay.step import Step
from ..._strict import strict_state
from ..._strict.region import call_strictly
from ..._utils.torch_private import current_backward_id, dispatch_modes, is_tracing, is_transformed
from .. import common
from .registry import SetupRegistry
from .step_counter import StepCounter
from .step_limit import StepLimit


class _Thread(threading.local):
    """The call that this thread is in, or last made."""

    in_watched_call = False
    module: Any = None
    describe: Callable[[], Step] | None = None


_thread = _Thread()


def name_of(function: Any) -> str:
    """The same for a function that the loop makes anew at each step."""
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__qualname__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"{name}:{code.co_firstlineno}" if code and name.endswith("<lambda>") else name


def stage_of_call() -> str:
    return "train" if torch.is_grad_enabled() else "validate"


def _is_recorded() -> bool:
    """Whether one of torch's tools is watching, and would take a replay for part of the call."""
    if is_tracing() or is_transformed():
        return True
    if any(type(mode).__module__.startswith("torch.") for mode in dispatch_modes()):
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class CallChecker:
    """Numbers the calls of a Fabric loop as steps, and describes them to the monitor."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self.registry, self.counter = monitor, SetupRegistry(), StepCounter()
        self.fabric: Any = None
        self.limit = StepLimit()

    @property
    def in_watched_call(self) -> bool:
        return _thread.in_watched_call

    def make(self, function: Callable[..., Any], args: Any, kwargs: Any, is_strict: bool) -> Any:
        """Run a watched function, after its check. If it fails, find out whether precision is the cause."""
        describe, run = self.check_if_due(function, args, kwargs, is_strict), self._monitor.run

        def attempt() -> Any:
            with run.flags_for(stage_of_call()) if run and not strict_state.strict_now() else nullcontext():
                return call_strictly(function, args, kwargs) if is_strict else function(*args, **kwargs)

        try:
            _thread.in_watched_call, _thread.describe = True, describe
            result = self._monitor.take(attempt, (args, kwargs), describe)
            self.watch_loss(result)
        except Exception as failure:
            self._explain(failure)
            raise
        finally:
            _thread.in_watched_call, _thread.describe = False, None
        return result

    def call_module(
        self, wrapper: Any, attempt: Callable[[], Any], arguments: Any, describe: Callable[[], Step] | None
    ) -> Any:
        """Run a set-up module whose call has had its check."""
        outer, _thread.module = _thread.module, wrapper
        try:
            return self._monitor.take(attempt, arguments, describe)
        finally:
            _thread.module = outer

    def is_calling(self, wrapper: Any) -> bool:
        return _thread.module is wrapper

    @torch.compiler.disable
    def watch_loss(self, result: Any) -> None:
        """For what a watched function returns, or runs backward from."""
        if _thread.describe and not in_shadow():
            self._monitor.after_step(result, _thread.describe)

    @torch.compiler.disable
    def stop_at_limit(self) -> None:
        if self.counter.step >= self.limit.last_step:
            self.limit.end_program()

    @torch.compiler.disable
    def settle(self) -> None:
        if not in_shadow():
            self._monitor.settle()

    @torch.compiler.disable
    def before_update(self, optimizer: Any, has_gradients: bool) -> None:
        self.settle()
        if (beside := self._monitor.beside) and has_gradients and not _is_recorded():
            precision, optimizers = self.fabric.strategy.precision, {optimizer, *self.registry.optimizers}
            describe = partial(
                common.describe_step, self.fabric, precision, self._monitor.run, (), number=self.counter.step
            )
            beside.before_update(optimizer, optimizers, getattr(precision, "scaler", None), self.counter.step, describe)

    @torch.compiler.disable
    def _explain(self, failure: Exception) -> None:
        if _thread.describe and self._monitor.run:
            self._monitor.on_error(failure, _thread.describe())

    @torch.compiler.disable
    def check_if_due(
        self, function: Callable[..., Any], args: Any, kwargs: Any, is_strict: bool, module_name: str | None = None
    ) -> Callable[[], Step] | None:
        """Returns what describes the call, if calls like it are watched. ``module_name`` is for a set-up module."""
        monitor, run, counter, trains = self._monitor, self._monitor.run, self.counter, torch.is_grad_enabled()
        stage = stage_of_call()
        stream = f"{stage} {module_name or name_of(function)}"
        if run is None or current_backward_id() != -1:  # A checkpoint recomputes it.
            return None
        if _is_recorded():
            if not is_strict and run.is_reduced and monitor.watches(stage):
                monitor.skip("torch traces, counts or transforms the call", quietly=True)
            return None
        is_first = trains and counter.note_training_call(stream)
        run.watch_flags(counter.step)
        if is_first:
            self.stop_at_limit()
            run.note_training()
        half = autocast_dtype()
        if is_strict or strict_state.strict_now() or not monitor.watches(stage):
            return None
        if not trains:
            is_first = counter.is_evaluation_due(stream, run.options.check_every_n_steps, monitor.is_validation_due)

        def describe() -> Step:
            precision, optimizers = self.fabric and self.fabric.strategy.precision, list(self.registry.optimizers)
            call = {"function": function, "args": args, "kwargs": kwargs, "number": counter.step, "stream": stream}
            compares = "outputs" if module_name else "result"
            step = common.describe_step(
                self.fabric, precision, run, optimizers, stage, compares=compares, half=half, **call
            )
            # The loop is the user's own, and may make any call on one rank only. Validation often is.
            step.barrier = counter.name_of_call(stream)
            step.expects_all_ranks = bool(step.sharded) or (trains and any(part.training for part in step.modules))
            return common.with_uncast(step, monitor.casts) if monitor.takes_whole_steps else step

        monitor.before_step(stage, stream, counter.step, is_first, describe)
        return describe
