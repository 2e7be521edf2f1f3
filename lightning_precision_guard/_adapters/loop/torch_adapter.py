"""Routes the module calls, backward passes and updates of a plain PyTorch loop to the guard."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ... import in_shadow
from ..._guard import Framework, FrameworkOutput, Guard, stubs
from ..._utils.distributed import RankGroup
from ..._utils.force_eager import eagerly
from ..._utils.patching import override_method, replace_all
from ..._utils.torch_private import current_backward_id
from ..deepspeed_engine import is_engine, with_engines
from ..replay_overrides import overrides
from .loop_adapter import LoopAdapter
from .step_counter import StepCounter

_TWO_GUARDS = "Another LoopGuard is open in this process. Keep one, and pass it a list of all the models."
_NOTHING_SEEN = "PrecisionGuard: done, nothing was compared: neither the model nor a watched function was called."

_open_adapters: list["TorchAdapter"] = []
"""The adapter that is open, if any. A second could not tell its own backward passes from those of the first."""


class _ScaledLoss(NamedTuple):
    """What a gradient scaler has made of a loss."""

    scaled: Any
    loss: Any


class TorchAdapter(LoopAdapter):
    """The adapter for a loop with no framework.

    Torch has hooks for an optimizer's step, but none that span a module's call or a backward pass. So those two are
    patched while the guard is open.
    """

    hidden_by_compile = (
        "torch.compile hides the call from the guard. Give LoopGuard the compiled module, and compile a function "
        "before guard.watch"
    )
    no_call_seen = (
        "the optimizer stepped, and the guard has seen no call of the model. Calls of its submodules and of other "
        "methods are not checked, and get no TF32. Wrap the function that computes the loss: "
        "loss_of = guard.watch(loss_of)."
    )

    def __init__(
        self,
        guard: Guard,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        log: Callable[[dict[str, float], int], object] | None,
    ) -> None:
        super().__init__(guard)
        self.is_closed = True
        # A replay must not run DDP's own forward, which prepares for a backward pass that never comes.
        self.modules = [model.module if isinstance(model, DistributedDataParallel) else model for model in models]
        self.optimizers.update(optimizers)
        self.counter.follows_optimizer = bool(optimizers)
        self._log = log
        self._routed_classes: set[type] = set()
        self._scaler: GradScaler | None = None
        self._scaled_in_replay: _ScaledLoss | None = None
        self._has_run_backward = False
        self._updating: Optimizer | None = None
        self._update_flags = ExitStack()

    def enter(self) -> None:
        """Set the policy and the marks, and start to follow the loop.

        The run itself begins with the first call, since the model may yet move to its device.
        """
        if _open_adapters and self.guard.options.enabled:
            [other] = _open_adapters
            if not other.is_added:
                raise RuntimeError(_TWO_GUARDS)
            other.close(completed=True)
        self.open()
        if not self.guard.options.enabled:
            return
        _open_adapters.append(self)
        self.undo.callback(_open_adapters.remove, self)
        self.guard.mark_early(self.modules)
        self.route_module_calls()
        self.undo.callback(replace_all([(torch.autograd, "backward", self._routing_backward)]))
        override_method(self.undo, GradScaler, "scale", self._noting_scaler)
        self.undo.enter_context(register_optimizer_step_pre_hook(self._before_optimizer_step))
        self.undo.enter_context(register_optimizer_step_post_hook(self._after_optimizer_step))
        self.undo.enter_context(self._update_flags)

    def route_module_calls(self) -> None:
        """Make steps of the calls of the modules. Call it again when one has joined."""
        for cls in {type(module) for module in self.modules} - self._routed_classes:
            override_method(self.undo, cls, "__call__", partial(self._routing_calls, cls))
            self._routed_classes.add(cls)
            self.undo.callback(self._routed_classes.remove, cls)

    def close(self, completed: bool) -> None:
        """End the run, or say that none has begun, as when the guard was given the wrong model."""
        has_seen_nothing = self.guard.is_open and self.guard.run is None
        super().close(completed)
        if completed and has_seen_nothing and self.guard.options.shadow:
            print(_NOTHING_SEEN, file=sys.stderr)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy the adapter as it is outside its block, without the patches and the watched functions."""
        arguments = (self.guard, self.modules, list(self.optimizers), self._log)
        counter = StepCounter(self.counter.step, self.counter.follows_optimizer)
        return TorchAdapter, arguments, {"counter": counter, "epoch": self.epoch}

    def describe(self, all_ranks_come: bool) -> Framework:
        is_distributed = dist.is_available() and dist.is_initialized()
        ranks = RankGroup(dist.get_rank(), dist.get_world_size()) if is_distributed else RankGroup()
        weights = [weight for module in self.modules for weight in module.parameters()]
        is_double = bool(weights) and all(weight.dtype == torch.float64 for weight in weights)
        loggers = [("log", self._log)] if self._log else []
        framework = Framework(
            ranks=ranks if ranks.try_barrier("start", patient=True) else ranks.local(),
            device=next((weight.device for weight in weights if not weight.is_cpu), torch.get_default_device()),
            modules=self.modules,
            output=FrameworkOutput(partial(print, file=sys.stderr), lambda: loggers),
            optimizers=lambda: self.optimizers,
            scaler=self._scaler_in_use,
            watched_functions=self.watched_functions,
            dtype=torch.float64 if is_double else torch.float32,
            overrides=self._overrides,
            wrappers=lambda: self.modules,
        )
        return with_engines(framework) if any(map(is_engine, self.modules)) else framework

    def _routing_calls(self, cls: type, original: Callable[..., Any]) -> Callable[..., Any]:
        """Return a ``__call__`` for a class, under which the calls of the guarded models of that class are steps."""

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            for index, model in enumerate(self.modules):
                # A model of a subclass may come here too, after its own class has made a step of the call.
                if module is model and type(model) is cls:
                    forward = partial(_call_by_strict_stages, self.guard, partial(original, module))
                    return self.call_module(f"module {index}", forward, args, kwargs)
            return original(module, *args, **kwargs)

        return call

    def _routing_backward(self, original: Callable[..., None]) -> Callable[..., None]:
        """Return a replacement for ``torch.autograd.backward``, which ``Tensor.backward`` calls."""

        @eagerly
        @wraps(original)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            scaling = self._scaled_in_replay
            if scaling and scaling.scaled is tensors:
                # The replay applies the scale itself, so that it can tell an overflow that the scaler would absorb.
                self._scaled_in_replay = None
                stubs.run_backward(scaling.loss, *args, **kwargs)
                return
            if in_shadow() or current_backward_id() != -1:  # A reentrant checkpoint runs one backward inside another.
                original(tensors, *args, **kwargs)
                return
            self._has_run_backward = True
            self.before_backward(tensors if isinstance(tensors, Tensor) else next(iter(tensors), None))
            with self.flags_for("train"):
                original(tensors, *args, **kwargs)
            self.after_backward()

        return backward

    def _noting_scaler(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Return a replacement for ``GradScaler.scale`` that notes which scaler the loop uses."""

        def scale(scaler: GradScaler, outputs: Any) -> Any:
            if not in_shadow() and scaler.is_enabled():
                self._scaler = scaler
            return original(scaler, outputs)

        return scale

    def _scale_in_replay(self, scaler: GradScaler, outputs: Any) -> Any:
        """Stand in for ``scaler.scale`` in a replay of a function that goes on to call ``backward`` itself."""
        scaled = type(scaler).scale(scaler, outputs)
        self._scaled_in_replay = _ScaledLoss(scaled, outputs) if isinstance(outputs, Tensor) else None
        return scaled

    def _overrides(self, value: object) -> Mapping[str, Any]:
        """Return the attributes to replace on an object during a replay, in which DDP only calls its module."""
        if isinstance(value, DistributedDataParallel):
            return {"forward": partial(value.module)}
        if isinstance(value, GradScaler) and value.is_enabled():
            return {**overrides(value), "scale": partial(self._scale_in_replay, value)}
        return overrides(value)

    def _scaler_in_use(self) -> GradScaler | None:
        """Return the loop's gradient scaler.

        The first check comes before the loop has used one. Under fp16 it is taken to have one, since the gradient
        would otherwise seem to underflow.
        """
        if self._scaler or self._has_run_backward:
            return self._scaler
        for device_type in ("cuda", "cpu"):
            if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) == torch.float16:
                return GradScaler(device_type)
        return None

    @eagerly
    def _before_optimizer_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # The hooks run again for an optimizer whose `step` calls that of its parent class.
        if in_shadow() or optimizer is self._updating or not self._trains_our_model(optimizer):
            return
        self.begin(all_ranks_come=False)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self.before_update(optimizer, has_closure=closure is not None)
        self._updating = optimizer
        self._update_flags.close()  # An earlier step has left them in force if it raised.
        self._update_flags.enter_context(self.flags_for("optimizer"))

    @eagerly
    def _after_optimizer_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if optimizer is self._updating and not in_shadow():
            self._updating = None
            self._update_flags.close()
            self.after_update(optimizer)

    def _trains_our_model(self, optimizer: Optimizer) -> bool:
        """Return whether an optimizer is known to the guard, or has a weight of the models."""
        if optimizer in self.optimizers:
            return True
        ours = {id(weight) for module in self.modules for weight in module.parameters()}
        return any(id(weight) in ours for group in optimizer.param_groups for weight in group["params"])


def _call_by_strict_stages(guard: Guard, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return guard.call_unchecked(forward, args, kwargs)
