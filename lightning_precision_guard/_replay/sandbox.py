"""The place where a replay runs without leaving a trace."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._utils.errors import UnsafeToReplay
from .._utils.force_eager import eagerly
from .._utils.patching import assign
from .._utils.torch_private import saved_tensor_hooks
from .copier import Copier
from .rng import RandomFork
from .tensors import TensorCopies


class _Thread(threading.local):
    replaying = False


_thread = _Thread()


def in_shadow() -> bool:
    """Whether this code runs in one of the guard's replays.

    A replay isolates the module, the batch and the tensors that the step's code names. Use this to skip its effects on
    anything else, such as a global list of numbers or a file that it opens.
    """
    return not torch.compiler.is_compiling() and _thread.replaying


@contextmanager
def sandbox(tensors: TensorCopies, device: torch.device) -> Iterator[Copier]:
    """All that is given to the copier, and the global random streams, are as before when the block ends."""
    copier, random_state = Copier(tensors), RandomFork(device)

    def refuse_real_weights(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if _thread.replaying and any(
            copier.has_seen(weight) and copier.copy(weight) is not weight for weight in weights
        ):
            raise UnsafeToReplay("the step calls an optimizer that holds the real weights")

    def clean_up() -> None:
        copier.restore()
        random_state.restore()
        tensors.release()

    try:
        with ExitStack() as undo:
            random_state.begin()
            assign(undo, _thread, "replaying", True)
            undo.enter_context(eagerly())
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.no_grad())
            # Backward stays on this thread, where `in_shadow` is true.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            if saved_tensor_hooks():  # A checkpoint around the call must not count the replay's tensors.
                undo.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
            undo.enter_context(register_optimizer_step_pre_hook(refuse_real_weights))
            yield copier
    finally:
        try:
            clean_up()
        except KeyboardInterrupt:
            clean_up()  # It goes on where it was cut short.
            raise
