"""Ties the monitor to a Fabric, which has no loop and no hooks, through the methods of its precision plugin."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from ..._monitor.context import RunContext
from ..._monitor.monitor import Monitor
from ..._monitor.step_start import RealStep
from ..._replay.current import in_shadow
from ..._replay.stubs import no_op_step
from ..._strict import strict_state
from ..._strict.region import call_strictly, strict_fp32
from ..._utils.distributed import RankGroup
from ..._utils.patching import wrap
from ..._utils.torch_private import turns_gradients_off
from .. import common, lightning_private
from . import hooks
from .calls import CallChecker, name_of, stage_of_call
from .registry import SetupRegistry
from .step_counter import StepCounter

TWO_GUARDS = "This Fabric already has a PrecisionGuardPlugin. Keep one, with all the options."
_COMPILED = (
    "torch.compile hides the call from the guard. Compile the module before fabric.setup, and the function before "
    "guard.watch"
)
_UNSEEN = (
    "the optimizer stepped, and the guard has seen no call of a set-up module. On one device Fabric calls "
    "methods such as training_step directly, so they are not checked and strict_stages misses them. Wrap them: "
    "step = guard.watch(model.training_step)."
)
_NO_EPOCH = "the schedule is not followed, as Fabric has no epochs. Call guard.set_epoch(epoch) when each one starts."


class FabricRun:
    """The object that the hooks on Fabric's precision plugin call.

    Compiled code may call those hooks, so their work is kept from dynamo.
    """

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.precision: Any = None
        self._switches_flags = monitor.options.switches_flags
        self.watched: list[Callable[..., Any]] = []
        self._calls = CallChecker(monitor)
        self._epoch: int | None = None
        self._hooks = ExitStack()
        self._keeps_hooks = self._is_mixed = self._is_closed = self._knows_modules = self._missed_a_call = False
        self._has_seen_a_call = False
        self._casts_weights = False
        self._steps_taken = 0
        self._unmatched: str | None = None

    @property
    def fabric(self) -> Any:
        return self._calls.fabric

    def to_plain(self) -> dict[str, Any]:
        """Return everything that outlasts the Fabric, in built-in types."""
        return {"monitor": self.monitor.to_plain(), "step": self._calls.counter.step, "epoch": self._epoch}

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "FabricRun":
        run = FabricRun(Monitor.from_plain(plain["monitor"]))
        run._calls.counter.step = plain["step"]
        run._epoch = plain["epoch"]
        return run

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for a spawned process, which opens the run anew at its first use."""
        return {**vars(self), "watched": [], "_hooks": ExitStack()}

    def bind(self, fabric: Any, for_good: bool) -> None:
        """Start guarding a Fabric, and leave any earlier one.

        With ``for_good``, the hooks outlast :meth:`close`, as those of a plugin that was given to Fabric should.
        """
        if (other := hooks.listener_of(fabric.strategy.precision)) not in (None, self):
            if not other.monitor.is_added:
                raise ValueError(TWO_GUARDS)
            other._leave(completed=False)
        if fabric is self.fabric:
            return
        if self.fabric is not None:
            self._leave(completed=True)
            self._calls.counter = StepCounter()
            self._epoch = None
        self._take_fabric(fabric, for_good)
        if self.monitor.run:  # A watched function was called before the guard met its Fabric.
            self.monitor.close(completed=False)
        self.open(begin=False)

    def _take_fabric(self, fabric: Any, for_good: bool) -> None:
        self._calls.fabric = fabric
        self.precision = fabric.strategy.precision
        self._keeps_hooks = for_good
        self._is_mixed = "mixed" in self.precision.precision
        self._casts_weights = self.monitor.options.shadow and self.precision.precision.endswith("16-true")

    def _leave(self, completed: bool) -> None:
        self.close(completed)
        self._hooks.close()

    def open(self, begin: bool, all_ranks_come: bool = True) -> None:
        """Install the hooks and set the policy. With ``begin``, also start a run unless one is going on.

        Unless ``all_ranks_come``, the run is this rank's alone if the others do not arrive soon.
        """
        if not self.monitor.options.enabled:
            return
        self._is_closed = False
        if self.fabric is not None and hooks.listener_of(self.precision) is None:
            hooks.install(self.fabric.strategy, self, self._hooks)
        self.monitor.open()
        if begin and self.monitor.run is None:
            self._begin(all_ranks_come)

    def _begin(self, all_ranks_come: bool) -> None:
        if self.fabric is None:
            context = RunContext(
                RankGroup(), torch.get_default_device(), "", self._calls.registry.modules, list, common.rank_zero_info
            )
        else:
            context = common.context_for_owner(self.fabric, self.precision, self._calls.registry.modules)
        if context.ranks.world_size > 1 and not context.ranks.in_process_group:  # Fabric is not launched yet.
            return
        if not (all_ranks_come or context.ranks.try_barrier("start", patient=True)):
            context.ranks = context.ranks.local()
        context.near = self.watched
        context.is_own_loop = True
        context.optimizers = lambda: self._calls.registry.optimizers
        context.around_logging = lightning_private.keeping_row_count
        self._calls.limit.start(context.launch, self._calls.counter.step)
        self._knows_modules = False
        self.monitor.begin(context, "train", self._epoch or 0, self._calls.counter.step, complete=False)
        if self.fabric is not None:
            lightning_private.on_marked_method(self.fabric, self.monitor.open(), self._watch_method)
            if self.monitor.options.cures:
                lightning_private.around_module_calls(self.fabric, self.monitor.open(), self._call_module)

    def _call_module(self, forward: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap a set-up module's forward, so that the call can be retried.

        No method of the precision plugin spans the whole call.
        """
        if torch.compiler.is_compiling() or in_shadow() or self._calls.in_watched_call or not self._owns(wrapper):
            return forward(wrapper, *args, **kwargs)
        real_step = self._before_module_call(wrapper, args, kwargs)
        return self._calls.call_module(wrapper, partial(forward, wrapper, *args, **kwargs), (args, kwargs), real_step)

    def _watch_method(self, wrapper: Any, name: str) -> None:
        """Watch a method that was marked as a forward method, if Fabric calls it directly."""
        if self.monitor.run and self._owns(wrapper) and lightning_private.calls_directly(wrapper):
            self._calls.registry.add_wrapper(wrapper)
            wrap(self.monitor.open(), wrapper, name, self._call_method)

    def _call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.call_watched(method, args, kwargs)

    def close(self, completed: bool) -> None:
        run = self.monitor.run
        self._is_closed = True
        if not self._keeps_hooks:
            self._hooks.close()
        try:
            if completed:
                self._calls.settle()
            self._tell_of_missed_calls()
            if run and completed and self._unmatched:
                run.context.warn_once("unmatched", self._unmatched)
        finally:
            self._calls.registry = SetupRegistry()
            self._unmatched = None
            self.monitor.close(completed)
        for logger in run.context.loggers() if run and run.context.ranks.rank == 0 else ():
            with suppress(Exception):  # Fabric never flushes its loggers. One that fails has been reported.
                logger.save()

    def note_watched(self, function: Callable[..., Any]) -> None:
        """Remember a watched function. Only one of each name is kept, as a loop may watch a new closure each step."""
        self.watched[:] = [*(other for other in self.watched if name_of(other) != name_of(function)), function]

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if self.monitor.run:
            self.monitor.run.set_epoch(epoch, self._calls.counter.step)

    def state_dict(self) -> dict[str, Any]:
        return {**self.monitor.state_dict(), "step": self._calls.counter.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, cls in (("step", int), ("precision", dict)):
            if not isinstance(state.get(name, cls()), cls):
                raise ValueError(f"The guard's saved state is damaged: {name} is {state[name]!r}.")
        self.monitor.load_state_dict(state)
        self._calls.counter = StepCounter(state.get("step", 0), self._calls.counter.follows_optimizer)
        self._epoch = self.monitor.saved.trained_epoch
        if self.monitor.run:
            self.monitor.run.resume(self._epoch, self._calls.counter.step)
            self.monitor.run.mark()
            self._knows_modules = False

    def convert_module(self, stock: Callable[..., nn.Module], module: nn.Module) -> nn.Module:
        module = self.monitor.casts.convert(stock, module) if self._casts_weights else stock(module)
        if self._knows_modules:
            self._calls.registry.drop_unused()
        self._calls.registry.add_module(module)
        self._calls.registry.set_ups_seen += 1
        self._knows_modules = False
        if self.monitor.run:
            self.monitor.run.mark()
        self.open(begin=True)
        return module

    def module_init_context(self, stock: Callable[[], Any]) -> Any:
        if not self._is_closed:
            self.monitor.open()
        return stock()

    def setup_optimizer(self, stock: Callable[..., Any], optimizer: Any) -> Any:
        self._calls.counter.follows_optimizer = True
        self._calls.registry.optimizers.add(optimizer)
        return stock(optimizer)

    def pre_backward(self, stock: Callable[..., Any], loss: Any, module: Any) -> Any:
        self._calls.before_backward(loss)
        return stock(loss, module)

    def _flags_for(self, stage: str) -> AbstractContextManager[None]:
        """Return a context that holds the flags of a stage.

        It does nothing in compiled code, which cannot switch the flags, or in a replay, which has its own.
        """
        if not self._switches_flags or torch.compiler.is_compiling() or in_shadow() or self.monitor.run is None:
            return nullcontext()
        return self.monitor.run.flags_for(stage)

    def _flags_for_call(self) -> AbstractContextManager[None]:
        """Return a context that holds the flags for a module's call.

        A call inside a strict region or a watched function keeps the flags that it finds.
        """
        if not self._switches_flags or torch.compiler.is_compiling() or strict_state.strict_now():
            return nullcontext()
        return nullcontext() if self._calls.in_watched_call else self._flags_for(stage_of_call())

    def backward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._flags_for("train"):
            return stock(*args, **kwargs)

    def post_backward(self, stock: Callable[..., Any], loss: Any, module: Any) -> Any:
        # The guard may not be shown the optimizer's step, and `clip_gradients` raises for a gradient that is NaN.
        if not self._calls.counter.follows_optimizer or self.monitor.options.cures:
            self._calls.settle()
        return stock(loss, module)

    def optimizer_step(self, stock: Callable[..., Any], optimizer: Any, **kwargs: Any) -> Any:
        if in_shadow():
            return no_op_step(**kwargs)
        self._calls.stop_at_limit()
        self._calls.before_update(optimizer, has_gradients=kwargs.get("closure") is None)
        with self._flags_for("optimizer"):
            result = stock(optimizer, **kwargs)
        self.monitor.note_update()
        self._after_step(optimizer)
        return result

    @torch.compiler.disable
    def _after_step(self, optimizer: Any) -> None:
        self._calls.registry.optimizers.add(optimizer)
        self._calls.counter.note_optimizer_step(optimizer)
        if run := self.monitor.run:
            self._discover_modules()
            self._tell_of_missed_calls()
            if self._epoch is None and any(run.options.schedule):
                run.context.warn_once("epoch", _NO_EPOCH)
            self._steps_taken += 1
            is_blind = not self._has_seen_a_call and self._steps_taken > 1  # One step may only warm the optimizer up.
            if is_blind and (run.options.strict_steps or (run.is_reduced and not run.why_no_shadow())):
                run.context.warn_once("unseen", _UNSEEN)

    def forward_context(self, stock: Callable[[], Any]) -> AbstractContextManager[Any]:
        if not (torch.compiler.is_compiling() or self._is_closed):
            self.monitor.open()
        is_strict = self._is_strict_call()
        context = hooks.context_for(stock, self._is_mixed, is_strict)
        if is_strict and not strict_state.strict_now():
            return _both(context, strict_fp32())
        return _both(context, self._flags_for_call()) if self._switches_flags else context

    def convert_input(self, stock: Callable[[Any], Any], data: Any) -> Any:
        """Check a set-up module's call if that is due, and then convert its inputs.

        This is the first hook that such a call reaches, and its arguments are still uncast.
        """
        self._has_seen_a_call = True
        if torch.compiler.is_compiling():
            self._missed_a_call = True
        elif not (self._is_closed or in_shadow()):
            # Fabric passes the wrapper to no hook. A hook on the module would run after the cast, inside autocast.
            wrapper = sys._getframe(2).f_locals.get("self")
            if lightning_private.is_fabric_module(type(wrapper)) and not self._calls.is_calling(wrapper):
                self._before_module_call(wrapper, *data)
        return hooks.inputs_for(stock, data, self._is_mixed, self._is_strict_call())

    @torch.compiler.disable
    def _before_module_call(self, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RealStep | None:
        if self._calls.registry.add_wrapper(wrapper):
            self._knows_modules = False
        self._discover_modules()
        if self._calls.in_watched_call:
            return None
        name = self._calls.registry.name_of(wrapper)
        return self._calls.check_if_due(wrapper.forward, args, kwargs, self._is_strict_call(), name)

    def call_watched(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_closed or not self.monitor.options.enabled:
            return function(*args, **kwargs)
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and turns_gradients_off(function):
            with torch.no_grad():  # The grad mode tells training from scoring.
                return self.call_watched(function, args, kwargs)
        is_strict = self._is_strict_call()
        self._has_seen_a_call = True
        if torch.compiler.is_compiling():
            self._missed_a_call = True
        elif not (in_shadow() or self._calls.in_watched_call):
            self._discover_modules()
            return self._calls.make(function, args, kwargs, is_strict)
        return call_strictly(function, args, kwargs) if is_strict else function(*args, **kwargs)

    def _is_strict_call(self) -> bool:
        stages = self.monitor.options.strict_steps
        if not stages or self._is_closed:
            return False
        return "train" in stages if torch.is_grad_enabled() else any(stage != "train" for stage in stages)

    @torch.compiler.disable
    def _discover_modules(self) -> None:
        """Find the set-up modules, start the run if need be, and apply the marks.

        A name that matches nothing raises only at a training call, since only then is it certain that all modules are
        there.
        """
        if self.monitor.run and self._knows_modules and not (self._unmatched and torch.is_grad_enabled()):
            return
        if self.fabric is not None:
            self._calls.registry.find_earlier(lightning_private.models_set_up(self.fabric), self._owns)
        self.open(begin=True, all_ranks_come=False)
        if self.monitor.run:
            self._unmatched = None
            try:
                self.monitor.run.mark(complete=True)
            except ValueError as error:
                if torch.is_grad_enabled():
                    raise
                self._unmatched = str(error)
                self.monitor.run.mark()
            self._knows_modules = True

    def _owns(self, wrapper: nn.Module) -> bool:
        strategy = lightning_private.strategy_of(wrapper)
        return strategy is not None and hooks.listener_of(strategy.precision) is self

    def _tell_of_missed_calls(self) -> None:
        is_reduced = self.monitor.run and self.monitor.run.is_reduced
        if self._missed_a_call and is_reduced and self.monitor.watches("train") and not self.monitor.report.checks:
            self._missed_a_call = False
            self.monitor.skip(_COMPILED)


@contextmanager
def _both(outer: AbstractContextManager[Any], inner: AbstractContextManager[Any]) -> Iterator[None]:
    with outer, inner:
        yield
