"""Notices a loss that is not finite, has it explained, and keeps its update from the weights of a run that cures."""

import math
import weakref
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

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
_UNWATCHED = "the loop computes it outside guard.watch"


class _InTransit(NamedTuple):
    """A loss on its way from a CUDA device to the host."""

    copy: Tensor
    arrived: torch.cuda.Event
    loss: "weakref.ref[Tensor]"
    real_step: RealStep | None
    number: int


class LossWatch:
    """Looks at the loss of every step.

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
        self.in_transit: _InTransit | None = None
        self._has_bad_gradients = False
        self._fruitless_diagnoses = 0
        self._last_cause = Cause.OTHER
        self._muting = run.manager.undo.enter_context(ExitStack())
        self._is_muting = False

    def watch(self, result: Any, real_step: RealStep | None, number: int) -> None:
        """Look at the loss in a step's result. ``real_step`` is None for a training loss that no replay can reach."""
        if self._is_muting:  # The backward pass that should have ended it has raised.
            self._is_muting = False
            self._muting.close()
        if (loss := loss_in(result)) is None:
            return
        value = loss if type(loss) is Tensor else local_shard(loss)
        if type(value) is not Tensor and is_wrapper_subclass(type(value)):
            return
        if not value.is_cpu and (not value.is_cuda or torch.cuda.is_current_stream_capturing()):
            return
        if not value.is_cpu and not (self._run.can_cure and self._run.context.ranks.is_distributed):
            self._send_to_host(loss, value, real_step, number)
            return
        # A mode that traces the step must not take this for a part of it.
        with no_function_modes(), no_dispatch_modes():
            is_finite = math.isfinite(value.item())
        if not is_finite and self._must_drop(real_step, number):
            self._mute(loss)

    def _send_to_host(self, loss: Tensor, value: Tensor, real_step: RealStep | None, number: int) -> None:
        with no_function_modes():
            copy = value.detach().to("cpu", non_blocking=True)
        arrived = torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(value.device))
        self._receive()
        self.in_transit = _InTransit(copy, arrived, weakref.ref(loss), real_step, number)

    def _receive(self) -> None:
        """Wait for the last loss alone. Work that was queued after it runs on."""
        if (sent := self.in_transit) is None:
            return
        self.in_transit = None
        sent.arrived.synchronize()
        with no_function_modes(), no_dispatch_modes():
            is_finite = math.isfinite(sent.copy.item())
        if not is_finite and self._must_drop(sent.real_step, sent.number):
            self._has_bad_gradients = True
            if (loss := sent.loss()) is not None:  # Its backward pass may be yet to come.
                self._mute(loss)

    def settle(self) -> None:
        """Finish with the losses that are on their way. Call it after backward, and before the weights change."""
        if torch.cuda.is_current_stream_capturing():
            return
        self._receive()
        if self._has_bad_gradients:
            self._has_bad_gradients = False
            zero_gradients(self._weights())

    def _mute(self, loss: Tensor) -> None:
        self._is_muting = True
        mute_backward(loss, self._weights(), self._muting)

    def _weights(self) -> list[Tensor]:
        context = self._run.context
        weights = [weight for module in context.modules for weight in module.parameters()]
        for optimizer in context.optimizers():
            weights += [weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]]
        return list({id(weight): weight for weight in weights}.values())

    def _must_drop(self, real_step: RealStep | None, number: int) -> bool:
        """Find out why a loss is not finite, and react. Returns whether its batch is to be left out of the update."""
        run = self._run
        step = real_step.describe() if real_step else None
        may_drop = run.can_cure and (step is None or step.stage == "train")
        with ExitStack() as undo_repair:
            if may_drop and self._retakes:  # A spoiled buffer would make the step fail in FP32 too.
                self._retakes.buffers.repair(undo_repair)
            if real_step and step:
                with real_step.start.rewound() if may_drop and real_step.start else nullcontext():
                    cause = self._diagnose(step, may_drop)
            else:
                cause = Cause.UNKNOWN
            if not may_drop:
                return False
            is_half = bool(step.half if step else run.half)
            if cause is Cause.UNKNOWN:
                # Where 16 bits may as well be at fault, the default reaction keeps the run as it is.
                drops = (run.is_reduced or is_half) if run.options.pins_or_falls_back else not is_half
            else:
                drops = cause is Cause.TF32 or (cause is Cause.PRECISION and run.options.pins_or_falls_back)
            if drops:
                undo_repair.pop_all()
        if drops and cause is Cause.UNKNOWN:
            reason = "a replay does not show why" if step else _UNWATCHED
            self._scheduler.react_to_unexplained_loss(number, reason)
        return drops

    def _diagnose(self, step: Step, may_drop: bool) -> Cause:
        """Replay the step, unless that has brought nothing new a few times. Then the last answer stands."""
        handler, ranks = self._scheduler.handler, self._run.context.ranks
        is_news = may_drop or (not handler.unshared and handler.wants_divergences(step.stage))
        if not is_news or self._fruitless_diagnoses >= _MOST_FRUITLESS_DIAGNOSES:
            return self._last_cause
        # Ranks whose losses fail together decide together, as their step may communicate.
        place = f"loss/{step.stream}/{step.number}/{collectives_started()}" if ranks.is_distributed else ""
        if not (may_drop and ranks.try_barrier(place)):
            ranks = ranks.local()
        fixes = handler.fixes
        self._last_cause = self._diagnosis.of_loss(step, ranks, may_drop)
        if handler.fixes == fixes:
            self._fruitless_diagnoses += 1
        return self._last_cause
