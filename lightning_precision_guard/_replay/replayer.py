"""Runs a step again in a sandbox, in one variant."""

import math
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._flags.autocast import HALF_DTYPES, autocast_devices, no_autocast
from .._flags.override import overriding
from .._policy import FP32, INHERIT
from .._strict import float8, strict_state
from .._strict.module_names import named_modules
from .._strict.modules import is_metric
from .._strict.operations import StrictOperations
from .._utils.distributed import RankGroup
from .._utils.errors import UnsafeToReplay, is_cuda_error, is_out_of_memory
from .._utils.patching import assign
from .._utils.torch_private import (
    UNCACHED_METRIC,
    empty_metric_state,
    flatten_new_rnn_weights,
    has_scripted_state,
    is_freed,
    next_sequence_number,
)
from .comparable_attention import comparable_attention
from .gradients import Backward, Gradient
from .half_kernels import HalfKernel, candidates
from .journal import Journal
from .matched_convolutions import match_convolutions
from .node_numbers import advance_device_threads
from .operators import Confiner, HalfUse, Observer, Selector
from .replay_values import ReplayValues, Value
from .sandbox import Sandbox
from .sharding import CAST_INPUTS, install_twins, is_sharded, sharded_parts
from .sharding.sharded_backward import ShardedBackward
from .sharding.twins import TwinPrecision, Twins
from .signals import deliver_ctrl_c
from .snapshots import is_leaf
from .splitting import fails_when_split, leading_samples
from .step import Step
from .stubs import no_op, no_op_step
from .thread_state import refuse, stop, thread
from .upcast_operators import UpcastLiterals
from .variants import STRICT, Variant

_SMALL_TENSOR = 2**16
_HUGE_TENSOR = 2**20
_LARGE_SHARD = 2**12
_SECONDS_TO_WAIT_FOR_A_TURN = 5
_HAVE_AUTOGRAD_THREADS = ("cuda", "xpu", "mps")
_turn = threading.RLock()


class _OtherShardedModule(UnsafeToReplay):
    """Ends a replay that has reached a sharded module outside the guarded model, such as a teacher."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__("the step uses a sharded module that has no twins yet")
        self.module = module


@dataclass
class Outcome:
    """The values and the gradient that one replay produced."""

    values: dict[str, Value]
    gradient: Gradient = field(default_factory=dict)
    """The gradient, which is kept only for a reference."""
    gradient_size: Tensor | None = None
    """The norm of a reference's gradient, or the distance of another replay's gradient from the reference's."""
    sizes: dict[int, Tensor] = field(default_factory=dict)
    distances: dict[int, Tensor] = field(default_factory=dict)
    """The norms and the distances of the single weights' gradients, where they are known."""
    products: int = 0
    """The number of matmuls, convolutions and the like."""


@dataclass(frozen=True)
class ReplayHooks:
    """The callbacks and options that the search and the tests for noise add to a replay."""

    observer: Observer | None = None
    selector: Selector | None = None
    forward_only: bool = False
    confiner: Confiner | None = None
    keeps_whole_gradient: bool = False
    at_end: Callable[[Journal, ReplayValues], None] | None = None
    """Is called when the step has returned or raised, before its writes are put back."""


NO_HOOKS = ReplayHooks()


@dataclass
class Adjustments:
    """The settings that a kind of step has turned out to need for its replays to run. Later checks start from them."""

    batch_share: float = 1.0
    half_use: HalfUse = field(default_factory=HalfUse)
    keeps_casts: bool = False
    """Whether the reference keeps the step's own casts. A step that reads the bits of a 16-bit tensor needs them."""
    half_kernels: list[HalfKernel] = field(default_factory=list)
    cuda_error: BaseException | None = None
    """A CUDA error that a replay raised. No further replay runs, as the error may have ended the CUDA context."""


