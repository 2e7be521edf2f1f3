"""Connects a Fabric to the guard, through the methods of its precision plugin and its wrappers of modules."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers.logger import Logger
from lightning.fabric.plugins import Precision
from lightning.pytorch.utilities import rank_zero_info
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from ... import in_shadow, strict_fp32
from ..._guard import Call, Framework, FrameworkOutput, Guard, stubs
from ..._utils.distributed import RankGroup
from ..._utils.force_eager import eagerly
from ..._utils.nearby import objects_near
from ..._utils.patching import wrap
from ..._utils.user_code import has_own_method
from .. import lightning_private
from ..lightning_framework import casts_buffers, casts_weights, describe_lightning, file_prefix
from ..loop.call_site import enclosing, stage_of_call
from ..loop.loop_adapter import LoopAdapter
from ..loop.step_counter import StepCounter
from ..replay_overrides import overrides
from . import precision_hooks, wrapper_hooks
from .set_up_modules import SetUpModules

_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")
TWO_GUARDS = "This Fabric already has a PrecisionGuardPlugin. Keep one, with all the options."


class FabricAdapter(LoopAdapter):
    """The adapter for a Fabric. Its hooks call the methods that take ``stock``, which is the method they replace."""

    hidden_by_compile = (
        "torch.compile hides the call from the guard. Compile the module before fabric.setup, and the function before "
        "guard.watch"
    )
    no_call_seen = (
        "the optimizer stepped, and the guard has seen no call of a set-up module. Calls of submodules and of other "
        "methods are not checked, and strict_stages misses them. Wrap the function that computes the loss: "
        "loss_of = guard.watch(loss_of)."
    )

    def __init__(self, guard: Guard) -> None:
        super().__init__(guard)
        self.fabric: Fabric | None = None
        self.precision: Precision | None = None
        """The plugin that does the work of the Fabric's precision."""
        self.set_up = SetUpModules()
        self.modules = self.set_up.in_run
        self._hooks = ExitStack()
        self._keeps_hooks = False
        self._is_mixed = False
        self._routes_wrappers = False
        self._looking_for_modules = ExitStack()
        self._streams_met: set[str] = set()
        self._wrappers_met: WeakSet[nn.Module] = WeakSet()
        self._strategy_wrappers: WeakKeyDictionary[nn.Module, None] = WeakKeyDictionary()  # It keeps their order.

    def to_plain(self) -> dict[str, Any]:
        """Return everything that outlasts the Fabric, in built-in types. Stored pickles fix the keys."""
        return {"monitor": self.guard.to_plain(), "step": self.counter.step, "epoch": self.epoch}

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "FabricAdapter":
        adapter = FabricAdapter(Guard.from_plain(plain["monitor"]))
        adapter.counter.step = plain["step"]
        adapter.epoch = plain["epoch"]
        return adapter

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for a spawned process, which opens the run anew at its first use."""
        of_this_process = ("undo", "watched_functions", "optimizers", "set_up", "modules")
        of_this_run = ("_hooks", "_routes_wrappers", "_looking_for_modules", "_wrappers_met", "_strategy_wrappers")
        return {name: value for name, value in vars(self).items() if name not in (*of_this_process, *of_this_run)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        FabricAdapter.__init__(self, state["guard"])
        vars(self).update(state)

    # The Fabric

    def bind(self, fabric: Fabric, keeps_hooks: bool) -> None:
        """Start guarding a Fabric, and leave any earlier one.

        With ``keeps_hooks``, the hooks outlast :meth:`close`, as those of a plugin that was given to Fabric should.
        """
        other = precision_hooks.listener_of(fabric.strategy.precision)
        if other not in (None, self):
            if not other.is_added:
                raise ValueError(TWO_GUARDS)
            other.leave_fabric(completed=False)
        if fabric is self.fabric:
            return
        if self.fabric is not None:
            self.leave_fabric(completed=True)
            self.counter = StepCounter()
            self.epoch = None
            self.set_up = SetUpModules()
            self.modules = self.set_up.in_run
        self.take_fabric(fabric, keeps_hooks)
        if self.guard.run:  # A watched function was called before the guard met its Fabric.
            self.guard.close(completed=False)
        self.open()

    def take_fabric(self, fabric: Fabric, keeps_hooks: bool) -> None:
        self.fabric = fabric
        self.precision = fabric.strategy.precision
        self._keeps_hooks = keeps_hooks
        self._is_mixed = "mixed" in self.precision.precision and not casts_weights(self.precision)

    def leave_fabric(self, completed: bool) -> None:
        self.close(completed)
        self._hooks.close()

    def install_hooks(self, fabric: Fabric) -> None:
        if precision_hooks.listener_of(self.precision) is None:
            precision_hooks.install(fabric.strategy, self, self._hooks)

    def open(self) -> None:
        super().open()
        if self.fabric is None or not self.guard.options.enabled:
            return
        self.install_hooks(self.fabric)
        if not self._routes_wrappers:
            self._routes_wrappers = True
            self.undo.callback(setattr, self, "_routes_wrappers", False)
            wrapper_hooks.route_calls(lightning_private.wrapper_class(self.fabric), self.undo)
            self.undo.enter_context(self._looking_for_modules)
            if not self.has_all_modules() or self.set_up.has_any(_step_methods_of):
                self._look_for_wrappers()

    def _look_for_wrappers(self) -> None:
        """Have :meth:`note_wrapper` called at each use of a set-up module, until it has met those that it needs."""
        if self.fabric and self.guard.is_open:
            wrapper_hooks.route_uses(lightning_private.wrapper_class(self.fabric), self._looking_for_modules)

    def describe(self, all_ranks_come: bool) -> Framework | None:
        self.set_up.bring_back()
        framework = self._describe_fabric()
        ranks = framework.ranks
        if ranks.world_size > 1 and not ranks.in_process_group:  # The Fabric is not launched yet.
            return None
        if not (all_ranks_come or ranks.try_barrier("start", patient=True)):
            ranks = ranks.local()
        return replace(
            framework, ranks=ranks, optimizers=lambda: self.optimizers, watched_functions=self.watched_functions
        )

    def _describe_fabric(self) -> Framework:
        fabric = self.fabric
        if fabric is None or self.precision is None:  # A watched function was called with no Fabric.
            output = FrameworkOutput(rank_zero_info)
            return Framework(RankGroup(), torch.get_default_device(), self.modules, output, overrides=overrides)
        output = FrameworkOutput(
            print=rank_zero_info,
            loggers=lambda: [(type(logger).__name__, partial(_log_values, logger)) for logger in fabric.loggers],
            file_prefix=lambda: file_prefix(fabric.loggers),
        )
        return describe_lightning(fabric, self.precision, self.modules, lambda: self._strategy_wrappers, output)

    def close(self, completed: bool) -> None:
        has_logged = self.guard.run is not None and self.fabric is not None and self.fabric.is_global_zero
        if not self._keeps_hooks:
            self._hooks.close()
        try:
            super().close(completed)
        finally:
            self.set_up.end_run()
            self.modules = self.set_up.in_run
            self.optimizers.clear()
            self._wrappers_met.clear()
        for logger in self.fabric.loggers if self.fabric and has_logged else ():
            with suppress(Exception):  # Fabric never flushes its loggers. One that fails has been reported.
                logger.save()

    # Its modules

    def convert_module(self, stock: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        if self.guard.options.shadow and self.precision and casts_buffers(self.precision):
            module = self.guard.casts.convert_module(stock, module)
        else:
            module = stock(module)
        self.open()  # Before the module is counted, which Fabric itself does only afterwards.
        if self._has_marked_modules:
            self.set_up.drop_unused()
        self.set_up.add(module)
        self.note_new_module()
        if _step_methods_of(module):  # Fabric makes the wrapper only after this.
            self._look_for_wrappers()
        self.begin()
        return module

    def setup_module(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        module = stock(*args, **kwargs)
        self._note_strategy_wrapper(module)
        return module

    def setup_module_and_optimizers(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        module, optimizers, *_ = result = stock(*args, **kwargs)
        self._note_strategy_wrapper(module)
        self.optimizers.update(optimizers)
        return result

    def _note_strategy_wrapper(self, module: nn.Module) -> None:
        """Keep what the strategy has made of a module. It may have sharded the weights, or cast them."""
        if module not in self._strategy_wrappers:
            self._strategy_wrappers[module] = None
            if self.guard.run:
                self.guard.run.follow_weights()

    def has_all_modules(self) -> bool:
        """Return whether the guard has met every set-up module. A late ``attach`` meets each at its first use."""
        return self.fabric is None or self.set_up.count >= lightning_private.models_set_up(self.fabric)

    def can_check(self, call: Call, stream: str) -> bool:
        """Return False for a stream's first call if that may use modules which the guard has yet to meet."""
        if self.has_all_modules() or stream in self._streams_met:
            return True
        self._streams_met.add(stream)
        for value in objects_near(call.function, call.args, call.kwargs):
            if lightning_private.is_fabric_module(type(value)) and wrapper_hooks.adapter_of(value) is self:
                self.note_wrapper(value)
        return self.has_all_modules() or call.compares == "outputs"

    @eagerly
    def note_wrapper(self, wrapper: nn.Module) -> None:
        """Make a wrapper's module a part of the run, if it is not yet."""
        if self.is_closed or in_shadow() or wrapper in self._wrappers_met:
            return
        self._wrappers_met.add(wrapper)
        module = lightning_private.original_of(wrapper)
        self._note_strategy_wrapper(lightning_private.strategy_wrapper_of(wrapper))
        if self.set_up.add(module, wrapper):
            self.note_new_module()
        # On one device Fabric calls these directly, and on several through a `forward` that it has swapped.
        for name in _step_methods_of(module):
            wrap(self.undo, wrapper, name, self.call_watched)
        met = {id(lightning_private.original_of(one)) for one in self._wrappers_met}
        if self.has_all_modules() and not self.set_up.has_any(lambda one: id(one) not in met and _step_methods_of(one)):
            self._looking_for_modules.close()

    def call_wrapper(
        self, forward: Callable[..., Any], wrapper: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call a set-up module as a step."""
        if self.is_closed or in_shadow():
            return forward(wrapper, *args, **kwargs)
        self.note_wrapper(wrapper)
        name = self.set_up.name_of(lightning_private.original_of(wrapper))
        return self.call_module(name, MethodType(forward, wrapper), args, kwargs)

    def note_forward_method(self, wrapper: nn.Module, name: str) -> None:
        """Watch a method that was marked as a forward method. On one device Fabric still calls it directly."""
        if self.guard.run and lightning_private.calls_directly(wrapper) and name not in _STEP_METHODS:
            self.note_wrapper(wrapper)
            wrap(self.undo, wrapper, name, self.call_watched)

    # Its precision plugin

    def module_init_context(self, stock: Callable[[], AbstractContextManager[Any]]) -> AbstractContextManager[Any]:
        if not self.is_closed:
            self.open()
        return stock()

    def convert_input(self, stock: Callable[[Any], Any], data: Any) -> Any:
        """Cast a call's inputs, unless the call is strict."""
        if torch.compiler.is_compiling():
            self.note_compiled_call()
        if self._skips_casts():
            return data
        converted = stock(data)
        if self._is_mixed and not torch.compiler.is_compiling():
            self._note_cast_inputs(_tensors_in(converted), _tensors_in(data))
        return converted

    def _note_cast_inputs(self, casts: list[Tensor], originals: list[Tensor]) -> None:
        if len(casts) == len(originals):
            for cast, original in zip(casts, originals, strict=True):
                if cast is not original:
                    self.guard.casts.note_cast_input(cast, original)

    def forward_context(self, stock: Callable[[], AbstractContextManager[Any]]) -> AbstractContextManager[Any]:
        """Return the context of a module's call or of ``fabric.autocast()``, with the guard's precision in it."""
        if not (torch.compiler.is_compiling() or self.is_closed):
            self.open()
        context = nullcontext() if self._skips_casts() else stock()
        if self.guard.casts.is_strict_now():
            return context
        if self._is_strict_call():
            return _both(context, strict_fp32())
        if torch.compiler.is_compiling() or enclosing.watched_call or not self.guard.options.switches_flags:
            return context
        return _both(context, self.flags_for(stage_of_call()))

    def _is_strict_call(self) -> bool:
        return not self.is_closed and self.guard.is_strict_call()

    def _skips_casts(self) -> bool:
        """Return whether to leave out Fabric's casts for this call.

        Mixed precision skips them in strict code. Weights of 16 bits need inputs of 16 bits, unless a replay has
        upcast them.
        """
        if self._is_mixed:
            return self._is_strict_call() or self.guard.casts.is_strict_now()
        return self.guard.casts.are_weights_upcast()

    def pre_backward(self, stock: Callable[..., Any], loss: Tensor, module: nn.Module | None) -> Any:
        self.before_backward(loss)
        return stock(loss, module)

    def backward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.flags_for("train"):
            return stock(*args, **kwargs)

    def post_backward(self, stock: Callable[..., Any], loss: Tensor, module: nn.Module | None) -> Any:
        self.after_backward()
        return stock(loss, module)

    def setup_optimizer(self, stock: Callable[..., Any], optimizer: Any) -> Any:
        self.counter.follows_optimizer = True
        self.optimizers.add(optimizer)
        return stock(optimizer)

    def optimizer_step(self, stock: Callable[..., Any], optimizer: Any, **kwargs: Any) -> Any:
        if in_shadow():
            return stubs.no_op_step(**kwargs)
        self.before_update(optimizer, has_closure=kwargs.get("closure") is not None)
        with self.flags_for("optimizer"):
            result = stock(optimizer, **kwargs)
        self.after_update(optimizer)
        return result


def _step_methods_of(module: nn.Module) -> list[str]:
    """Return the names of the module's own methods among those that Fabric treats as forward methods."""
    return [name for name in _STEP_METHODS if has_own_method(module, name)]


def _log_values(logger: Logger, values: dict[str, float], step: int) -> None:
    with lightning_private.keeping_row_count(logger):
        logger.log_metrics(values, step)


def _tensors_in(data: Any) -> list[Tensor]:
    """Return the tensors in ``data``, in the order in which Fabric visits them."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    apply_to_collection(data, Tensor, note)
    return found


@contextmanager
def _both(outer: AbstractContextManager[Any], inner: AbstractContextManager[Any]) -> Iterator[None]:
    with outer, inner:
        yield
