"""Ties the monitor to one call of a Trainer's fit, validate, test or predict."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..._monitor.monitor import Monitor
from ..._replay.step import Step
from ..._strict import strict_state
from ..._strict.region import is_marked
from ..._utils.patching import wrap
from .. import common, lightning_private

STATE_KEY = "PrecisionGuard"
_METHODS = {"train": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_CONTEXTS = {"train": "train_step_context", "validate": "val_step_context", "test": "test_step_context"}
_READS_ITERATOR = "takes its batches from dataloader_iter, which a replay would use up. Have it take the batch"


class TrainerRun:
    """Wraps the strategy's steps, and describes them to the monitor."""

    def __init__(self, monitor: Monitor, trainer: Any, module: Any, main_stage: str) -> None:
        self._monitor, self._trainer, self._module, self.main_stage = monitor, trainer, module, main_stage
        self._batch_index = self._loader_index = 0
        self._expected = False
        self._last_training_step = -1
        self.in_flight: Callable[[], Step] | None = None
        """Describes the real step, until its batch ends."""
        self._undo = monitor.open()
        lightning_private.on_any_exception(trainer, self._undo, self._abort)
        if main_stage != "train":
            load = partial(monitor.load_state_dict, keep_report=True)
            lightning_private.on_saved_state(trainer, self._undo, STATE_KEY, load)

    def enter(self, stage: str) -> None:
        if self._monitor.run is None:
            self._begin()
        self._monitor.settle()
        run, step = self._monitor.run, lightning_private.logging_step(self._trainer)
        assert run is not None
        run.enter_stage(stage, step)
        if stage == "train" and run.context.mirror:  # The sanity check has emptied `callback_metrics`.
            run.context.mirror(run.context.latest)

    def _begin(self) -> None:
        """Runs when the first loop starts. By then the model is configured and the checkpoint is loaded."""
        trainer, monitor, plugin = self._trainer, self._monitor, self._trainer.precision_plugin
        context = common.context_for_owner(trainer, plugin, [self._module])
        context.mirror = self._mirror
        # A marked step makes its whole stage strict, which also covers the metrics' `compute` at its end.
        marked = [stage for stage, name in _METHODS.items() if is_marked(getattr(self._module, name))]
        strict_stages = tuple(dict.fromkeys((*monitor.options.strict_stages, *marked)))
        monitor.begin(context, self.main_stage, trainer.current_epoch, self._step_number, strict_stages)
        if strict_stages or monitor.options.on_divergence in ("pin", "fallback") or monitor.saved.fell_back:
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
        monitor = self._monitor
        if self._expected and (run := monitor.run):
            self._expected, number, trains = False, self._step_number, stage == "train"
            run.watch_flags(number)
            if trains and run.epoch != self._trainer.current_epoch:  # A resume may skip the epoch's start.
                self.follow_epoch()
            if monitor.watches(stage):
                stream = stage if trains else f"{stage} {self._loader_index}"
                describe = partial(self._describe, stage, stream, args, kwargs)
                is_first = number != self._last_training_step if trains else self._batch_index == 0
                self._last_training_step = number if trains else self._last_training_step
                if trains or not self._trainer.sanity_checking:
                    monitor.before_step(stage, stream, number, is_first, describe)
                self.in_flight = describe
        result = real_step(*args, **kwargs)
        self.watch_loss(result)
        return result

    def watch_loss(self, result: Any) -> None:
        if self.in_flight:
            self._monitor.after_step(result, self.in_flight)

    def _abort(self, failure: BaseException | None) -> None:
        try:
            if failure is not None and self.in_flight and self._monitor.run:
                self._monitor.on_error(failure, self.in_flight())
        finally:
            self.in_flight = None
            self._monitor.close(completed=False)

    def _describe(self, stage: str, stream: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        trainer, plugin, trains = self._trainer, self._trainer.precision_plugin, stage == "train"
        function = getattr(self._module, _METHODS[stage])
        reads_iterator = "dataloader_iter" in inspect.signature(function).parameters
        return common.describe_step(
            *(trainer, plugin, self._monitor.run, trainer.optimizers, stage),
            function=function,
            args=args,
            kwargs=kwargs,
            number=self._step_number,
            stream=stream,
            compares="loss" if trains else "logs",
            context=getattr(plugin, _CONTEXTS[stage]),
            has_next=trains or self._has_next_batch(stage),
            is_final=self.main_stage != "train",
            barrier=None if trains else f"{stream}/{self._step_number}/{self._batch_index}",  # A rank may have none.
            cannot_replay=f"{_METHODS[stage]} {_READS_ITERATOR}" if reads_iterator else None,
        )

    def _has_next_batch(self, stage: str) -> bool:
        counts = self._trainer.num_val_batches if stage == "validate" else self._trainer.num_test_batches
        count = counts[self._loader_index] if isinstance(counts, list) else counts
        # Of unknown length, it may end on one rank first, which would leave the others waiting in a check.
        return self._trainer.world_size == 1 if math.isinf(count) else self._batch_index + 1 < count


def _forward_context(stock: Callable[[], Any]) -> Any:
    return common.without_autocast(stock()) if strict_state.run.stage_is_strict else stock()
