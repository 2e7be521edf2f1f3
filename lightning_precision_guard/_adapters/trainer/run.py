"""Ties the monitor to one call of a Trainer's fit, validate, test or predict."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..._monitor.monitor import Monitor
from ..._monitor.run import PrecisionRun
from ..._monitor.step_start import RealStep
from ..._replay.current import in_shadow, thread
from ..._replay.step import Step
from ..._strict import strict_state
from ..._strict.region import is_marked
from ..._utils.force_eager import outside_dynamo
from ..._utils.patching import wrap
from .. import common, lightning_private
from .batches import RawBatches
from .unchecked import unchecked_hooks

STATE_KEY = "PrecisionGuard"
_METHODS = {"train": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_PREFIXES = {"train": "train", "validate": "val", "test": "test", "predict": "predict"}
_READS_ITERATOR = "takes its batches from dataloader_iter, which a replay would use up. Have it take the batch"


class TrainerRun:
    """Wraps the strategy's steps, and describes them to the monitor."""

    def __init__(self, monitor: Monitor, trainer: Any, module: Any, main_stage: str) -> None:
        self._monitor = monitor
        self._trainer = trainer
        self._module = module
        self.main_stage = main_stage
        self._batch_index = self._loader_index = 0
        self._expected = self._knows_epoch = self.is_manual = False
        self._last_training_step = -1
        self._stage = main_stage
        self._was_checked = False
        self._batches: RawBatches | None = None
        self._switches_flags = monitor.options.switches_flags
        # Kept here, as each of the Trainer's properties would cost every step some Python calls.
        self._number = 0
        self._optimizers = list[Any]()
        self._scaler = None
        self._has_run_backward = False
        """Whether a manual step has run a backward pass, so that it is too late to look at what it returns."""
        self._started: set[str] = set()
        """The loaders that have given a batch in this loop."""
        self.in_flight: RealStep | None = None
        """The real step, until its batch ends."""
        self._undo = monitor.open()
        lightning_private.on_any_exception(trainer, self._undo, self._abort)
        self._early_marks = self._undo.enter_context(ExitStack())
        monitor.mark_early(module, self._early_marks)  # The first hooks and the Tuner run under the policy too.
        if monitor.options.shadow and str(trainer.precision).endswith("16-true"):
            wrap(self._undo, trainer.precision_plugin, "convert_module", monitor.casts.convert)
        if main_stage != "train":
            load = partial(monitor.load_state_dict, keep_report=True)
            lightning_private.on_saved_state(trainer, self._undo, STATE_KEY, load)

    def enter(self, stage: str) -> None:
        """Switch to a stage whose loop starts or resumes, and begin the run if this is the first."""
        if self._monitor.run is None:
            self._begin()
        self._monitor.settle()
        run = self._monitor.run
        step = lightning_private.logging_step(self._trainer)
        assert run is not None
        run.enter_stage(stage, step)
        self._stage = stage
        self._started = set()
        self.is_manual = not self._module.automatic_optimization
        self._optimizers = self._trainer.optimizers
        self._scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        if stage == "train" and run.context.mirror:  # The sanity check has emptied `callback_metrics`.
            run.context.mirror(run.context.latest)

    def _begin(self) -> None:
        """Begin the monitor's run, and wrap the strategy's steps.

        This waits for the first loop, since by then the model is configured and the checkpoint is loaded.
        """
        trainer = self._trainer
        monitor = self._monitor
        plugin = self._trainer.precision_plugin
        self._early_marks.close()
        context = common.context_for_owner(trainer, plugin, [self._module])
        context.mirror = self._mirror
        context.root_folder = trainer.default_root_dir
        context.optimizers = lambda: trainer.optimizers
        # A marked step makes its whole stage strict, which also covers the metrics' `compute` at its end.
        marked = [stage for stage, name in _METHODS.items() if is_marked(getattr(self._module, name))]
        strict_stages = tuple(dict.fromkeys((*monitor.options.strict_steps, *marked)))
        monitor.begin(context, self.main_stage, trainer.current_epoch, self._step_number, strict_stages)
        if strict_stages or monitor.options.pins_or_falls_back or monitor.saved.fell_back:
            wrap(self._undo, plugin, "forward_context", _forward_context)
        for stage in _METHODS:
            wrap(self._undo, trainer.strategy, _METHODS[stage], partial(self._step, stage))
        assert monitor.run is not None
        if self._switches_flags:
            self._switch_flags(monitor.run)
        self._watch_beside_steps(monitor.run)

    def _watch_beside_steps(self, run: PrecisionRun) -> None:
        trainer = self._trainer
        casts_batches = run.context.casts_weights
        if not (run.options.shadow and self._monitor.beside):
            return
        self._monitor.beside.callbacks = trainer.callbacks
        lightning_private.before_metrics_compute(trainer, self._undo, self._before_epoch_end)
        for hook in unchecked_hooks(self._module, run):
            run.saved.add_unchecked(hook)
        batches = RawBatches(self._module, trainer.datamodule, self._wants_raw_batch)
        if casts_batches or batches.has_hook:
            self._batches = batches
            wrap(self._undo, trainer.strategy, "batch_to_device", batches.batch_to_device)
        if casts_batches:
            wrap(self._undo, trainer.precision_plugin, "convert_input", batches.convert_input)

    def _wants_raw_batch(self, loader_index: int | None) -> bool:
        """Return whether to copy the coming batch, so that its check can include the batch hooks and casts."""
        run = self._monitor.run
        stream = f"{self._stage} {loader_index}"
        if not (run and self._monitor.watches(self._stage)) or self._trainer.sanity_checking or in_shadow():
            return False
        if not (run.context.casts_weights or (run.is_fast("transfer") and run.is_fast(self._stage))):
            return False
        if self._stage == "train":
            stream = "train"
            is_first = self._step_number != self._last_training_step
        elif loader_index is None:  # The next batch is of the same loader as the last, unless that was its last.
            stream = f"{self._stage} {self._loader_index}"
            is_first = not (self._started and self._has_next_batch(self._stage))
        else:
            is_first = stream not in self._started
        self._started.add(stream)
        return self._monitor.wants_raw_batch(self._stage, stream, self._step_number, is_first)

    def before_update(self, optimizer: Any) -> None:
        if is_dynamo_compiling():
            outside_dynamo(self.before_update, optimizer)
            return
        if self.in_flight and self._scaler is None:
            self._monitor.before_update(self.in_flight, self._number, is_half=False)
        else:  # A scaler itself skips a gradient that is not finite, and the Tuner's steps are not watched.
            self._monitor.settle()
        self._monitor.note_update()
        self._has_run_backward = self.is_manual
        if beside := self._monitor.beside:
            beside.before_update(optimizer, self._optimizers, self._scaler, self._number, self._describe_work)

    def after_batch(self) -> None:
        self.in_flight = None
        run = self._monitor.run
        beside = self._monitor.beside
        if run and beside and run.half:
            beside.after_batch(self._stage, self._batch_index)

    def _before_epoch_end(self) -> None:
        was_checked = self._was_checked
        self._was_checked = False
        if (beside := self._monitor.beside) and not self._trainer.sanity_checking:
            beside.before_epoch_end(self._stage, self._step_number, was_checked, self._describe_work)

    def _describe_work(self, stage: str, **fields: Any) -> Step:
        """Build a step for work beside the module's steps: an optimizer's update, or an epoch's metrics."""
        trainer = self._trainer
        number = self._step_number
        return common.describe_step(
            trainer, trainer.precision_plugin, self._monitor.run, (), stage, number=number, **fields
        )

    def _describe_with_hooks(self, describe: Callable[[], Step]) -> Step:
        step, uncast = self._batches.with_hooks(describe()) if self._batches else (describe(), {})
        return common.with_uncast(step, self._monitor.casts, uncast) if self._monitor.takes_whole_steps else step

    def _switch_flags(self, run: PrecisionRun) -> None:
        """Give backward, the optimizer and the batch transfer their own flags, where those around them are wrong.

        The optimizer calls the step through its closure, and a manual step calls the optimizer. So these nest.
        """
        strategy = self._trainer.strategy
        plugin = self._trainer.precision_plugin
        has_strict_parts = run.options.strict_steps != run.options.strict_stages
        wrap(self._undo, plugin, "backward", partial(run.call_with_flags, "train"))
        if has_strict_parts or not self._module.automatic_optimization:
            wrap(self._undo, plugin, "optimizer_step", partial(run.call_with_flags, "optimizer"))
        if has_strict_parts:
            wrap(self._undo, strategy, "batch_to_device", partial(run.call_with_flags, "transfer"))

    @property
    def _step_number(self) -> int:
        return lightning_private.logging_step(self._trainer)

    def _mirror(self, values: dict[str, float]) -> None:
        """Copy the guard's logged values into ``trainer.callback_metrics``."""
        # `self.log` would write each value again at every logging step until the next check.
        with torch.inference_mode(False):
            tensors = torch.tensor(list(values.values()), dtype=torch.float32, device="cpu")
            lightning_private.callback_metrics(self._trainer).update(zip(values, tensors.unbind(), strict=True))

    def follow_epoch(self) -> None:
        if run := self._monitor.run:
            run.set_epoch(self._trainer.current_epoch, self._step_number)
            self._knows_epoch = True

    def expect(self, batch_index: int, loader_index: int = 0) -> None:
        """Mark the next step call as a real batch.

        The Tuner calls no batch hook, so its steps are not watched. Nor are the repeated closure calls of L-BFGS.
        """
        self._batch_index = batch_index
        self._loader_index = loader_index
        self._expected = True

    def _step(self, stage: str, real_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the strategy's step, check it first if that is due, and watch its loss.

        This runs after all batch hooks, and outside Lightning's autocast.
        """
        if is_dynamo_compiling():  # A compiled optimizer calls the step through its closure.
            return outside_dynamo(self._step, stage, real_step, *args, **kwargs)
        monitor = self._monitor
        if self._expected and (run := monitor.run):
            self._expected = False
            trains = stage == "train"
            self._has_run_backward = False
            self._number = number = lightning_private.logging_step(self._trainer)
            run.watch_flags(number)
            if trains and not self._knows_epoch:  # A resume may skip the epoch's start.
                self.follow_epoch()
            if monitor.watches(stage):
                stream = stage if trains else f"{stage} {self._loader_index}"
                describe = partial(self._describe, stage, stream, args, kwargs)
                whole = partial(self._describe_with_hooks, describe)
                if trains:
                    monitor.before_step(stage, stream, number, number != self._last_training_step, whole)
                    self._last_training_step = number
                elif not self._trainer.sanity_checking:
                    is_first = self._batch_index == 0 and monitor.is_validation_due(stream, number, self._is_ending())
                    monitor.before_step(stage, stream, number, is_first, whole)
                    self._was_checked |= is_first
                self.in_flight = RealStep(describe)
        if thread.replaying or monitor.run is None:
            return real_step(*args, **kwargs)
        attempt = partial(real_step, *args, **kwargs)
        if self._switches_flags:
            attempt = partial(monitor.run.call_with_flags, stage, attempt)
        result = monitor.take(attempt, args, self.in_flight)
        if self.in_flight and result is None and stage == "train" and not self.is_manual:
            monitor.watch_skipped_batch(self.in_flight)
        elif self.in_flight and not self._has_run_backward:
            monitor.watch_loss(result, self.in_flight, self._number)
        return result

    def _is_ending(self) -> bool:
        """Return whether the fit is known to take no further step."""
        trainer = self._trainer
        is_last_epoch = 0 <= (trainer.max_epochs or -1) <= trainer.current_epoch + 1
        return 0 <= trainer.max_steps <= trainer.global_step or (is_last_epoch and trainer.is_last_batch)

    def before_manual_backward(self, loss: Any) -> None:
        self._monitor.note_update()
        self._has_run_backward = True
        if self.in_flight:
            self._monitor.watch_loss(loss, self.in_flight, self._number)

    def _abort(self, failure: BaseException | None) -> None:
        """Diagnose the exception that ends the run, if it came during a real step, and undo everything."""
        try:
            if failure is not None and self.in_flight and self._monitor.run:
                self._monitor.on_error(failure, self.in_flight.describe())
        finally:
            self.in_flight = None
            self._monitor.close(completed=False)

    def _describe(self, stage: str, stream: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        trainer = self._trainer
        plugin = self._trainer.precision_plugin
        trains = stage == "train"
        function = getattr(self._module, _METHODS[stage])
        reads_iterator = "dataloader_iter" in inspect.signature(function).parameters
        return common.describe_step(
            *(trainer, plugin, self._monitor.run, trainer.optimizers, stage),
            function=function,
            args=args,
            kwargs=kwargs,
            number=self._step_number,
            stream=stream,
            compares="loss" if trains else "outputs" if stage == "predict" else "logs",
            context=getattr(plugin, f"{_PREFIXES[stage]}_step_context"),
            has_next=trains or self._has_next_batch(stage),
            is_final=self.main_stage != "train",
            barrier=None if trains else f"{stream}/{self._step_number}/{self._batch_index}",  # A rank may lack batches.
            cannot_replay=f"{_METHODS[stage]} {_READS_ITERATOR}" if reads_iterator else None,
        )

    def _has_next_batch(self, stage: str) -> bool:
        counts = getattr(self._trainer, f"num_{_PREFIXES[stage]}_batches")
        count = counts[self._loader_index] if isinstance(counts, list) else counts
        # A loader of unknown length may end on one rank first, which would leave the others waiting in a check.
        return self._trainer.world_size == 1 if math.isinf(count) else self._batch_index + 1 < count


def _forward_context(stock: Callable[[], Any]) -> Any:
    return common.without_autocast(stock()) if strict_state.strict_now() else stock()
