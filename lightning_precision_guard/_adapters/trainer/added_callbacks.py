"""The callbacks that ``PRECISION_GUARD`` and ``precision-guard run`` add to a Trainer."""

from contextlib import ExitStack
from multiprocessing.context import get_spawning_popen
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ... import in_shadow
from ..._guard import Guard
from ..._options import Options
from ..._utils.patching import assign
from .. import lightning_private
from ..launch import Launch
from .callback import AnyCallback, PrecisionGuard


def callbacks_to_add(options: Options) -> list[Callback]:
    """Return the guard and the step limit that the Trainer being built still lacks."""
    if in_shadow():
        return []
    trainer = lightning_private.trainer_being_built()
    launch = Launch.current()
    given = _callbacks_of(trainer) if trainer else []
    added: list[_Added] = []
    if not any(isinstance(callback, PrecisionGuard) for callback in given):
        added.append(AddedGuard(options))
    if launch and launch.max_steps and not any(isinstance(callback, StepLimit) for callback in given):
        added.append(StepLimit(launch.max_steps))
    if trainer:
        lightning_private.spare_given_list(trainer, added)
        for callback in added:
            callback.stock = lightning_private.callback_class(trainer)
    return list(added)


class _Added(AnyCallback):
    """A callback that the program knows nothing of.

    If a library saves its Trainer, the callback is pickled as a plain ``Callback``, which does nothing.
    """

    stock: type = Callback

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if get_spawning_popen() else (self.stock, ())


class AddedGuard(_Added, PrecisionGuard):
    """A guard that yields to one of the program's own, and writes to checkpoints only once it has a cure."""

    _is_added = True

    def __init__(self, options: Options) -> None:
        self._guard = Guard(options)
        self._adapter = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "AddedGuard":
        copy = AddedGuard(self._guard.options)
        copy.stock = self.stock
        return copy

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Set the guard up, or remove it from the Trainer if that has another.

        The program's own guard may have come since the Trainer was built, as from ``configure_callbacks``.
        """
        others = [callback for callback in _callbacks_of(trainer) if callback is not self]
        if any(isinstance(other, PrecisionGuard) for other in others):
            trainer.callbacks = others  # type: ignore[attr-defined]
        else:
            super().setup(trainer, pl_module, stage)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() if self._guard.has_cure else {}


class StepLimit(_Added):
    """Ends each fit after some steps, in the way that early stopping does, so the program goes on."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._start = (0, 0)
        self._undo = ExitStack()

    def __deepcopy__(self, memo: dict[int, Any]) -> "StepLimit":
        copy = StepLimit(self._steps)
        copy.stock = self.stock
        return copy

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start = _progress(trainer)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        taken = max(now - then for now, then in zip(_progress(trainer), self._start, strict=True))
        if taken >= self._steps:
            assign(self._undo, trainer, "should_stop", True)
            assign(self._undo, trainer, "check_val_every_n_epoch", trainer.check_val_every_n_epoch and 1)
            assign(self._undo, trainer.fit_loop, "min_epochs", None)
            assign(self._undo, trainer.fit_loop.epoch_loop, "min_steps", None)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._undo.close()

    on_exception = teardown


def _callbacks_of(trainer: Trainer) -> list[Callback]:
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]  # A connector sets it.
    return callbacks


def _progress(trainer: Trainer) -> tuple[int, int]:
    """Return ``global_step`` and the logging step.

    Both are needed, as a module that steps no optimizer of Lightning's leaves ``global_step`` at 0.
    """
    return trainer.global_step, lightning_private.logging_step(trainer)
