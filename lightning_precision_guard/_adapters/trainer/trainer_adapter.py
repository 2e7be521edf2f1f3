"""Hands the steps of one fit, validation, test or prediction to a guarded run."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ... import in_shadow
from ..._guard import Call, Framework, FrameworkOutput, Guard, GuardedRun, Position, RunSettings
from ..._utils.force_eager import outside_dynamo
from ..._utils.patching import wrap
from .. import lightning_private
from ..lightning_framework import casts_buffers, casts_weights, describe_lightning, file_prefix
from .raw_batches import RawBatches
from .watched_hooks import WatchedHooks

STATE_KEY = "PrecisionGuard"
_METHODS = {"train": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_PREFIXES = {"train": "train", "validate": "val", "test": "test", "predict": "predict"}
_COMPARES: dict[str, Literal["loss", "logs", "outputs"]] = {
    "train": "loss",
    "validate": "logs",
    "test": "logs",
    "predict": "outputs",
}


class TrainerAdapter:
    """Wraps the strategy's steps, and passes the callback's hooks on.

    No hook of Lightning's spans a step, so the strategy's methods are wrapped. That is after all batch hooks, and
    outside Lightning's autocast.
    """

    def __init__(
        self, guard: Guard, settings: RunSettings, trainer: Trainer, module: LightningModule, main_stage: str
    ) -> None:
        self.main_stage = main_stage
        self._guard = guard
        self._trainer = trainer
        self._module = module
        self._stage = main_stage
        self._is_in_batch = False
        self._batch_index = 0
        self._loader_index = 0
        self._number = 0
        """The number of the present step. Asking the Trainer again would cost each step some Python calls."""
        self._last_training_step = -1
        self._knows_epoch = False
        self._started_streams: set[str] = set()
        self._raw_batches: RawBatches | None = None
        self._step_context: Callable[[], Any]
        self._through_wrapper: Callable[..., Any] | None = None
        self._takes_batches = True
        self._hooks = WatchedHooks(trainer, main_stage)
        self.is_manual = False

        self._undo = guard.open(settings)
        lightning_private.on_any_exception(trainer, self._undo, self._abort)
        guard.mark_early([module])  # The first hooks and the Tuner run under the policy too.
        if guard.options.shadow and casts_buffers(trainer.precision_plugin):
            wrap(self._undo, trainer.precision_plugin, "convert_module", guard.casts.convert_module)
        if main_stage != "train":
            load = partial(guard.load_state_dict, keep_report=True)
            lightning_private.on_saved_state(trainer, self._undo, STATE_KEY, load)

    def enter_stage(self, stage: str) -> None:
        """Switch to a stage whose loop starts or resumes.

        The run begins with its first loop, since by then the model is configured and the checkpoint is loaded.
        """
        run = self._guard.run or self._begin()
        run.enter_stage(stage, self._step_number)
        self._stage = stage
        self._hooks.stage = stage
        self._hooks.loops += 1
        self._is_in_batch = False
        self._started_streams = set()
        self.is_manual = not self._module.automatic_optimization
        self._step_context = getattr(self._trainer.precision_plugin, f"{_PREFIXES[stage]}_step_context")
        self._through_wrapper = lightning_private.step_through_wrapper(self._trainer, _METHODS[stage])
        parameters = inspect.signature(getattr(self._module, _METHODS[stage])).parameters
        self._takes_batches = "dataloader_iter" not in parameters  # A second run would use the iterator up.

    def _begin(self) -> GuardedRun:
        trainer = self._trainer
        options = self._guard.options
        run = self._guard.begin(self._describe_trainer(), self.main_stage, trainer.current_epoch, self._step_number)
        for stage, method in _METHODS.items():
            wrap(self._undo, trainer.strategy, method, partial(self._step, run, stage))
        if run.may_turn_autocast_off:
            wrap(self._undo, trainer.precision_plugin, "forward_context", self._guard.casts.step_context)
        if options.switches_flags:
            self._switch_flags_around_steps(run)
        if options.shadow:
            lightning_private.before_metrics_compute(trainer, self._undo, partial(self._end_epoch, run))
            self._keep_raw_batches(run)
            self._hooks.install(run, self._undo)
            if not self._module.automatic_optimization:
                wrap(self._undo, trainer.precision_plugin, "optimizer_step", partial(_step_optimizer, run))
        return run

    def _describe_trainer(self) -> Framework:
        trainer = self._trainer
        output = FrameworkOutput(
            print=rank_zero_info,
            loggers=lambda: [(type(logger).__name__, logger.log_metrics) for logger in trainer.loggers],
            mirror=self._mirror,
            file_prefix=lambda: file_prefix(trainer.loggers),
            root_folder=trainer.default_root_dir,
        )
        return replace(
            describe_lightning(trainer, trainer.precision_plugin, [self._module], self._wrappers, output),
            optimizers=lambda: trainer.optimizers,
            accumulated_batches=lambda: trainer.accumulate_grad_batches,
            callbacks=trainer.callbacks,  # type: ignore[attr-defined]
            step_functions={stage: getattr(self._module, method) for stage, method in _METHODS.items()},
        )

    def _wrappers(self) -> list[nn.Module]:
        model = self._trainer.strategy.model
        return [] if model is None else [model]

    def _switch_flags_around_steps(self, run: GuardedRun) -> None:
        """Give backward, the optimizer and the batch transfer their own flags, where those around them are wrong.

        The optimizer calls the step through its closure, and a manual step calls the optimizer. So these nest.
        """
        plugin = self._trainer.precision_plugin
        options = self._guard.options
        has_strict_parts = options.strict_steps != options.strict_stages
        wrap(self._undo, plugin, "backward", run.with_flags("train"))
        if has_strict_parts or not self._module.automatic_optimization:
            wrap(self._undo, plugin, "optimizer_step", run.with_flags("optimizer"))
        if has_strict_parts:
            wrap(self._undo, self._trainer.strategy, "batch_to_device", run.with_flags("transfer"))

    def _keep_raw_batches(self, run: GuardedRun) -> None:
        """Install the wrappers that copy batches for checks, if Lightning's cast or a user's hook changes them."""
        trainer = self._trainer
        casts_batches = casts_weights(trainer.precision_plugin)
        raw_batches = RawBatches(trainer, self._guard, partial(self._wants_raw_batch, run))
        if casts_batches or raw_batches.has_hook:
            self._raw_batches = raw_batches
            wrap(self._undo, trainer.strategy, "batch_to_device", raw_batches.batch_to_device)
        if casts_batches:
            wrap(self._undo, trainer.precision_plugin, "convert_input", raw_batches.convert_input)

    def _wants_raw_batch(self, run: GuardedRun, loader_index: int | None) -> bool:
        """Return whether to copy the coming batch. ``loader_index`` is None if its loader is not known yet."""
        if self._trainer.sanity_checking or in_shadow():
            return False
        number = self._step_number
        if self._stage == "train":
            return run.wants_raw_batch(self._training_position(number))
        if loader_index is None:  # The next batch is of the same loader as the last, unless that was its last.
            stream = f"{self._stage} {self._loader_index}"
            is_first = not (self._started_streams and self._has_next_batch())
        else:
            stream = f"{self._stage} {loader_index}"
            is_first = stream not in self._started_streams
        self._started_streams.add(stream)
        return run.wants_raw_batch(Position(self._stage, number, stream, "evaluation" if is_first else None))

    def start_epoch(self) -> None:
        if run := self._guard.run:
            run.set_epoch(self._trainer.current_epoch, self._step_number)
            self._knows_epoch = True

    def start_batch(self, batch_index: int, loader_index: int = 0) -> None:
        """Have the coming step watched. The Tuner calls no batch hook, so its steps are not."""
        self._batch_index = batch_index
        self._loader_index = loader_index
        self._is_in_batch = True

    def _step(self, run: GuardedRun, stage: str, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Hand a call of the strategy's step to the run."""
        if is_dynamo_compiling():  # A compiled optimizer calls the step through its closure.
            return outside_dynamo(self._step, run, stage, step, *args, **kwargs)
        if not self._is_in_batch or stage != self._stage:
            with run.flags_for(stage):
                return step(*args, **kwargs)
        trains = stage == "train"
        self._number = lightning_private.logging_step(self._trainer)
        if trains:
            if not self._knows_epoch:  # A resume may skip the epoch's start.
                self.start_epoch()
            position = self._training_position(self._number)
            self._last_training_step = self._number
            self._hooks.step = self._number
        else:
            position = self._evaluation_position(self._number)
        call = Call(
            getattr(self._module, _METHODS[stage]),
            args,
            kwargs,
            _COMPARES[stage],
            needs_grad=trains,
            context=self._step_context,
            through_wrapper=self._through_wrapper,
            can_run_again=self._takes_batches,
        )
        raw_batch = self._raw_batches.take() if self._raw_batches else None
        result = run.call(partial(step, *args, **kwargs), call, position, raw_batch)
        if result is None and trains and not self.is_manual:
            run.note_skipped_batch()
        return result

    def _training_position(self, number: int) -> Position:
        """Return the position of a training batch. Accumulated batches, and L-BFGS's further calls, start no step."""
        return Position("train", number, "train", "step" if number != self._last_training_step else None)

    def _evaluation_position(self, number: int) -> Position:
        stream = f"{self._stage} {self._loader_index}"
        position = Position(
            self._stage,
            number,
            stream,
            has_next=self._has_next_batch(),
            is_final=self.main_stage != "train",
            barrier=f"{stream}/{number}/{self._batch_index}",  # A rank may lack batches.
        )
        if self._batch_index == 0 and not self._trainer.sanity_checking:
            position.starts = "last evaluation" if self._is_fit_ending() else "evaluation"
        return position

    def _has_next_batch(self) -> bool:
        counts = getattr(self._trainer, f"num_{_PREFIXES[self._stage]}_batches")
        if self._trainer.sanity_checking:
            counts = self._trainer.num_sanity_val_batches
        count: float = counts[self._loader_index] if isinstance(counts, list) else counts
        if math.isinf(count):  # Such a loader may end on one rank first, which would leave the others in a check.
            return self._trainer.world_size == 1
        return self._batch_index + 1 < count

    def _is_fit_ending(self) -> bool:
        """Return whether the fit is known to take no further step."""
        trainer = self._trainer
        has_reached_max_steps = 0 <= trainer.max_steps <= trainer.global_step
        is_last_epoch = 0 <= (trainer.max_epochs or -1) <= trainer.current_epoch + 1
        return has_reached_max_steps or (is_last_epoch and trainer.is_last_batch)

    def before_manual_backward(self, loss: Tensor) -> None:
        if run := self._guard.run:
            run.before_backward(loss, self._number)

    def before_update(self, optimizer: Any) -> None:
        if is_dynamo_compiling():
            outside_dynamo(self.before_update, optimizer)
        elif run := self._guard.run:
            run.before_update(optimizer, self._number)

    def end_batch(self) -> None:
        self._is_in_batch = False
        if run := self._guard.run:
            run.end_batch(self._stage, self._batch_index)

    def _end_epoch(self, run: GuardedRun) -> None:
        if not self._trainer.sanity_checking:
            run.end_epoch(self._stage, self._step_number)

    def _abort(self, failure: BaseException | None) -> None:
        """Have the exception that ends the run explained, if it came during a batch, and undo everything."""
        try:
            if failure is not None and self._guard.run:
                self._guard.run.explain(failure)
        finally:
            self._guard.close(completed=False)

    @property
    def _step_number(self) -> int:
        return lightning_private.logging_step(self._trainer)

    def _mirror(self, values: dict[str, float]) -> None:
        """Copy the guard's logged values into ``trainer.callback_metrics``.

        ``self.log`` would write each value again at every logging step until the next check.
        """
        with torch.inference_mode(False):
            tensors = torch.tensor(list(values.values()), dtype=torch.float32, device="cpu")
            lightning_private.callback_metrics(self._trainer).update(zip(values, tensors.unbind(), strict=True))


def _step_optimizer(run: GuardedRun, optimizer_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Step an optimizer from inside a manual step. No hook of Lightning's says when that is over."""
    result = optimizer_step(*args, **kwargs)
    if not is_dynamo_compiling():
        run.after_update()
    return result
