"""Routes the hooks that the user has written, in the module and in the callbacks, through the guarded run."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from ..._guard import HOOK, GuardedRun, Position
from ..._utils.patching import patch
from ..._utils.user_code import has_own_method
from .. import lightning_private

_STAGES = ("train", "validation", "test", "predict")
_OF_EACH_BATCH = (
    *(f"on_{stage}_batch_{edge}" for stage in _STAGES for edge in ("start", "end")),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"),
    "on_before_batch_transfer",  # The hook after the transfer is replayed with its step.
)
_OF_EACH_LOOP = (
    *(f"on_{stage}{span}_{edge}" for stage in _STAGES for span in ("", "_epoch") for edge in ("start", "end")),
    "on_fit_end",
)
_ONLY_ONCE = ("on_train_start", "on_train_end", "on_fit_end")


class WatchedHooks:
    """The user's hooks during one run. The adapter keeps ``stage``, ``loops`` and ``step`` up to date."""

    def __init__(self, trainer: Trainer, main_stage: str) -> None:
        self.trainer = trainer
        self.main_stage = main_stage
        self.stage = main_stage
        self.loops = 0
        """The number of times that a stage has started or resumed."""
        self.step = -1
        """The number of the latest training step."""

    def install(self, run: GuardedRun, undo: ExitStack) -> None:
        module = self.trainer.lightning_module
        for owner in (module, self.trainer.datamodule, *self.trainer.callbacks):  # type: ignore[attr-defined]
            prefix = "" if owner is module else f"{type(owner).__name__}."
            for name in (*_OF_EACH_BATCH, *_OF_EACH_LOOP):
                if has_own_method(owner, name):
                    patch(undo, owner, name, _WatchedHook(self, run, getattr(owner, name), name, prefix + name))


class _WatchedHook:
    """One hook. It is not a wrapper made by ``wrap``, which would cost each step another Python call."""

    def __init__(self, hooks: WatchedHooks, run: GuardedRun, hook: Callable[..., Any], name: str, title: str) -> None:
        self.__wrapped__ = hook
        self._hooks = hooks
        self._run = run
        self._name = name
        self._title = title
        self._is_of_batch = name in _OF_EACH_BATCH
        self._last_period: object = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        hooks = self._hooks
        quiet_steps = self._run.quiet_steps
        # The hook may come just before the next step.
        is_quiet = hooks.step in quiet_steps and hooks.step + 1 in quiet_steps
        if is_quiet and self._is_of_batch and hooks.stage == "train":
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_compiling() or hooks.trainer.sanity_checking:
            return self.__wrapped__(*args, **kwargs)
        real_call = partial(self.__wrapped__, *args, **kwargs)
        return self._run.call_hook(real_call, self.__wrapped__, self._title, self._position())

    def _position(self) -> Position:
        """Return a call's position. Only the first in a training step or in an evaluation has a check scheduled."""
        hooks = self._hooks
        number = lightning_private.logging_step(hooks.trainer)
        is_final = hooks.main_stage != "train" or self._name in _ONLY_ONCE
        position = Position(HOOK, number, f"{HOOK} {self._title}", has_next=self._is_of_batch, is_final=is_final)
        is_of_step = self._is_of_batch and hooks.stage == "train"
        period = (hooks.stage, number if is_of_step else hooks.loops)
        if period != self._last_period or not self._is_of_batch:
            position.starts = "step" if is_of_step else "evaluation"
        self._last_period = period
        return position

    def __reduce__(self) -> tuple[Any, ...]:
        """Reduce to the plain hook, so that a copy or a pickle of its owner has nothing of the guard."""
        return operator.getitem, ([self.__wrapped__], 0)
