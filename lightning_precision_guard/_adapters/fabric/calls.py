"""Checks the calls of set-up modules and watched functions, which are all that the guard sees of a Fabric loop."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..._flags.autocast import autocast_dtype
from ..._monitor.monitor import Monitor
from ..._monitor.run import Run
from ..._replay.recording import loss_in
from ..._replay.sandbox import in_shadow
from ..._replay.step import Step
from ..._strict import strict_state
from ..._strict.region import call_strictly
from ..._utils.torch_private import current_backward_id, dispatch_modes, is_tracing, is_transformed
from .. import common
from .registry import SetupRegistry
from .step_counter import StepCounter


class _Thread(threading.local):
    in_watched_call = False
    shadowed: "Call | None" = None


_thread = _Thread()


def name_of(function: Any) -> str:
    """The same for a function that the loop makes anew at each step."""
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__qualname__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"{name}:{code.co_firstlineno}" if code and name.endswith("<lambda>") else name


def _is_recorded() -> bool:
    """Whether one of torch's tools is watching, and would take a replay for part of the call."""
    if is_tracing() or is_transformed():
        return True
    if any(type(mode).__module__.startswith("torch.") for mode in dispatch_modes()):
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@dataclass
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module_name: str | None
    """None for a watched function."""
    fabric: Any
    parts: SetupRegistry
    clock: StepCounter
    trains: bool = field(default_factory=torch.is_grad_enabled)

    @property
    def stage(self) -> str:
        return "train" if self.trains else "validate"

    @property
    def stream(self) -> str:
        return f"{self.stage} {self.module_name or name_of(self.function)}"

    def as_step(self, run: Run) -> Step:
        parts = self.parts
        return Step(
            function=self.function,
            args=self.args,
            kwargs=self.kwargs,
            modules=parts.modules,
            device=run.host.device,
            stage=self.stage,
            number=self.clock.step,
            stream=self.stream,
            compares="outputs" if self.module_name else "result",
            needs_grad=self.trains,
            prepare=partial(parts.isolate, self.fabric),
            half=autocast_dtype() or run.half,
            scale_loss=common.loss_scaling(self.fabric and self.fabric.strategy.precision),
            line_search=self.trains and common.uses_line_search(list(parts.optimizers)),
            sharded=common.sharded_modules(parts.modules),
        )


class CallChecker:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    @property
    def in_watched_call(self) -> bool:
        return _thread.in_watched_call

    def make(self, call: Call, is_strict: bool) -> Any:
        """Run a watched function, after its check. If it fails, find out whether precision is the cause."""
        is_watched = self.check_if_due(call, is_strict)
        function, args, kwargs = call.function, call.args, call.kwargs
        try:
            _thread.in_watched_call, _thread.shadowed = True, call if is_watched else None
            result = call_strictly(function, args, kwargs) if is_strict else function(*args, **kwargs)
            self.watch_loss(result)
        except Exception as failure:
            if is_watched:
                self._diagnose(call, failure)
            raise
        finally:
            _thread.in_watched_call, _thread.shadowed = False, None
        return result

    @torch.compiler.disable
    def watch_loss(self, result: Any) -> None:
        """For what a watched function returns, or runs backward from."""
        run, shadow = self._monitor.run, self._monitor.shadow
        if run and shadow and _thread.shadowed and not in_shadow():
            shadow.watch_loss(loss_in(result), partial(_thread.shadowed.as_step, run))

    @torch.compiler.disable
    def settle(self) -> None:
        if self._monitor.shadow and not in_shadow():
            self._monitor.shadow.settle()

    @torch.compiler.disable
    def _diagnose(self, call: Call, failure: Exception) -> None:
        run, shadow = self._monitor.run, self._monitor.shadow
        if run and shadow:
            shadow.diagnose(call.as_step(run), failure)

    @torch.compiler.disable
    def check_if_due(self, call: Call, is_strict: bool) -> bool:
        """Returns whether the shadow watches calls like this one."""
        run, shadow, clock, stream = self._monitor.run, self._monitor.shadow, call.clock, call.stream
        if run is None or shadow is None or current_backward_id() != -1:  # A checkpoint recomputes it.
            return False
        if _is_recorded():
            if not is_strict and shadow.watches(call.stage):
                shadow.skip("torch traces, counts or transforms the call", quietly=True)
            return False
        is_new_step = call.trains and clock.note_training_call(stream)
        run.watch_flags(clock.step)
        if is_new_step:
            run.note_training()
        if is_strict or strict_state.strict_now() or not shadow.watches(call.stage, bool(run.half or autocast_dtype())):
            return False
        if call.trains:
            is_due = is_new_step and shadow.is_due(clock.step, stream)
        else:
            is_due = clock.starts_evaluation(stream, run.options.check_every_n_steps) or shadow.has_follow_up(stream)
        if is_due:
            # The loop is the user's own, and may make any call on one rank only. Validation often is.
            step = call.as_step(run)
            patient = bool(step.sharded) or (call.trains and any(module.training for module in step.modules))
            shadow.check(step, alone=not run.host.ranks.try_barrier(clock.name_of_call(stream), patient))
        return True
