"""Adjusts a step's replays until they run: to less memory, and to code that needs its 16 bits."""

from contextlib import suppress
from types import FunctionType

from .._replay.replayer import Replayer, ReplayHooks
from .._replay.variants import AS_TRAINED
from .._utils.distributed import Aborted

_SMALLEST_BATCH_SHARE = 1 / 64
_MOST_REFUSALS = 8


class ReplayAdjuster:
    """Changes the adjustments of one check's replays. All ranks call its methods together, and adjust alike."""

    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        self._ranks = replayer.ranks
        self._refusals = 0

    def lowers_precision(self) -> bool:
        """Return whether the step computes anything in 16 bits on any rank.

        Unless that is known already, a forward pass is replayed to find out.
        """
        if not self._ranks.any("half", self._replayer.half):
            with suppress(Aborted), self._ranks.sync_errors():
                self._replayer.run(AS_TRAINED, hooks=ReplayHooks(forward_only=True))
            self._replayer.abort_after_cuda_error()
        return self.agree_on_half()

    def agree_on_half(self) -> bool:
        """Share among the ranks the 16-bit types that the step uses, and return whether there is any."""
        use = self._replayer.adjustments.half_use
        if not self._replayer.step.precision.half:
            use.dtypes = set().union(*self._ranks.all_gather("halves", use.dtypes))
        return bool(self._replayer.half)

    def halve_batch(self) -> bool:
        """Have the replays take half as many samples, and return whether that leaves enough to try again."""
        adjustments = self._replayer.adjustments
        adjustments.batch_share /= 2
        return adjustments.batch_share >= _SMALLEST_BATCH_SHARE

    def keep_more_in_half(self) -> bool:
        """Leave a kernel, or else the step's own casts, in 16 bits after a reference that raised.

        Return whether to try again.
        """
        adjustments = self._replayer.adjustments
        if not (
            self._ranks.any("suspect_kernels", self._replayer.suspect_kernels is not None) and self.lowers_precision()
        ):
            return False
        if self._keep_a_kernel_half():
            return True
        if adjustments.keeps_casts:
            return False
        adjustments.keeps_casts = True
        adjustments.half_kernels = []
        self._refusals = 1
        self._replayer.kept_half.clear()
        return True

    def _keep_a_kernel_half(self) -> bool:
        """Keep one more kernel in 16 bits after a reference that raised, and return whether to try again.

        The reference may have raised in a kernel that has no float32. The first time, it is only tried again.
        """
        adjustments = self._replayer.adjustments
        suspect_kernels = self._replayer.suspect_kernels or []
        self._replayer.suspect_kernels = None
        self._refusals += 1
        kept = [kernel.target for kernel in adjustments.half_kernels]
        new = [kernel for kernel in suspect_kernels if kernel.target not in kept][:1]
        if not self._ranks.any("suspect_kernels", new) or self._refusals > _MOST_REFUSALS:
            return False
        if self._refusals == 1:  # An error that does not come again must not leave a kernel unchecked.
            return True
        adjustments.half_kernels = [*adjustments.half_kernels, *new]
        try:
            with self._ranks.sync_errors():
                # This replay records the kernel's types, and shows that the error comes only with float32.
                self._replayer.run(AS_TRAINED)
        except Aborted as aborted:
            self._replayer.abort_after_cuda_error()
            return aborted.out_of_memory and self.halve_batch()
        # A function that is handed no 16-bit value needs casts of its own, and the rest of it can still be checked.
        needs_casts = [kernel for kernel in new if isinstance(kernel.target, FunctionType) and not kernel.dtypes]
        return adjustments.keeps_casts or not self._ranks.any("needs casts", needs_casts)
