"""Notices a loss that is not finite and has it diagnosed. In a run that cures, its batch may be dropped."""

import math
import weakref
from contextlib import ExitStack, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._replay.recording import loss_in
from .._replay.step import Step
from .._utils.dispatcher import no_dispatch_modes, no_function_modes
from .._utils.torch_private import collectives_started, is_wrapper_subclass, local_shard
from .diagnosis import Cause, Diagnosis
from .dropped_batch import mute_backward, zero_gradients
from .retake import Retakes
from .run import PrecisionRun
from .scheduler import CheckScheduler
from .step_start import RealStep

_MOST_FRUITLESS_DIAGNOSES = 3


class _Suspect(NamedTuple):
    """The step that a watched loss or gradient comes from."""

    real_step: RealStep | None
    """The step to replay. None for a training loss that no replay can reach."""
    number: int
    kind: Literal["loss", "gradient"] = "loss"


class _InTransit(NamedTuple):
    """A loss on its way from a CUDA device to the host."""

    copy: Tensor
    arrived: torch.cuda.Event
    loss: "weakref.ref[Tensor]"
    suspect: _Suspect


class LossWatch:
    """Looks at the loss of every step, or at its gradient where it sees no loss.

    On one CUDA device the host waits for the loss only once backward is queued, so the device stays busy. With several
    ranks a run that cures has to know before backward, whose collectives would spread a NaN to all of them.
    """

    def __init__(
        self, run: PrecisionRun, scheduler: CheckScheduler, diagnosis: Diagnosis, retakes: Retakes | None
    ) -> None:
        self._run = run
        self._scheduler = scheduler
        self._diagnosis = diagnosis
        self._retakes = retakes
        self.in_transit: list[_InTransit] = []
        self.last_number = -1
        """The latest step in which a loss that requires a gradient was seen."""
        self.has_dropped = False
        """Whether a batch was dropped since :meth:`clean_up`."""
        self._has_bad_gradients = False
        self._last_verdict = (-1, False)
        """The latest step in which something was not finite, and whether its batch was dropped."""
        self._last_cause = Cause.OTHER
        self._fruitless_in_a_row = 0
        self._other_diagnoses = 0
        self._skipped_batches = 0
        self._muting = run.manager.undo.enter_context(ExitStack())

    def watch(self, result: Any, real_step: RealStep | None, number: int) -> None:
        """Look at the loss in a step's result. ``real_step`` is None for a training loss that no replay can reach."""
        if (loss := loss_in(result)) is None:
            return
        value = loss if type(loss) is Tensor else local_shard(loss)
        if type(value) is not Tensor and is_wrapper_subclass(type(value)):
            return
        if not value.is_cpu and (not value.is_cuda or torch.cuda.is_current_stream_capturing()):
            return
        if loss.requires_grad:
            self.last_number = number
        if not value.is_cpu and not (self._run.can_cure and self._run.context.ranks.is_distributed):
            self._send_to_host(loss, value, _Suspect(real_step, number))
            return
        # A mode that traces the step must not take this for a part of it.
        with no_function_modes(), no_dispatch_modes():
            is_finite = math.isfinite(value.item())
        if is_finite:
            self._fruitless_in_a_row = 0
        elif self._must_drop(_Suspect(real_step, number)):
            self._mute(loss)

    def watch_gradients(self, real_step: RealStep | None, number: int) -> None:
        """Look at the gradients of a step whose backward pass the guard did not see. This waits for the device."""
        weights = self._weights()
        gradients = [local_shard(weight.grad) for weight in weights if weight.grad is not None]
        dense = [gradient for gradient in gradients if type(gradient) is Tensor and not gradient.is_sparse]
        if not dense or (dense[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        with no_function_modes(), no_dispatch_modes():
            sums = [gradient.sum().abs().to(dense[0].device, torch.float32) for gradient in dense]
            is_finite = math.isfinite(torch.stack(sums).sum().item())
        if is_finite:
            self._fruitless_in_a_row = 0
        elif self._must_drop(_Suspect(real_step, number, "gradient")):
            zero_gradients(weights)

    def watch_skipped_batch(self, real_step: RealStep) -> None:
        """Diagnose the 1st, 2nd, 4th ... training step that returns None, as many do for a loss that is not finite."""
        self._skipped_batches += 1
        if self._skipped_batches.bit_count() == 1 and real_step.start:
            with real_step.start.rewound():
                self._diagnosis.of_result(real_step.describe(), self._run.context.ranks.local())

    def _send_to_host(self, loss: Tensor, value: Tensor, suspect: _Suspect) -> None:
        """Start copying a CUDA loss to the host, without waiting for it."""
        with no_function_modes():
            copy = value.detach().to("cpu", non_blocking=True)
        arrived = torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(value.device))
        if suspect.real_step:  # Any other loss is about to be differentiated, and is settled after that.
            self._receive()
        self.in_transit.append(_InTransit(copy, arrived, weakref.ref(loss), suspect))

    def _receive(self) -> None:
        """Wait for the losses in transit and examine them. Device work that was queued after them runs on."""
        while self.in_transit:
            sent = self.in_transit.pop(0)
            sent.arrived.synchronize()
            with no_function_modes(), no_dispatch_modes():
                is_finite = math.isfinite(sent.copy.item())
            if is_finite:
                self._fruitless_in_a_row = 0
            elif self._must_drop(sent.suspect):
                self._has_bad_gradients = True
                if (loss := sent.loss()) is not None:  # Its backward pass may be yet to come.
                    self._mute(loss)

    def settle(self) -> None:
        """Examine the losses in transit, and zero the gradients if their batch is dropped.

        Call it after backward, and before the weights change.
        """
        if torch.cuda.is_current_stream_capturing():
            return
        self._receive()
        if self._has_bad_gradients:
            self._has_bad_gradients = False
            zero_gradients(self._weights())

    def clean_up(self) -> None:
        """Repair the state that hooks have spoiled with a dropped batch's loss. Call it before the next step."""
        self.has_dropped = False
        self._muting.close()  # Backward removes these hooks itself, unless it has raised.
        if self._retakes:
            self._retakes.carried_state.repair(ExitStack())

    def _mute(self, loss: Tensor) -> None:
        mute_backward(loss, self._weights(), self._muting)

    def _weights(self) -> list[Tensor]:
        context = self._run.context
        weights = [weight for module in context.modules for weight in module.parameters()]
        for optimizer in context.optimizers():
            weights += [weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]]
        return list({id(weight): weight for weight in weights}.values())

    def _must_drop(self, suspect: _Suspect) -> bool:
        """Diagnose a value that is not finite, react, and return whether its batch is to be left out."""
        run = self._run
        step = suspect.real_step.describe() if suspect.real_step else None
        if step and not (run.can_cure and step.position.stage == "train"):
            self._explain(step)
            return False
        if step is None and self._last_verdict[0] == suspect.number:  # A watched loss of this step has decided already.
            return self._last_verdict[1]
        with ExitStack() as undo_repair:
            if self._retakes:  # What the step has spoiled would make it fail in FP32 too.
                self._retakes.carried_state.repair(undo_repair)
            cause = self._diagnose(suspect, step) if step else Cause.UNKNOWN
            drops = self._is_cured_by_dropping(cause, is_half=bool(step.precision.half if step else run.half))
            if drops:
                undo_repair.pop_all()
        self._last_verdict = (suspect.number, drops)
        self.has_dropped |= drops
        if drops and cause is Cause.UNKNOWN:
            reason = "a replay does not show why" if step else "no function under guard.watch returns the loss"
            self._scheduler.react_to_unexplained_loss(suspect.kind, suspect.number, reason)
        return drops

    def _is_cured_by_dropping(self, cause: Cause, is_half: bool) -> bool:
        """Return whether to drop the batch. Where 16 bits may be at fault, the default reaction keeps it."""
        run = self._run
        if run.options.pins_or_falls_back:
            return cause in (Cause.TF32, Cause.PRECISION) or (cause is Cause.UNKNOWN and (run.is_reduced or is_half))
        return cause is Cause.TF32 or (cause is Cause.UNKNOWN and not is_half)

    def _explain(self, step: Step) -> None:
        """Diagnose a step that has no update to protect. This is done only a few times in a run."""
        handler = self._scheduler.handler
        is_news = not handler.unshared and handler.wants_divergences(step.position.stage)
        if is_news and self._other_diagnoses < _MOST_FRUITLESS_DIAGNOSES:
            self._other_diagnoses += 1
            self._diagnosis.of_result(step, self._run.context.ranks.local())

    def _diagnose(self, suspect: _Suspect, step: Step) -> Cause:
        """Replay the step from its start, and return the cause of its failure.

        After a few diagnoses that bring no fix, the last answer is reused until a loss is finite again.
        """
        if self._fruitless_in_a_row >= _MOST_FRUITLESS_DIAGNOSES:
            return self._last_cause
        handler = self._scheduler.handler
        ranks = self._run.context.ranks
        # Ranks whose losses fail together decide together, as their step may communicate.
        place = (
            f"loss/{step.position.stream}/{step.position.number}/{collectives_started()}"
            if ranks.is_distributed
            else ""
        )
        if not ranks.try_barrier(place):
            ranks = ranks.local()
        fixes = handler.fixes
        start = suspect.real_step.start if suspect.real_step else None
        with start.rewound() if start else nullcontext():
            self._last_cause = self._diagnosis.of_result(step, ranks, suspect.kind, may_drop=True)
        if handler.fixes == fixes:
            self._fruitless_in_a_row += 1
        return self._last_cause