@dataclass
class Replayer:
    """The runner of one step's replays. Its settings hold for all variants, so that their outcomes can be compared."""

    step: Step
    ranks: RankGroup
    adjustments: Adjustments = field(default_factory=Adjustments)
    has_float64: bool = False
    """Whether one of the variants is in float64."""
    kept_half: set[str] = field(default_factory=set)
    """The names of the kernels that stayed in 16 bits in a reference."""
    opaque: set[str] = field(default_factory=set)
    """A description of each thing that may round alike in all replays."""
    switched_kernels: set[str] = field(default_factory=set)
    """The names of the Triton kernels that use TF32 in training, and not in a reference."""
    suspect_kernels: list[HalfKernel] | None = None
    """The calls that may have refused float32, if a reference raised."""
    scale_loss: Callable[[Tensor], Tensor] | None = field(init=False)
    """What scales the loss of a replay as trained. At first it is the step's own gradient scaler."""

    def __post_init__(self) -> None:
        self.scale_loss = self.step.precision.scale_loss

    @property
    def half(self) -> torch.dtype | None:
        """The 16-bit type of the framework, or else the coarsest that the step's own code was seen to use."""
        used = (dtype for dtype in (torch.bfloat16, torch.float16) if dtype in self.adjustments.half_use.dtypes)
        return self.step.precision.half or next(used, None)

    @property
    def lowers_itself(self) -> bool:
        """Whether the step opens an autocast, or uses 16 bits that the framework did not ask for."""
        use = self.adjustments.half_use
        return bool(use.autocasts.keys() - {None} or use.dtypes - {self.step.precision.half})

    def run(self, variant: Variant, reference: Outcome | None = None, hooks: ReplayHooks = NO_HOOKS) -> Outcome:
        """Replay the step in one variant. With a ``reference``, measure the gradient's distance from it."""
        while True:
            try:
                return self._run_once(variant, reference, hooks)
            except _OtherShardedModule as met:
                sharded = list(dict.fromkeys([*self.step.replay.sharded, *sharded_parts([met.module])]))
                self.step = replace(self.step, replay=replace(self.step.replay, sharded=sharded))

    def _run_once(self, variant: Variant, reference: Outcome | None, hooks: ReplayHooks) -> Outcome:
        step = self.step
        keys = dict[int, int]()
        deliver_ctrl_c()
        if self.adjustments.cuda_error:
            raise self.adjustments.cuda_error
        if step.replay.sharded and self.ranks.world_size > 1 and not self.ranks.is_distributed:
            raise UnsafeToReplay("the weights are sharded, and not all ranks came to the check. Call it on every rank")
        compares_types = (bool(self.half) or self.has_float64) and variant.is_comparable
        uncast = {
            id(cast): original for name, (cast, original) in step.precision.uncast.items() if name != variant.keeps_cast
        }
        first_number = next_sequence_number()
        try:
            with _taking_turns(), overriding(FP32 if variant.dtype else INHERIT), ExitStack() as stack:
                for kernel in self.adjustments.half_kernels:
                    kernel.install(stack)
                    self.kept_half.add(kernel.name)
                if float8.layer_classes():
                    stack.enter_context(float8.bypass)
                if hooks.selector:
                    assign(stack, strict_state.thread, "is_selected", partial(hooks.selector, None))
                if compares_types:
                    stack.enter_context(comparable_attention(self.half, self.kept_half.add))
                twins = install_twins(step.replay.sharded, _twin_precision(variant), stack)
                tensor_for = partial(self._tensor_for, variant, keys, uncast if variant.dtype else {}, twins)
                sandbox = Sandbox(step, self.ranks, self._overrides, tensor_for, compares_types)
                sandbox.mode.observer = hooks.observer
                sandbox.mode.selector = hooks.selector
                sandbox.mode.confiner = hooks.confiner
                if not variant.dtype:
                    sandbox.mode.half_use = self.adjustments.half_use
                backward = self._backward_for(sandbox, variant, reference, keys, twins, hooks)
                outcome = sandbox.run(partial(self._replay, sandbox, variant, backward, hooks))
                self.opaque |= sandbox.mode.opaque
                self.switched_kernels |= sandbox.switched_kernels
            if step.replay.sharded and outcome.gradient_size is not None:
                sizes = self.ranks.all_gather("gradient", outcome.gradient_size.item())
                outcome.gradient_size = torch.tensor(math.hypot(*sizes), dtype=torch.float64, device="cpu")
            return outcome
        except BaseException as error:
            is_about_code = variant == STRICT and reference is None and _may_be_about_types(error)
            if is_about_code:
                self.suspect_kernels = candidates(error, [step.call.function, *step.modules])
            if is_cuda_error(error):
                self.adjustments.cuda_error = error
            traceback.clear_frames(error.__traceback__)  # The traceback's frames hold the activations.
            if is_about_code and self.adjustments.batch_share < 1:
                raise fails_when_split(error) from error
            raise
        finally:
            if step.device.type in _HAVE_AUTOGRAD_THREADS and not self.adjustments.cuda_error:
                advance_device_threads(_devices_of(step), first_number)

    def abort_after_cuda_error(self) -> None:
        """Raise :class:`Aborted` on all ranks if a replay has met a CUDA error on any. Call it on every rank."""
        with self.ranks.sync_errors():
            if self.adjustments.cuda_error:
                raise self.adjustments.cuda_error

    def _backward_for(
        self,
        sandbox: Sandbox,
        variant: Variant,
        reference: Outcome | None,
        keys: dict[int, int],
        twins: Twins,
        hooks: ReplayHooks,
    ) -> Backward:
        gradient = reference.gradient if reference else None
        scale = None if variant.dtype else self.scale_loss
        save = partial(sandbox.mode.before_write, values=False)
        may_underflow = torch.float16 in (self.step.precision.half, *self.adjustments.half_use.dtypes)
        if self.step.replay.sharded:
            return ShardedBackward(twins, keys, gradient, scale, save, may_underflow, _LARGE_SHARD)
        folds_from = math.inf if hooks.keeps_whole_gradient else _HUGE_TENSOR
        backward = Backward(keys, gradient, scale, save, may_underflow, folds_from)
        backward.around_builtin_pass = sandbox.around_builtin_backward
        return backward

    def _replay(self, sandbox: Sandbox, variant: Variant, backward: Backward, hooks: ReplayHooks) -> Outcome:
        step = self.step
        mode = sandbox.mode
        half_use = self.adjustments.half_use
        has_gradient = step.call.needs_grad and step.call.compares in ("loss", "result")
        takes_gradient = has_gradient and step.replay.takes_gradient and not hooks.forward_only
        values = ReplayValues(step.call.compares, backward, takes_gradient)
        # A recording reaches what it needs by itself. The function that it stands for does not run.
        function = step.call.function if step.call.verify else sandbox.reach(step.call.function)
        function = sandbox.reach(step.call.through_wrapper) or function
        args, kwargs = sandbox.reach((step.call.args, step.call.kwargs))
        if step.device.type == "cuda" and variant.dtype and step.precision.half:
            # cuDNN wants the upcast weights in one buffer. An alteration would undo that, so none is set yet.
            with sandbox.watching():
                flatten_new_rnn_weights(step.modules)
        for tensor in step.replay.writes:
            mode.before_write(tensor)
        prepare = sandbox.reach(step.call.prepare)
        mode.alteration = variant.alteration(step.modules, step.replay.perturbed)
        metrics = self._metrics() if step.call.compares in ("logs", "metrics") else {}
        with ExitStack() as stack:
            if hooks.at_end:
                stack.callback(hooks.at_end, sandbox.journal, values)
            assign(stack, thread, "values", values)
            assign(stack, thread, "reach", sandbox.reach)
            if hasattr(torch.jit, "optimized_execution"):
                # TorchScript fuses its kernels after some calls, and a replay must not bring that forward.
                stack.enter_context(torch.jit.optimized_execution(False))
            for scripted in _scripted_modules(step):  # Their weights lie where the journal does not look.
                sandbox.reach(list(scripted.parameters()))
            assign(stack, thread, "autocasts", mode.half_use.autocasts)
            if variant.dtype:
                self._make_strict(stack, self.adjustments.keeps_casts or variant.keeps_cast == CAST_INPUTS)
            if variant.dtype == torch.float64:
                match_convolutions(lambda: True, stack)
            elif mode.selector and self.half:
                match_convolutions(strict_state.thread.is_selected, stack)
            if half_use.has_literals:
                stack.enter_context(UpcastLiterals(lambda: thread.undoes_casts or strict_state.thread.is_selected()))
            with sandbox.watching(), torch.set_grad_enabled(step.call.needs_grad):
                if prepare:
                    args = (prepare(args[0]), *args[1:])
                if (share := self.adjustments.batch_share) < 1:
                    args, kwargs = leading_samples((args, kwargs), share, partial(sandbox.reach, opens=True))
                with no_autocast() if variant.dtype else step.call.context():
                    if autocast_devices():  # The user's loop may have opened it around the step.
                        thread.autocasts.setdefault(None, 0)
                    result = function(*args, **kwargs)
                values.finish(result, metrics)
        outcome = Outcome(values.values, products=mode.products)
        if backward.ran and takes_gradient and backward.is_reference:
            outcome.gradient, outcome.gradient_size = backward.gradient()
        elif backward.ran and takes_gradient:
            outcome.gradient_size = backward.distance()
        outcome.sizes = backward.sizes
        outcome.distances = backward.distances
        return outcome

    def _make_strict(self, stack: ExitStack, keeps_casts: bool) -> None:
        """Make this thread's replay a reference, which computes in float32, until ``stack`` closes."""
        assign(stack, strict_state.thread, "is_reference", True)
        assign(stack, thread, "undoes_casts", not keeps_casts)
        assign(stack, thread, "half_nodes", set())
        if torch.get_default_dtype() in HALF_DTYPES:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        if keeps_casts:
            stack.enter_context(StrictOperations())

    def _tensor_for(
        self, variant: Variant, keys: dict[int, int], uncast: dict[int, Tensor], twins: Twins, tensor: Tensor
    ) -> Tensor:
        """Return the tensor that the replay is to use for ``tensor``, and note in ``keys`` whose gradient it gets.

        That is the tensor itself, unless it has an original in ``uncast`` or a twin, is upcast, has a graph that the
        real step needs, or is an inference tensor.
        """
        if nn.parameter.is_lazy(tensor):
            raise UnsafeToReplay("lazy parameters were not yet initialised. Checks start once each has been used")
        if id(tensor) in uncast:
            return uncast[id(tensor)].to(tensor.device, torch.float32, copy=True)
        is_sharded_step = bool(self.step.replay.sharded)
        if is_sharded_step and (id(tensor) in twins.ids or is_freed(tensor)):
            return tensor
        if id(tensor) in twins.substitutes:
            return twins.substitutes[id(tensor)]
        upcasts = bool(variant.dtype) and tensor.dtype in HALF_DTYPES
        leaf = tensor
        replacement = tensor
        is_in_real_backward = is_sharded_step and tensor.requires_grad  # Hooks such as DDP's would run in it.
        if upcasts or is_in_real_backward or not is_leaf(tensor) or tensor.is_inference():
            leaf = tensor.detach().to(torch.float32 if upcasts else tensor.dtype, copy=tensor.is_inference())
            if type(tensor) is nn.Parameter:
                leaf = nn.Parameter(leaf, requires_grad=False)
            if type(leaf) is not type(tensor):
                leaf = leaf.as_subclass(type(tensor))
            replacement = leaf
            leaf.requires_grad = tensor.requires_grad
            # The step may write to it in place, as to a running sum, which a leaf would not allow.
            if not is_leaf(tensor) and tensor.numel() <= _SMALL_TENSOR:
                with torch.enable_grad():
                    replacement = leaf.clone() if type(leaf) is Tensor else leaf
        if tensor.requires_grad or isinstance(tensor, nn.Parameter):  # The step may unfreeze it.
            keys[id(leaf)] = id(tensor)
        return replacement

    def _overrides(self, value: Any) -> Mapping[str, Any]:
        """Return the attributes that an object has in the replay instead of its own."""
        # An optimizer must not step, so that all losses of a step are compared at the same weights.
        if isinstance(value, (Optimizer, LRScheduler)) and self.step.call.compares != "update":
            return {"step": no_op_step, "zero_grad": no_op}
        if isinstance(value, getattr(torch.jit, "ScriptModule", ())) and has_scripted_state(value):
            refuse("uses a TorchScript module that changes its attributes", "Use the module without scripting it")
        if isinstance(value, nn.Module) and is_sharded(value) and value not in self.step.replay.sharded:
            stop(_OtherShardedModule(value))
        if isinstance(value, nn.RNNBase) and self.step.device.type == "cuda":
            return {"dropout": 0.0}  # cuDNN draws its masks from a hidden state, which cannot be put back.
        if self.step.call.compares in ("logs", "metrics") and isinstance(value, nn.Module) and is_metric(value):
            state = empty_metric_state(value) if self.step.call.compares == "logs" else UNCACHED_METRIC
            return {**state, "distributed_available_fn": bool}  # Each rank judges its own samples.
        return self.step.replay.overrides(value)

    def _metrics(self) -> dict[str, Any]:
        """Return the outermost torchmetrics objects, by name."""
        named = {name: module for root in self.step.modules for name, module in named_modules(root).items()}
        metrics = {name: module for name, module in named.items() if is_metric(module)}
        inner = {id(part) for metric in metrics.values() for part in metric.modules() if part is not metric}
        return {name: metric for name, metric in metrics.items() if id(metric) not in inner}


