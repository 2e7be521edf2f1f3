"""Keeps a batch as it was before the transfer hooks, so that a check can replay the hooks as a part of the step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from ..._guard import Guard, RawBatch
from ..._utils.errors import log
from ..._utils.user_code import has_own_method


class RawBatches:
    """Wraps the Trainer's ``convert_input`` and ``batch_to_device``, and copies the batches that will be checked.

    Args:
        trainer: The Trainer.
        guard: The guard, which makes the copies.
        is_wanted: Says whether to copy the coming batch, given the index of its loader if that is known.
    """

    def __init__(self, trainer: Trainer, guard: Guard, is_wanted: Callable[[int | None], bool]) -> None:
        module = trainer.lightning_module
        datamodule = trainer.datamodule  # type: ignore[attr-defined]

        def hook(name: str) -> Any:
            """Return the datamodule's own hook, or else the module's, as Lightning does."""
            return getattr(datamodule if has_own_method(datamodule, name) else module, name)

        self._before = hook("on_before_batch_transfer")
        self._transfer = hook("transfer_batch_to_device")
        self._after = hook("on_after_batch_transfer")
        self._device = trainer.strategy.root_device
        self._guard = guard
        self._is_wanted = is_wanted
        self._is_cast = False
        self._loader_index = 0
        self._kept: tuple[Any, Any] | None = None
        self.has_hook = any(has_own_method(owner, "on_after_batch_transfer") for owner in (module, datamodule))

    def convert_input(self, stock: Callable[[Any], Any], batch: Any) -> Any:
        """Cast a batch, and keep a copy if one is wanted.

        The cast comes before all hooks, so the copy has to be made before the loader is known.
        """
        converted = stock(batch)
        self._is_cast = True
        self._keep(converted, before_cast=batch, loader_index=None)
        return converted

    def batch_to_device(self, stock: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Move a batch, and first keep a copy if one is wanted and no cast has offered it."""
        self._loader_index = kwargs.get("dataloader_idx", 0)
        if not self._is_cast:
            self._keep(batch, before_cast=None, loader_index=self._loader_index)
        return stock(batch, *args, **kwargs)

    def _keep(self, batch: Any, before_cast: Any, loader_index: int | None) -> None:
        self._kept = None
        try:
            if self._is_wanted(loader_index):
                with torch.inference_mode(False):
                    self._kept = self._guard.casts.copy_batch(batch, before_cast)
        except Exception as error:  # The step is then checked on the batch that it gets.
            log.debug("A batch could not be copied.", exc_info=error)

    def take(self) -> RawBatch | None:
        """Return the batch that was kept, if a hook or the cast may have changed it, and forget it."""
        if self._kept is None:
            return None
        batch, uncast = self._kept
        self._kept = None
        if not (self.has_hook or uncast):
            return None
        before = self._before if self._is_cast else None  # Without a cast, the copy was made after this hook.
        prepare = partial(_run_hooks, before, self._transfer, self._after, self._device, self._loader_index)
        return RawBatch(batch, prepare, uncast)


def _run_hooks(before: Any, transfer: Any, after: Any, device: torch.device, loader_index: int, batch: Any) -> Any:
    if before:
        batch = before(batch, loader_index)
    return after(transfer(batch, device, loader_index), loader_index)
