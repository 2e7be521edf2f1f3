"""The place where a replay runs without leaving a trace. It puts the journal, the watcher and the patches together."""

import contextvars
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._utils import dispatcher
from .._utils.distributed import RankGroup
from .._utils.errors import NotRestored, describe_error, log
from .._utils.patching import SharedContext, assign
from .._utils.torch_private import GLOBAL_HOOKS, plain_torch, run_eagerly_where, saved_tensor_hooks
from . import gradients, side_effects, upcast_operators
from .authorship import Authorship
from .journal import Journal
from .kept_writes import KeptWrites
from .line_watch import LineWatch
from .operators import ReplayMode
from .other_threads import OtherThreads
from .restore import GlobalStreams
from .signals import deliver_ctrl_c
from .snapshots import Items
from .step import Step
from .stubs import Muted
from .thread_state import patch_for_replays, thread
from .watcher import Watcher

_T = TypeVar("_T")
_SMALL_BUFFER = 2**16
_HOOKS_INTO_BACKWARD = ("register_hook", "register_prehook", "register_hooks", "_push_saved_tensors_default_hooks")

_PATCHES = [*side_effects.PATCHES, *gradients.PATCHES, *upcast_operators.PATCHES]
_patched = SharedContext(lambda: patch_for_replays(_PATCHES))
_eager = SharedContext(lambda: run_eagerly_where(lambda: thread.replaying))


class Sandbox:
    """The isolation around one replay of a step.

    Args:
        step: The step.
        ranks: The ranks that replay together.
        overrides: Gives the attributes that an object has in the replay instead of its own.
        tensor_for: Gives the tensor that the replay is to find in place of one.
        compares_types: Whether the replays that are compared differ in their types.
    """

    def __init__(
        self,
        step: Step,
        ranks: RankGroup,
        overrides: Callable[[Any], Mapping[str, Any]],
        tensor_for: Callable[[Tensor], Tensor],
        compares_types: bool,
    ) -> None:
        self._step = step
        others = OtherThreads()
        self._streams = GlobalStreams(others)
        self.journal = Journal(overrides, tensor_for, Authorship(others, (step.call.args, step.call.kwargs)))
        self.mode = ReplayMode(self.journal, ranks, compares_types)
        self._watcher = Watcher(self.journal, self.mode)

    @property
    def switched_kernels(self) -> set[str]:
        """The names of the Triton kernels that use TF32 in training, and that the replay has run without it."""
        return self._watcher.switched_kernels

    def run(self, replay: Callable[[], _T]) -> _T:
        """Call ``replay``, and put back all that it changed. It has to run the user's code inside :meth:`watching`."""
        try:
            with ExitStack() as undo:
                try:
                    self._set_up(undo, LineWatch(undo, base=sys._getframe()))
                    result = contextvars.copy_context().run(replay)
                except BaseException as error:
                    if thread.stopped_by is None or isinstance(error, KeyboardInterrupt):
                        raise
                    traceback.clear_frames(error.__traceback__)
                if thread.stopped_by is not None:
                    raise thread.stopped_by
                return result
        finally:
            try:
                self._restore()
            except KeyboardInterrupt:
                self._restore()
                raise
            deliver_ctrl_c()

    def _set_up(self, undo: ExitStack, line_watch: LineWatch) -> None:
        self._wait_for_device()  # A copy that the last real step has queued must land before its target is saved.
        state = {
            "stopped_by": None,
            "discarded": Counter[str](),
            "line_watch": line_watch,
            "kept_writes": KeptWrites(self.journal),
            "keeps_writes": False,
            "replaying": True,
        }
        for name, value in state.items():
            assign(undo, thread, name, value)
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        # Backward stays on this thread, where it is watched.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if saved_tensor_hooks():  # A checkpoint around the call must not count the replay's tensors.
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        undo.enter_context(_patched)
        undo.enter_context(_eager)
        for generator in torch.cuda.default_generators if torch.cuda.is_initialized() else ():
            # `set_state` and `set_offset` would make cuDNN reseed its RNNs' dropout, which has a state of its own.
            undo.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state())
        if (device := self._step.device).type not in ("cpu", "cuda", "meta"):
            module: Any = torch.get_device_module(device)
            undo.callback(module.set_rng_state, module.get_rng_state(device), device)
        layers = sum(1 for module in self._step.modules for _ in module.modules())
        self.journal.allow_for(layers)
        for muted in self._step.replay.muted:
            self.journal.substitute(muted, Muted(muted))
        self.journal.authorship.track(self.journal.save(Items(warnings.filters)))
        self.reach((*GLOBAL_HOOKS, *self._step.modules))
        for buffer in (buffer for module in self._step.modules for buffer in module.buffers()):
            # An extension may write running statistics to a buffer without an operator that the dispatch mode sees.
            if buffer.numel() <= _SMALL_BUFFER:
                self.mode.before_write(buffer)

    def reach(self, value: _T, opens: bool = False) -> _T:
        """Save an object that is older than the replay, and return what the replay is to use for it."""
        replacement: _T = self.journal.reach_from_step(value, opens)
        return replacement

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self.mode, self._watcher.watching():
            yield

    @contextmanager
    def around_builtin_backward(self) -> Iterator[None]:
        """Stop watching for a backward pass through torch's own nodes, unless the step has hooked into it.

        Those nodes write nothing that is older than the replay, and watching takes longer than a small model's kernels.
        """
        if self.journal.has_named(_HOOKS_INTO_BACKWARD) or not self.mode.is_needless_in_backward:
            yield
            return
        with self._watcher.suspended(), dispatcher.suspended(self.mode):
            yield

    def _wait_for_device(self) -> None:
        if self._step.device.type == "cuda":
            torch.cuda.synchronize(self._step.device)

    def _restore(self) -> None:
        try:
            self._wait_for_device()  # A copy to pinned memory, or a side stream, would write over what is put back.
        finally:
            self._put_back()

    def _put_back(self) -> None:
        with plain_torch():
            failures = self.journal.restore()
            self._streams.restore()
        if self._watcher.default_dtype:
            torch.set_default_dtype(self._watcher.default_dtype)
        for failure in failures:
            log.debug("A replay's change could not be undone.", exc_info=failure)
        if failures:
            raise NotRestored(f"a replay made a change that could not be undone ({describe_error(failures[0])})")