@contextmanager
def _taking_turns() -> Iterator[None]:
    """Run one replay at a time, but go ahead anyway after a few seconds of waiting.

    The flags are process-wide, so replays on two threads would upset each other. The wait is limited because the
    running replay may itself be waiting for this thread.
    """
    has_turn = _turn.acquire(timeout=_SECONDS_TO_WAIT_FOR_A_TURN)
    try:
        yield
    finally:
        if has_turn:
            _turn.release()


def _twin_precision(variant: Variant) -> TwinPrecision:
    """Return how FSDP works in a variant. In a reference it gathers the shards as they are, or upcast."""
    is_as_trained = variant.dtype is None
    return TwinPrecision(variant.shard_conversion(), is_as_trained, is_as_trained or variant.keeps_cast == CAST_INPUTS)


def _scripted_modules(step: Step) -> list[nn.Module]:
    parts = (part for module in step.modules for part in module.modules())
    return [part for part in parts if isinstance(part, getattr(torch.jit, "ScriptModule", ()))]


def _devices_of(step: Step) -> set[torch.device]:
    """Return the step's device, and the others of its type over which the model is spread."""
    devices = {weight.device for module in step.modules for weight in module.parameters()}
    return {device for device in devices if device.type == step.device.type} or {step.device}


def _may_be_about_types(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, UnsafeToReplay):
        return False
    return not (is_out_of_memory(error) or is_cuda_error(error))
