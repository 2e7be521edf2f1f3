"""Ties the monitor to a Fabric, which has no loop and no hooks, through the methods of its precision plugin."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._autocast import autocast_dtype
from .._monitor.host import Host
from .._monitor.monitor import Monitor
from .._patches import patch
from .._replay.copier import Copier
from .._replay.recording import Recording, loss_in
from .._replay.sandbox import in_shadow
from .._replay.stand_ins import do_nothing
from .._replay.step import Step
from .._strict import ambient
from .._strict.region import call_strictly, strict_fp32
from .._strict.widening import remember_uncast
from .._team import Team
from .._torch_private import tree_leaves
from . import common, lightning_private
from .fabric_clock import Clock

_INTERPOSED = ("convert_module", "module_init_context", "forward_context", "convert_input", "optimizer_step")


class _Thread(threading.local):
    in_watched_call = False


_thread = _Thread()


class FabricRun:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.fabric: Any = None
        self.precision: Any = None
        self.watched: list[Callable[..., Any]] = []
        self._modules: list[nn.Module] = []
        self._optimizers: list[Any] = []
        self._wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._clock, self._epoch = Clock(), 0
        self._unbind = ExitStack()
        self._is_closed = self._has_been_called = False

    def __getstate__(self) -> dict[str, Any]:
        """For a spawned process, which opens the run anew at its first use."""
        return {**vars(self), "watched": [], "_wrappers": None, "_unbind": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _wrappers=weakref.WeakSet(), _unbind=ExitStack())

    def bind(self, fabric: Any, for_good: bool) -> None:
        """Args:
        for_good: Stay in place after :meth:`close`, as a plugin that was given to Fabric should.
        """
        precision = fabric.strategy.precision
        if isinstance(interposed := vars(precision).get("convert_input"), partial):
            if interposed.func == self._convert_input:
                return
            raise ValueError("This Fabric already has a PrecisionGuardPlugin. Keep one, with all the options.")
        if self.fabric is not None:
            self.close(completed=True)
        self.fabric, self.precision, self._is_closed = fabric, precision, False
        if self.monitor.options.enabled:
            undo = ExitStack() if for_good else self._unbind
            for owner, name in (*((precision, name) for name in _INTERPOSED), (fabric.strategy, "setup_optimizer")):
                patch(undo, owner, name, partial(getattr(self, f"_{name}"), getattr(owner, name)))

    def open(self, begin: bool) -> None:
        if not self.monitor.options.enabled:
            return
        self._is_closed = False
        self.monitor.open()
        awaits_launch = self.fabric and self.fabric.world_size > 1 and not Team().in_process_group
        if begin and self.monitor.run is None and not awaits_launch:
            self._begin()

    def _begin(self) -> None:
        if self.fabric:
            host = common.host_for(self.fabric, self.precision, self._modules)
        else:
            host = Host(Team(), torch.get_default_device(), "32-true", self._modules, list, common.rank_zero_info)
        host.near = self.watched
        self._has_been_called = False
        self.monitor.begin(host, "train", self._epoch, self._clock.step, complete=False)

    def close(self, completed: bool) -> None:
        self._is_closed = True
        self._unbind.close()
        self.monitor.close(completed)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if self.monitor.run:
            self.monitor.run.set_epoch(epoch, self._clock.step)

    def state_dict(self) -> dict[str, Any]:
        return {**self.monitor.state_dict(), "step": self._clock.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.monitor.load_state_dict(state)
        self._clock.step, self._epoch = state.get("step", 0), self.monitor.memory.trained_epoch
        if self.monitor.run:
            self.monitor.run.resume(self._epoch, self._clock.step)
            self._has_been_called = False

    def _adopt(self, module: nn.Module) -> None:
        if not any(module is known for known in self._modules):
            self._modules.append(module)
            if self.monitor.run:
                self.monitor.run.mark()

    def _convert_module(self, stock: Callable[..., nn.Module], module: nn.Module) -> nn.Module:
        module = stock(module)
        self._adopt(module)
        self.open(begin=True)
        return module

    def _module_init_context(self, stock: Callable[[], Any]) -> Any:
        if not self._is_closed:
            self.open(begin=False)
        return stock()

    def _setup_optimizer(self, stock: Callable[..., Any], optimizer: Any) -> Any:
        self._clock.follows_optimizer = True
        self._optimizers.append(optimizer)
        return stock(optimizer)

    def _optimizer_step(self, stock: Callable[..., Any], optimizer: Any, **kwargs: Any) -> Any:
        if not any(optimizer is known for known in self._optimizers):
            self._optimizers.append(optimizer)
        result = stock(optimizer, **kwargs)
        self._clock.note_optimizer_step(optimizer)
        return result

    def _is_strict_call(self) -> bool:
        stages = self.monitor.options.strict_stages
        if not stages or self._is_closed:
            return False
        return "train" in stages if torch.is_grad_enabled() else any(stage != "train" for stage in stages)

    def _forward_context(self, stock: Callable[[], Any]) -> AbstractContextManager[Any]:
        if torch.compiler.is_compiling():
            return nullcontext() if self._skips_casts() else stock()
        if not self._is_closed:
            self.monitor.open()
        context = nullcontext() if self._skips_casts() else stock()
        return _strictly(context) if self._is_strict_call() and not ambient.strict_now() else context

    def _skips_casts(self) -> bool:
        if "mixed" in self.precision.precision:
            return ambient.strict_now() or self._is_strict_call()
        return not torch.compiler.is_compiling() and ambient.thread.is_reference

    def _convert_input(self, stock: Callable[[Any], Any], data: Any) -> Any:
        """The first thing that a set-up module calls, with its arguments still uncast."""
        if torch.compiler.is_compiling():
            return data if self._skips_casts() else stock(data)
        wrapper = sys._getframe(1).f_locals.get("self")
        if lightning_private.is_fabric_module(wrapper) and not self._is_closed:
            self._before_module_call(wrapper, *data)
        if self._skips_casts():
            return data
        converted = stock(data)
        if "mixed" in self.precision.precision:
            for cast, original in zip(tree_leaves(converted), tree_leaves(data), strict=False):
                if isinstance(cast, Tensor) and isinstance(original, Tensor) and cast is not original:
                    remember_uncast(cast, original)
        return converted

    def _before_module_call(self, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if in_shadow():
            return
        if wrapper not in self._wrappers:
            self._wrappers.add(wrapper)
            self._adopt(lightning_private.original_of(wrapper))
        if not _thread.in_watched_call:
            index = self._modules.index(lightning_private.original_of(wrapper))
            self._before_call(wrapper.forward, args, kwargs, f"module {index}", "outputs")

    def call_watched(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or self._is_closed or not self.monitor.options.enabled:
            return function(*args, **kwargs)
        if in_shadow() or _thread.in_watched_call:
            return function(*args, **kwargs)
        name = getattr(function, "__qualname__", type(function).__name__)
        describe = self._before_call(function, args, kwargs, name, "result")
        shadow = self.monitor.shadow
        try:
            _thread.in_watched_call = True
            result = call_strictly(function, args, kwargs) if self._is_strict_call() else function(*args, **kwargs)
        except Exception as failure:
            if describe and shadow:
                shadow.diagnose(describe(), failure)
            raise
        finally:
            _thread.in_watched_call = False
        if describe and shadow and shadow.finite.sees_trouble(loss_in(result)):
            shadow.diagnose(describe())
        return result

    def _before_call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], name: str, compares: Any
    ) -> Callable[[], Step] | None:
        """Check the call if that is due. Returns a way to describe it, unless the shadow has no business with it."""
        self.open(begin=True)
        run, shadow, clock = self.monitor.run, self.monitor.shadow, self._clock
        if run is None or shadow is None:
            return None
        if not self._has_been_called:  # Only now is it certain that all modules are set up.
            run.mark(complete=True)
            self._has_been_called = True
        stage = "train" if torch.is_grad_enabled() else "validate"
        stream = f"{stage} {name}"
        is_new = clock.note_training_call(stream) if stage == "train" else False
        run.watch_flags(clock.step)
        if is_new:
            run.note_training()
        if ambient.strict_now() or self._is_strict_call() or not shadow.watches(stage, autocast_dtype() is not None):
            return None
        describe = partial(self._describe, function, args, kwargs, stage, stream, compares)
        if stage == "train":
            if is_new and shadow.is_due(clock.step, stream):
                shadow.check(describe())
        elif clock.starts_evaluation(stream, run.options.check_every_n_steps) or shadow.has_follow_up(stream):
            # Loops often validate on rank 0 alone.
            shadow.check(describe(), alone=not run.host.team.everyone_comes(clock.name_of_call(stream)))
        return describe

    def _describe(
        self, function: Callable[..., Any], args: Any, kwargs: Any, stage: str, stream: str, compares: Any
    ) -> Step:
        run = self.monitor.run
        assert run is not None
        return Step(
            function=function,
            args=args,
            kwargs=kwargs,
            modules=self._modules,
            device=run.host.device,
            stage=stage,
            number=self._clock.step,
            stream=stream,
            compares=compares,
            needs_grad=stage == "train",
            prepare=self._prepare,
            half=autocast_dtype() or run.half,
            scale_loss=common.loss_scaling(self.precision),
            line_search=stage == "train" and common.uses_line_search(self._optimizers),
            sharded=common.sharded_modules(self._modules),
            full_graph=any(map(lightning_private.is_full_graph, self._wrappers)),
        )

    def _prepare(self, copier: Copier, recording: Recording) -> None:
        if self.fabric:
            muted = dict.fromkeys(("print", "call", "save", "clip_gradients"), do_nothing)
            lightning_private.mute_loggers(copier, self.fabric, backward=recording.manual_backward, **muted)
        copier.handles_wrapper = lightning_private.bypass_strategy
        copier.copy([*self._wrappers, *self._optimizers])
        for module in self._modules:
            if hasattr(type(module), "log_dict"):
                recording.stand_in_for(copier.copy(module))


@contextmanager
def _strictly(context: AbstractContextManager[Any]) -> Iterator[None]:
    with context, strict_fp32():
        yield
