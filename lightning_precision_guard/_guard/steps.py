"""The real step, and how it is described for a check."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._replay.sharding import gathers_in_half
from .._replay.step import Call, Position, ReplayOptions, Step, StepPrecision, Uncast
from .._utils.errors import log
from .failures.step_start import StepStart
from .framework import Framework, RawBatch
from .framework_casts import FrameworkCasts
from .precision import RunPrecision


@dataclass
class RealStep:
    """A step of the run itself, as opposed to its replays."""

    call: Call
    position: Position
    autocast: torch.dtype | None = None
    """The type of an autocast that the user's own loop has put around the call."""
    gives_loss: bool = True
    """False for a module's call, whose loss the loop computes afterwards."""
    start: StepStart | None = None
    """The state at the step's start. It is noted only while the run can cure a divergence."""
    has_run_backward: bool = False
    """Whether the step has run a backward pass or an update itself, so that it is too late to look at its result."""


class StepBuilder:
    """Adds what the run knows to a call, which gives the :class:`Step` that a check needs.

    That is too slow to do at every step.
    """

    def __init__(self, framework: Framework, precision: RunPrecision, casts: FrameworkCasts) -> None:
        self._framework = framework
        self._precision = precision
        self._casts = casts

    def build(self, real_step: RealStep) -> Step:
        """Describe a real step, as it gets its batch from the framework."""
        framework = self._framework
        stage = real_step.position.stage
        half = real_step.autocast or self._precision.half
        scaler = framework.scaler()
        sharded = framework.sharded
        precision = StepPrecision(
            half=half,
            is_reduced=self._precision.has_tf32_in(stage) or bool(half) or self._precision.has_float8,
            has_own_autocast=real_step.autocast is not None and self._precision.half is None,
            scale_loss=scaler.scale if scaler is not None and scaler.is_enabled() else None,
            line_search=stage == "train" and any(map(_does_line_search, framework.optimizers())),
            caster="DeepSpeed" if framework.has_engine else "FSDP" if gathers_in_half(sharded) else "Lightning",
        )
        replay = ReplayOptions(framework.muted(), framework.overrides, sharded, not framework.partitions_weights())
        return Step(real_step.call, real_step.position, framework.modules, framework.device, precision, replay)

    def build_beside_steps(self, call: Call, position: Position) -> Step:
        """Describe work between the steps, which runs outside the framework's autocast and scaler."""
        step = self.build(RealStep(call, position))
        return replace(step, precision=StepPrecision(is_reduced=step.precision.is_reduced))

    def with_hooks_and_casts(self, plain_step: Step, raw_batch: RawBatch | None) -> Step:
        """Extend a step back to before the batch hooks, and before the framework cast its batch and buffers."""
        step = plain_step
        uncast_batch: Uncast = {}
        if raw_batch and step.call.args:
            call = replace(step.call, args=(raw_batch.batch, *step.call.args[1:]), prepare=raw_batch.prepare)
            step = replace(step, call=call, plain_step=plain_step)
            uncast_batch = raw_batch.uncast
        try:
            caches = self._casts.caches()
            uncast = {**uncast_batch, **self._casts.buffers()}
        except Exception as error:  # Such as a lack of memory, which must not end the run.
            log.debug("The buffers could not be compared with their originals.", exc_info=error)
            return step
        if not (caches or uncast):
            return step
        emptied_caches = {id(module): attributes for module, attributes in caches.items()}

        def overrides(value: object) -> Mapping[str, Any]:
            return emptied_caches.get(id(value)) or self._framework.overrides(value)

        return replace(
            step,
            precision=replace(step.precision, uncast=uncast),
            replay=replace(step.replay, overrides=overrides, rebuilds=list(caches)),
            plain_step=plain_step,
        )


def _does_line_search(optimizer: object) -> bool:
    return any("LBFGS" in cls.__name__ for cls in type(optimizer).__mro__)
