"""Runs a step again in a sandbox."""

import traceback
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._flags.autocast import no_autocast
from .._flags.override import overriding
from .._policy import FP32, INHERIT
from .._strict import strict_state
from .._strict.modules import is_metric, named_modules
from .._strict.operations import StrictOperations
from .._utils.distributed import RankGroup
from .._utils.errors import UnsafeToReplay, is_out_of_memory
from .._utils.patching import assign
from .._utils.torch_private import reset_sharded_module, settle_sharded_module
from .attention import comparable_attention
from .collectives import GuardedCollectives
from .copier import Copier
from .gradients import Backward, Gradient, norm, subsample
from .half_kernels import HalfKernel, candidates
from .recording import LOSS, Recording, Value, loss_in, stand_in_loss
from .rng import Float32Draws
from .sandbox import sandbox
from .signals import deliver_ctrl_c
from .step import Step
from .tensors import TensorCopies
from .variants import STRICT, Variant, batch_size, leading_part


@dataclass
class Outcome:
    values: dict[str, Value]
    gradient: Gradient = field(default_factory=dict)
    """Kept only for a reference."""
    gradient_size: Tensor | None = None
    """A reference's norm, or the distance from the reference."""
    is_subsampled: bool = False

    def subsample(self) -> None:
        """Free most of a reference's memory. Distances from its gradient become estimates."""
        if not self.is_subsampled:
            self.is_subsampled = True
            subsample(self.gradient)


@dataclass
class Adjustments:
    """What a kind of step has turned out to need for its replays to run. Later checks start from it."""

    batch_share: float = 1.0
    upcasts: bool = False
    """For a step that casts to 16 bits itself, and counts on autocast to make the types agree."""
    half_kernels: list[HalfKernel] = field(default_factory=list)


