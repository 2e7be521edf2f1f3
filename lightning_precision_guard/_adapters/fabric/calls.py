"""Checks the calls of set-up modules and watched functions, which are all that the guard sees of a Fabric loop."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ..._flags.autocast import autocast_dtype
from ..._monitor.monitor import Monitor
from ..._monitor.step_start import RealStep
from ..._replay.current import in_shadow
from ..._replay.recording import loss_in
from ..._replay.step import Step
from ..._strict import strict_state
from ..._strict.region import call_strictly
from ..._utils.torch_private import current_backward_id, dispatch_modes, is_tracing, is_transformed
from .. import common
from .registry import SetupRegistry
from .step_counter import StepCounter
from .step_limit import StepLimit

_WATCHED = "lightning_precision_guard.watched"
"""A key in the metadata of the autograd node of a watched function's loss."""
_NEAREST_NODES = 64
"""The most autograd nodes that are searched for watched losses.

A loop may scale and add up watched losses before backward, which takes only a few operations.
"""


class _Thread(threading.local):
    """The call that this thread is in, or last made."""

    in_watched_call = False
    module: Any = None
    real_step: RealStep | None = None
    has_run_backward = False


_thread = _Thread()


def name_of(function: Any) -> str:
    """Return a name for a function that stays the same if the loop makes the function anew at each step."""
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__qualname__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"{name}:{code.co_firstlineno}" if code and name.endswith("<lambda>") else name


def stage_of_call() -> str:
    return "train" if torch.is_grad_enabled() else "validate"


def _is_recorded() -> bool:
    """Return whether torch is tracing, transforming or capturing the call, and would take a replay for a part of it."""
    if is_tracing() or is_transformed():
        return True
    if any(type(mode).__module__.startswith("torch.") for mode in dispatch_modes()):
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _is_watched(node: Any) -> bool:
    return node is not None and _WATCHED in node.metadata


def _is_made_of_watched_losses(loss: Any) -> bool:
    """Return whether every path from a loss to the weights leads through the loss of a watched function."""
    pending = [getattr(loss, "grad_fn", None)]
    for node in pending:
        if node is None or hasattr(node, "variable") or len(pending) > _NEAREST_NODES:
            return False
        pending += [child for child, _ in node.next_functions if child is not None and not _is_watched(child)]
    return True


class CallChecker:
    """Numbers the calls of a Fabric loop as steps, and describes them to the monitor."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.registry = SetupRegistry()
        self.counter = StepCounter()
        self.fabric: Any = None
        self.limit = StepLimit()
        self._has_used_autocast = False

    @property
    def in_watched_call(self) -> bool:
        return _thread.in_watched_call

    def make(self, function: Callable[..., Any], args: Any, kwargs: Any, is_strict: bool) -> Any:
        """Run a watched function, after its check. If it fails, find out whether precision is the cause."""
        real_step = self.check_if_due(function, args, kwargs, is_strict)
        run = self._monitor.run

        def attempt() -> Any:
            with run.flags_for(stage_of_call()) if run and not strict_state.strict_now() else nullcontext():
                return call_strictly(function, args, kwargs) if is_strict else function(*args, **kwargs)

        try:
            _thread.in_watched_call = True
            _thread.real_step = real_step
            _thread.has_run_backward = False
            result = self._monitor.take(attempt, (args, kwargs), real_step)
            self._watch_result(result)
        except Exception as failure:
            self._explain(failure)
            raise
        finally:
            _thread.in_watched_call = False
            _thread.real_step = None
        return result

    def call_module(self, wrapper: Any, attempt: Callable[[], Any], arguments: Any, real_step: RealStep | None) -> Any:
        """Run a set-up module's call after its check, and retry it if it raises and a cure is found."""
        outer = _thread.module
        _thread.module = wrapper
        try:
            return self._monitor.take(attempt, arguments, real_step)
        finally:
            _thread.module = outer

    def is_calling(self, wrapper: Any) -> bool:
        return _thread.module is wrapper

    @torch.compiler.disable
    def _watch_result(self, result: Any) -> None:
        """Tag the loss that a watched function has returned, and have the monitor look at it."""
        if (loss := loss_in(result)) is not None and loss.grad_fn is not None:
            node: Any = loss.grad_fn
            node.metadata[_WATCHED] = True
        if _thread.real_step and not _thread.has_run_backward:
            self._monitor.watch_loss(result, _thread.real_step, self.counter.step)

    @torch.compiler.disable
    def before_backward(self, loss: Any) -> None:
        """Have the monitor look at a loss whose watched function has yet to return, or that comes from none."""
        if in_shadow():
            return
        self._monitor.note_update()
        if _thread.real_step:
            _thread.has_run_backward = True
            self._monitor.watch_loss(loss, _thread.real_step, self.counter.step)
        elif not _thread.in_watched_call and not _is_watched(getattr(loss, "grad_fn", None)):
            if not _is_made_of_watched_losses(loss):
                self._monitor.note_unwatched_loss(self._has_used_autocast)
            self._monitor.watch_loops_loss(loss, self.counter.step, self._has_used_autocast)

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
        precision = self.fabric.strategy.precision
        scaler = getattr(precision, "scaler", None)
        if has_gradients and scaler is None:  # A scaler itself skips a gradient that is not finite.
            self.registry.optimizers.add(optimizer)
            self._monitor.before_update(_thread.real_step, self.counter.step, self._has_used_autocast)
            _thread.has_run_backward = True
        if (beside := self._monitor.beside) and has_gradients and not _is_recorded():
            optimizers = {optimizer, *self.registry.optimizers}
            describe = partial(
                common.describe_step, self.fabric, precision, self._monitor.run, (), number=self.counter.step
            )
            beside.before_update(optimizer, optimizers, scaler, self.counter.step, describe)

    @torch.compiler.disable
    def _explain(self, failure: Exception) -> None:
        if _thread.real_step and self._monitor.run:
            self._monitor.on_error(failure, _thread.real_step.describe())

    @torch.compiler.disable
    def check_if_due(
        self, function: Callable[..., Any], args: Any, kwargs: Any, is_strict: bool, module_name: str | None = None
    ) -> RealStep | None:
        """Check a call if that is due, and return it as a real step, or None if it is not watched.

        ``module_name`` is given for the call of a set-up module.
        """
        monitor = self._monitor
        run = self._monitor.run
        counter = self.counter
        trains = torch.is_grad_enabled()
        stage = stage_of_call()
        stream = f"{stage} {module_name or name_of(function)}"
        if run is None or current_backward_id() != -1:  # In backward, a checkpoint is recomputing the call.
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
        if trains:
            self._has_used_autocast = half is not None
        else:
            is_first = counter.is_evaluation_due(stream, run.options.check_every_n_steps, monitor.is_validation_due)

        def describe() -> Step:
            precision = self.fabric and self.fabric.strategy.precision
            optimizers = list(self.registry.optimizers)
            call = {"function": function, "args": args, "kwargs": kwargs, "number": counter.step, "stream": stream}
            compares = "outputs" if module_name else "result"
            step = common.describe_step(
                self.fabric, precision, run, optimizers, stage, compares=compares, half=half, **call
            )
            # The loop is the user's own, and may make any call on one rank only, as it often does to validate.
            step.position.barrier = counter.name_of_call(stream)
            step.position.expects_all_ranks = bool(step.replay.sharded) or (
                trains and any(part.training for part in step.modules)
            )
            return common.with_uncast(step, monitor.casts) if monitor.takes_whole_steps else step

        monitor.before_step(stage, stream, counter.step, is_first, describe)
        return RealStep(describe)
