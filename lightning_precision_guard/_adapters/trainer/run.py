"""Ties the monitor to one call of a Trainer's fit, validate, test or predict."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._monitor.monitor import Monitor
from ..._replay.copier import Copier
from ..._replay.recording import Recording, loss_in
from ..._replay.step import Step
from ..._replay.stubs import no_op
from ..._strict import strict_state
from ..._strict.region import is_marked
from ..._utils.patching import wrap
from .. import common, lightning_private

STATE_KEY = "PrecisionGuard"
_METHODS = {"train": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_CONTEXTS = {"train": "train_step_context", "validate": "val_step_context", "test": "test_step_context"}


class TrainerRun:
    def __init__(self, monitor: Monitor, trainer: Any, module: Any, main_stage: str) -> None:
        self._monitor, self._trainer, self._module, self.main_stage = monitor, trainer, module, main_stage
        self._batch_index = self._loader_index = 0
        self._expected = False
        self._last_training_step = -1
        self.in_flight: tuple[str, tuple[Any, ...], dict[str, Any]] | None = None
        """The stage and the arguments of the real step, until its batch ends."""
        monitor.open()
        assert monitor.manager is not None
        self._undo = monitor.manager.undo
        lightning_private.on_any_exception(trainer, self._undo, self._abort)
        if main_stage != "train":
            load = partial(monitor.load_state_dict, keep_report=True)
            lightning_private.on_saved_state(trainer, self._undo, STATE_KEY, load)

    def enter(self, stage: str) -> None:
        if self._monitor.run is None:
            self._begin()
        self.settle()
        run, step = self._monitor.run, lightning_private.logging_step(self._trainer)
        assert run is not None
        run.enter_stage(stage, step)
        if stage == "train" and run.host.mirror:  # The sanity check has emptied `callback_metrics`.
            run.host.mirror(run.host.latest)

    def _begin(self) -> None:
        """Runs when the first loop starts. By then the model is configured and the checkpoint is loaded."""
        trainer, monitor, plugin = self._trainer, self._monitor, self._trainer.precision_plugin
        host = common.context_for_owner(trainer, plugin, [self._module])
        host.mirror = self._mirror
        # A marked step makes its whole stage strict, which also covers the metrics' `compute` at its end.
        marked = [stage for stage, name in _METHODS.items() if is_marked(getattr(self._module, name))]
        strict_stages = tuple(dict.fromkeys((*monitor.options.strict_stages, *marked)))
        monitor.begin(host, self.main_stage, trainer.current_epoch, self._step_number, strict_stages)
        if strict_stages or monitor.options.on_divergence in ("pin", "fallback") or monitor.memory.fell_back:
            wrap(self._undo, plugin, "forward_context", _forward_context)
        for stage in _CONTEXTS:
            wrap(self._undo, trainer.strategy, _METHODS[stage], partial(self._step, stage))

    @property
    def _step_number(self) -> int:
        return lightning_private.logging_step(self._trainer)

    def _mirror(self, values: dict[str, float]) -> None:
        # Not `self.log`, which would write each value again at every logging step until the next check.
        with torch.inference_mode(False):
            tensors = torch.tensor(list(values.values()), dtype=torch.float32, device="cpu")
            lightning_private.callback_metrics(self._trainer).update(zip(values, tensors.unbind(), strict=True))

    def follow_epoch(self) -> None:
        if run := self._monitor.run:
            run.set_epoch(self._trainer.current_epoch, self._step_number)

    def expect(self, batch_index: int, loader_index: int = 0) -> None:
        """The Tuner calls no batch hook, so its steps pass unwatched, as do L-BFGS's further calls."""
        self._batch_index, self._loader_index, self._expected = batch_index, loader_index, True

    def _step(self, stage: str, real_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands for the strategy's step: after all batch hooks, and outside Lightning's autocast."""
        run, shadow = self._monitor.run, self._monitor.shadow
        if self._expected and run and shadow:
            self._expected, number = False, self._step_number
            run.watch_flags(number)
            if stage == "train" and run.epoch != self._trainer.current_epoch:  # A resume may skip the epoch's start.
                self.follow_epoch()
            if shadow.watches(stage):
                self._check_if_due(stage, number, args, kwargs)
                self.in_flight = stage, args, kwargs
        result = real_step(*args, **kwargs)
        if self.in_flight:
            self.watch_loss(loss_in(result))
        return result

    def _check_if_due(self, stage: str, number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        run, shadow = self._monitor.run, self._monitor.shadow
        assert run is not None
        assert shadow is not None
        if stage == "train":
            is_due = number != self._last_training_step and shadow.is_due(number)
            self._last_training_step = number
        else:
            is_due = self._batch_index == 0 or shadow.has_follow_up(self._stream(stage))
        if not is_due or self._trainer.sanity_checking:
            return
        if self._reads_iterator(stage):
            shadow.skip(f"{_METHODS[stage]} takes its batches from dataloader_iter, which a replay would use up")
        else:
            # A rank may have no validation batch at all.
            meeting = f"{self._stream(stage)}/{number}/{self._batch_index}"
            alone = stage != "train" and not run.host.ranks.try_barrier(meeting, patient=True)
            shadow.check(self._describe(stage, args, kwargs), alone)

    def _reads_iterator(self, stage: str) -> bool:
        return "dataloader_iter" in inspect.signature(getattr(self._module, _METHODS[stage])).parameters

    def _stream(self, stage: str) -> str:
        return stage if stage == "train" else f"{stage} {self._loader_index}"

    def watch_loss(self, loss: Tensor | None) -> None:
        if self._monitor.shadow and self.in_flight:
            self._monitor.shadow.watch_loss(loss, partial(self._describe_if_replayable, *self.in_flight))

    def settle(self) -> None:
        if self._monitor.shadow:
            self._monitor.shadow.settle()

    def _abort(self, failure: BaseException | None) -> None:
        shadow = self._monitor.shadow
        try:
            if failure and shadow and self.in_flight and (step := self._describe_if_replayable(*self.in_flight)):
                shadow.diagnose(step, failure)
        finally:
            self.in_flight = None
            self._monitor.close(completed=False)

    def _describe_if_replayable(self, stage: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
        return None if self._reads_iterator(stage) else self._describe(stage, args, kwargs)

    def _describe(self, stage: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        trainer, plugin, training = self._trainer, self._trainer.precision_plugin, stage == "train"
        assert self._monitor.run is not None
        return Step(
            function=getattr(self._module, _METHODS[stage]),
            args=args,
            kwargs=kwargs,
            modules=[self._module],
            device=trainer.strategy.root_device,
            stage=stage,
            number=self._step_number,
            stream=self._stream(stage),
            compares="loss" if training else "logs",
            needs_grad=training,
            context=getattr(plugin, _CONTEXTS[stage]),
            prepare=self._prepare,
            half=self._monitor.run.half,
            scale_loss=common.loss_scaling(plugin),
            line_search=training and common.uses_line_search(trainer.optimizers),
            sharded=common.sharded_modules([self._module]),
            has_next=training or self._has_next_batch(stage),
            is_final=self.main_stage != "train",
        )

    def _has_next_batch(self, stage: str) -> bool:
        counts = self._trainer.num_val_batches if stage == "validate" else self._trainer.num_test_batches
        count = counts[self._loader_index] if isinstance(counts, list) else counts
        # Of unknown length, it may end on one rank first, which would leave the others waiting in a check.
        return self._trainer.world_size == 1 if math.isinf(count) else self._batch_index + 1 < count

    def _prepare(self, copier: Copier, recording: Recording) -> None:
        trainer = self._trainer
        lightning_private.mute_loggers(copier, trainer, save_checkpoint=no_op, print=no_op)
        lightning_private.protect_metrics(copier, trainer)
        if trainer.datamodule is not None:
            copier.protect_data(trainer.datamodule)
        common.protect_scaler(copier, trainer.precision_plugin)
        recording.stand_in_for(copier.copy(self._module))
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        copier.copy([*trainer.optimizers, *lightning_private.optimizer_wrappers(trainer), *schedulers])


def _forward_context(stock: Callable[[], Any]) -> Any:
    return common.without_autocast(stock()) if strict_state.run.stage_is_strict else stock()
