"""Keeps a batch as it was before the transfer hooks, so that a check can replay the hooks as a part of the step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..._monitor.cast_record import Uncast, copy_batch
from ..._replay.step import Step
from ..._utils.errors import log
from .unchecked import has_own


class RawBatches:
    """Wraps the Trainer's ``convert_input`` and ``batch_to_device``, and copies the batches that will be checked."""

    def __init__(self, module: Any, datamodule: Any, is_wanted: Callable[[int | None], bool]) -> None:
        self._is_wanted = is_wanted
        # The datamodule's hook wins, as in Lightning.
        self._before, self._transfer, self._after = (
            getattr(datamodule if has_own(datamodule, hook) else module, hook)
            for hook in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
        )
        self.has_hook = any(has_own(owner, "on_after_batch_transfer") for owner in (module, datamodule))
        self._is_cast = False
        self._index = 0
        self._kept: tuple[Any, Uncast] | None = None

    def convert_input(self, stock: Callable[[Any], Any], batch: Any) -> Any:
        """Cast a batch, and keep a copy if one is wanted.

        The cast comes before all hooks, so the copy has to be made before the loader is known.
        """
        converted = stock(batch)
        self._is_cast = True
        self._keep(None, converted, batch)
        return converted

    def batch_to_device(self, stock: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._index = kwargs.get("dataloader_idx", 0)
        if not self._is_cast:
            self._keep(self._index, batch, None)
        return stock(batch, *args, **kwargs)

    def _keep(self, index: int | None, batch: Any, uncast: Any) -> None:
        self._kept = None
        try:
            if self._is_wanted(index):
                with torch.inference_mode(False):
                    self._kept = copy_batch(batch, uncast)
        except Exception as error:  # The step is then checked on the batch that it gets.
            log.debug("A batch could not be copied.", exc_info=error)

    def with_hooks(self, step: Step) -> tuple[Step, Uncast]:
        """Return the step extended back to its raw batch, if that was kept, and the entries that Lightning has cast."""
        kept = self._kept
        self._kept = None
        if kept is None or not step.call.args or not (self.has_hook or kept[1]):
            return step, {}
        batch, uncast = kept
        before = self._before if self._is_cast else None
        prepare = partial(_prepare, before, self._transfer, self._after, step.device, self._index)
        return replace(
            step, call=replace(step.call, args=(batch, *step.call.args[1:]), prepare=prepare), plain_step=step
        ), uncast


def _prepare(before: Any, transfer: Any, after: Any, device: torch.device, index: int, batch: Any) -> Any:
    return after(transfer(before(batch, index) if before else batch, device, index), index)
