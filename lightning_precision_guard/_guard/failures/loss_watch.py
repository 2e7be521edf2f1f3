"""Has a loss or a gradient that is not finite diagnosed. In a run that cures, its batch may be dropped."""

import math
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..._replay.replay_values import loss_in
from ..._utils.dispatcher import no_dispatch_modes, no_function_modes
from ..._utils.torch_private import collectives_started, is_wrapper_subclass, local_shard
from ..context import RunContext
from ..precision import RunPrecision
from ..steps import RealStep
from .diagnosis import Cause, Diagnosis
from .dropped_batch import are_gradients_finite, mute_backward, size_of_gradients, zero_gradients
from .retry import Retries
from .unexplained_loss import UnexplainedLoss

_MOST_FRUITLESS_DIAGNOSES = 3
_Kind = Literal["loss", "gradient"]


class _Suspect(NamedTuple):
    """The step that a watched loss or gradient comes from."""

    real_step: RealStep | None
    """The step to replay. None for a training loss that no replay can reach."""
    number: int
    kind: _Kind
    loss: "weakref.ref[Tensor] | None"


class _InTransit(NamedTuple):
    """A number on its way from a CUDA device to the host."""

    copy: Tensor
    stream: torch.cuda.Stream
    arrived: torch.cuda.Event
    suspect: _Suspect