@dataclass
class Replayer:
    """Replays one step. Its settings hold for all variants, so that their outcomes can be compared."""

    step: Step
    ranks: RankGroup
    adjustments: Adjustments = field(default_factory=Adjustments)
    has_float64: bool = False
    """Whether one of the variants is in float64."""
    kept_half: set[str] = field(default_factory=set)
    """The names of the kernels that stayed in 16 bits in a reference."""
    refusers: list[HalfKernel] = field(default_factory=list)
    """What may have refused float32, if a reference raised."""

    def run(
        self, variant: Variant, reference: Outcome | None = None, observer: AbstractContextManager[Any] | None = None
    ) -> Outcome:
        """Replay, measuring the gradient against ``reference``. With an ``observer``, only the forward pass runs."""
        step = self.step
        deliver_ctrl_c()
        if step.sharded and self.ranks.world_size > 1 and not self.ranks.is_distributed:
            raise UnsafeToReplay("the weights are sharded, and not all ranks came to the check")
        for module in step.sharded:
            settle_sharded_module(module)
        tensors = TensorCopies(variant.alteration(step.modules), share_parameters=bool(step.sharded))
        with overriding(FP32 if variant.dtype else INHERIT), sandbox(tensors, step.device) as copier:
            try:
                return self._run(copier, variant, reference, observer)
            except BaseException as error:
                if variant == STRICT and step.half and _may_be_about_types(error):
                    self.refusers = candidates(error)
                traceback.clear_frames(error.__traceback__)  # They hold the copies and the activations.
                raise

    def _run(
        self, copier: Copier, variant: Variant, reference: Outcome | None, observer: AbstractContextManager[Any] | None
    ) -> Outcome:
        step = self.step
        scale = None if variant.dtype else step.scale_loss
        backward = Backward(copier.tensors.trainable, reference.gradient if reference else None, scale)
        takes_gradient = step.needs_grad and step.compares in ("loss", "result") and not (step.sharded or observer)
        recording = Recording(backward if takes_gradient else None, keeps_logs=step.compares == "logs")
        function, args, kwargs = self._isolate(copier, recording, variant)
        metrics = self._fresh_metrics(copier) if step.compares == "logs" else {}
        with ExitStack() as stack:
            backward.watch_direct_calls(stack)
            self._enter_modes(stack, variant)
            with torch.set_grad_enabled(step.needs_grad and not step.sharded), observer or nullcontext():
                with no_autocast() if variant.dtype else step.context():
                    result = function(*args, **kwargs)
                loss = self._record(result, recording)
                if loss is not None and takes_gradient:
                    backward.run(loss, last=True)
                recording.compute_metrics(metrics)
        outcome = Outcome(recording.values)
        if backward.ran and reference is None:
            outcome.gradient = backward.gradient()
            outcome.gradient_size = norm(list(outcome.gradient.values()))
        elif backward.ran:
            outcome.gradient_size = backward.distance()
        return outcome

    def _isolate(self, copier: Copier, recording: Recording, variant: Variant) -> tuple[Any, Any, Any]:
        step = self.step
        if step.prepare:
            step.prepare(copier, recording)
        for module in step.modules:
            copier.copy(module)
        function, args, kwargs = copier.copy(step.function), copier.copy(step.args), copier.copy(step.kwargs)
        copier.follow_closures(function)
        for module in copier.modules if step.device.type == "cuda" else ():
            if isinstance(module, nn.RNNBase):
                module.dropout = 0.0  # cuDNN draws its masks from a hidden state, which cannot be put back.
                if variant.dtype:  # Its weights may be new tensors, and cuDNN wants them in one buffer.
                    module.flatten_parameters()
        if (share := self.adjustments.batch_share) < 1:
            size = batch_size((args, kwargs))
            if size == 1:
                raise UnsafeToReplay("a replay ran out of memory, and the batch cannot be split")
            with torch.enable_grad():
                args, kwargs = leading_part((args, kwargs), size, max(1, int(size * share)))
        return function, args, kwargs

    def _fresh_metrics(self, copier: Copier) -> dict[str, Any]:
        """Empties the copies of all torchmetrics objects, and returns the outermost ones by name."""
        metrics: list[Any] = [module for module in copier.modules if is_metric(module)]
        if not metrics:
            return {}
        for metric in metrics:
            metric.reset()
            metric.distributed_available_fn = bool  # Says no: each rank judges its own batch.
        inner = {id(part) for metric in metrics for part in metric.modules() if part is not metric}
        named = {name: module for root in self.step.modules for name, module in named_modules(root).items()}
        return {name: module for name, module in named.items() if is_metric(module) and id(module) not in inner}

    def _enter_modes(self, stack: ExitStack, variant: Variant) -> None:
        step = self.step
        if variant.dtype:
            assign(stack, strict_state.thread, "is_reference", True)
            assign(stack, strict_state.run, "half_weights", None)
            if variant.dtype == torch.float64 or torch.get_default_dtype() != torch.float64:
                torch.set_default_dtype(variant.dtype)
            if self.adjustments.upcasts or (step.sharded and step.half):  # Sharded weights have no copies to widen.
                stack.enter_context(StrictOperations())
        for module in step.sharded:
            stack.callback(reset_sharded_module, module)
        if self.ranks.in_process_group:
            live = [weight for module in step.modules for weight in module.parameters()] if step.sharded else []
            stack.enter_context(GuardedCollectives(self.ranks, live))
        if step.half or self.has_float64:
            stack.enter_context(Float32Draws())
            stack.enter_context(comparable_attention(step.half, self.kept_half.add))
        for kernel in self.adjustments.half_kernels:
            kernel.install(stack)
            self.kept_half.add(kernel.name)

    def _record(self, result: Any, recording: Recording) -> Tensor | None:
        """Keep what is to be compared, and return what is left to differentiate."""
        compares = self.step.compares
        if recording.has_loss:  # The step ran its own backward.
            return None
        loss = loss_in(result)
        if loss is not None:
            recording.keep(LOSS, loss)
        if compares == "outputs" or (compares == "result" and (loss is None or not loss.requires_grad)):
            if result is not loss:
                recording.keep("output", result)
            if loss is None and recording.backward:
                return stand_in_loss(result)
        return loss


def _may_be_about_types(error: BaseException) -> bool:
    return isinstance(error, Exception) and not (isinstance(error, UnsafeToReplay) or is_out_of_memory(error))