class LossWatch:
    """Looks at the loss of every step, and in a run that cures at its gradient too.

    On one CUDA device the host waits for the loss only once backward is queued, so the device stays busy. With several
    ranks a run that cures has to know before backward, whose collectives would spread a NaN to all of them.
    """

    def __init__(
        self,
        context: RunContext,
        precision: RunPrecision,
        diagnosis: Diagnosis,
        retries: Retries,
        unexplained_loss: UnexplainedLoss,
        undo: ExitStack,
    ) -> None:
        self._options = context.options
        self._framework = context.framework
        self._precision = precision
        self._diagnosis = diagnosis
        self._retries = retries
        self._unexplained_loss = unexplained_loss
        self.in_transit: list[_InTransit] = []
        self._last_training_step: RealStep | None = None
        """The latest step since the last update that gave a loss with a gradient."""
        self.has_dropped = False
        """Whether a batch was dropped since :meth:`clean_up`."""
        self._has_bad_gradients = False
        self._last_failed_step = -1
        """The latest step in which something was not finite."""
        self._has_dropped_last_failed_step = False
        self._last_cause = Cause.OTHER
        self._fruitless_in_a_row = {"loss": 0, "gradient": 0}
        self._other_diagnoses = 0
        self._skipped_batches = 0
        self._muting = undo.enter_context(ExitStack())

    def watch(self, result: Any, real_step: RealStep | None, number: int) -> None:
        """Look at the loss in a step's result. ``real_step`` is None for a training loss that no replay can reach."""
        if (loss := loss_in(result)) is None:
            return
        value = loss if type(loss) is Tensor else local_shard(loss)
        if type(value) is not Tensor and is_wrapper_subclass(type(value)):
            return
        if not value.is_cpu and (not value.is_cuda or torch.cuda.is_current_stream_capturing()):
            return
        if real_step and loss.requires_grad and self._precision.can_cure:
            self._last_training_step = real_step
        if value.is_cuda and real_step:  # Any other loss is about to be differentiated, and is examined after that.
            self._receive()
        self._look_at(value, "loss", real_step, number, weakref.ref(loss))

    def watch_loop_loss(self, loss: Any, number: int, has_autocast: bool) -> None:
        """Look at a loss that the user's loop has computed itself, where no replay can reach it."""
        if self._precision.protects_updates and (not has_autocast or self._options.pins_or_falls_back):
            self.watch(loss, None, number)

    def watch_gradients(self, optimizer: Any, real_step: RealStep | None, number: int, has_autocast: bool) -> None:
        """Look at the gradients that an optimizer is about to use. They can be NaN where the loss is finite."""
        last_step = self._last_training_step
        self._last_training_step = None
        # A scaler itself skips a gradient that is not finite.
        if self._framework.scaler() is not None or (has_autocast and not self._options.pins_or_falls_back):
            return
        with no_function_modes(), no_dispatch_modes():
            size = size_of_gradients(optimizer)
        if size is not None and (size.is_cpu or size.is_cuda):
            step = real_step if real_step and real_step.gives_loss else last_step
            self._look_at(size, "gradient", step, number)

    def watch_skipped_batch(self, real_step: RealStep) -> None:
        """Diagnose the 1st, 2nd, 4th ... training step that returns None, as many do for a loss that is not finite."""
        self._skipped_batches += 1
        if self._skipped_batches.bit_count() == 1 and real_step.start:
            with real_step.start.rewound():
                self._diagnosis.of_result(real_step, self._framework.ranks.local())

    def _look_at(
        self,
        value: Tensor,
        kind: _Kind,
        real_step: RealStep | None,
        number: int,
        loss: "weakref.ref[Tensor] | None" = None,
    ) -> None:
        """Examine a number now, or start to copy it from a CUDA device without waiting for it."""
        if value.is_cpu or (self._precision.can_cure and self._framework.ranks.is_distributed):
            # A mode that traces the step must not take this for a part of it.
            with no_function_modes(), no_dispatch_modes():
                is_finite = math.isfinite(value.item())
            if is_finite:
                self._fruitless_in_a_row[kind] = 0
            else:
                self._react(_Suspect(real_step, number, kind, loss))
            return
        with no_function_modes():
            copy = value.detach().to("cpu", non_blocking=True)
        stream = torch.cuda.current_stream(value.device)
        arrived = torch.cuda.Event()
        arrived.record(stream)
        self.in_transit.append(_InTransit(copy, stream, arrived, _Suspect(real_step, number, kind, loss)))

    def _receive(self) -> None:
        """Wait for the numbers in transit and examine them. Device work that was queued after them runs on."""
        for last_of_stream in {sent.stream: sent.arrived for sent in self.in_transit}.values():
            last_of_stream.synchronize()
        while self.in_transit:
            sent = self.in_transit.pop(0)
            with no_function_modes(), no_dispatch_modes():
                is_finite = math.isfinite(sent.copy.item())
            if is_finite:
                self._fruitless_in_a_row[sent.suspect.kind] = 0
            else:
                self._has_bad_gradients |= self._react(sent.suspect)

    def _react(self, suspect: _Suspect) -> bool:
        """React to a loss or the size of a gradient that is not finite, and return whether its batch is dropped."""
        if suspect.kind == "gradient" and are_gradients_finite(self._weights()):  # Only their size has overflowed.
            return False
        if not self._must_drop(suspect):
            return False
        if suspect.loss is None:
            zero_gradients(self._weights())
        elif (loss := suspect.loss()) is not None:
            mute_backward(loss, self._weights(), self._muting)
        return True

    def check_pending(self) -> None:
        """Examine the losses in transit, and zero the gradients if their batch is dropped.

        Call it after backward, and before the weights change.
        """
        if torch.cuda.is_current_stream_capturing():
            return
        self._receive()
        if self._has_bad_gradients:
            self._has_bad_gradients = False
            zero_gradients(self._weights())

    def replace_gradients(self, gradient: Mapping[int, Tensor]) -> None:
        """Undo a backward pass that has run. Each weight then gets the entry of ``gradient`` for its id, or zeros."""
        weights = self._weights()
        zero_gradients(weights)
        for weight in weights:
            if weight.grad is not None and id(weight) in gradient:
                weight.grad.detach().add_(gradient[id(weight)].to(weight.grad.dtype))
        self.has_dropped = True

    def clean_up(self) -> None:
        """Repair the state that hooks have spoiled with a dropped batch's loss. Call it before the next step."""
        self.has_dropped = False
        self._muting.close()  # Backward removes these hooks itself, unless it has raised.
        self._retries.carried_state.repair(ExitStack())

    def _weights(self) -> list[Tensor]:
        weights = [weight for module in self._framework.modules for weight in module.parameters()]
        for optimizer in self._framework.optimizers():
            weights += [weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]]
        return list({id(weight): weight for weight in weights}.values())

    def _must_drop(self, suspect: _Suspect) -> bool:
        """Diagnose a value that is not finite, react, and return whether its batch is to be left out."""
        step = suspect.real_step
        if step and not (self._precision.can_cure and step.position.stage == "train"):
            self._explain(step)
            return False
        follows_loss = step is None or suspect.kind == "gradient"
        if follows_loss and self._last_failed_step == suspect.number:  # A watched loss of this step has decided.
            return self._has_dropped_last_failed_step
        with ExitStack() as undo_repair:
            self._retries.carried_state.repair(undo_repair)  # What the step has spoiled would make it fail in FP32 too.
            cause = self._diagnose(step, suspect.kind) if step else Cause.UNKNOWN
            is_half = bool(self._precision.half or (step and step.autocast))
            drops = self._is_cured_by_dropping(cause, is_half)
            if drops:
                undo_repair.pop_all()
        self._last_failed_step = suspect.number
        self._has_dropped_last_failed_step = drops
        self.has_dropped |= drops
        if drops and cause is Cause.UNKNOWN:
            reason = "a replay does not show why" if step else "no function under guard.watch returns the loss"
            self._unexplained_loss.react(suspect.kind, suspect.number, reason)
        return drops

    def _is_cured_by_dropping(self, cause: Cause, is_half: bool) -> bool:
        """Return whether to drop the batch. Where 16 bits may be at fault, the default reaction keeps it."""
        if not self._options.pins_or_falls_back:
            return cause is Cause.TF32 or (cause is Cause.UNKNOWN and not is_half)
        if cause is Cause.UNKNOWN:
            return self._precision.is_reduced or is_half
        return cause is not Cause.OTHER

    def _explain(self, step: RealStep) -> None:
        """Diagnose a step that has no update to protect. This is done only a few times in a run."""
        if self._diagnosis.is_news(step.position.stage) and self._other_diagnoses < _MOST_FRUITLESS_DIAGNOSES:
            self._other_diagnoses += 1
            self._diagnosis.of_result(step, self._framework.ranks.local())

    def _diagnose(self, step: RealStep, kind: _Kind) -> Cause:
        """Replay the step from its start, and return the cause of its failure.

        After a few diagnoses that bring no cure, the last answer is reused until the value is finite again.
        """
        if self._fruitless_in_a_row[kind] >= _MOST_FRUITLESS_DIAGNOSES:
            return self._last_cause
        ranks = self._framework.ranks
        if ranks.is_distributed:  # Ranks whose losses fail together decide together, as their step may communicate.
            place = f"loss/{step.position.stream}/{step.position.number}/{collectives_started()}"
            if not ranks.try_barrier(place):
                ranks = ranks.local()
        with step.start.rewound() if step.start else nullcontext():
            diagnosed = self._diagnosis.of_result(step, ranks, kind, may_drop=True)
        if not diagnosed.is_cured:
            self._fruitless_in_a_row[kind] += 1
        self._last_cause = diagnosed.cause
        return diagnosed.cause
