"""The guard that ``PRECISION_GUARD`` and ``precision-guard run`` add to a Fabric."""

import sys
from multiprocessing.util import Finalize

from lightning.fabric import Fabric

from ... import in_shadow
from ..._guard import Guard, GuardedRun
from ..._options import Options
from .. import lightning_private
from .fabric_adapter import FabricAdapter
from .plugin import PrecisionGuardPlugin
from .precision_hooks import listener_of

_finalizers: dict["AddedFabricAdapter", Finalize] = {}
"""What ends each run that is going on, when its process does."""


def add_guard(options: Options) -> None:
    """Add a guard to the Fabric that is being built, unless it has one. Nothing changes before that Fabric is used."""
    fabric = lightning_private.fabric_being_built()
    if fabric is None or in_shadow():
        return
    precision = fabric.strategy.precision
    if not (isinstance(precision, PrecisionGuardPlugin) or listener_of(precision)):
        AddedFabricAdapter(Guard(options), fabric)


class AddedFabricAdapter(FabricAdapter):
    """The adapter of an added guard.

    A Fabric never says that it is done, so the run ends with its process, or when another run begins and its own
    modules are no longer in use.
    """

    is_added = True

    def __init__(self, guard: Guard, fabric: Fabric) -> None:
        super().__init__(guard)
        self.take_fabric(fabric, keeps_hooks=True)
        self.install_hooks(fabric)

    def open(self) -> None:
        if not self.guard.is_open:
            _end_unused_runs()
        super().open()

    def begin(self, all_ranks_come: bool = True) -> GuardedRun | None:
        if self.guard.run is None:
            _end_unused_runs()
        run = super().begin(all_ranks_come)
        if run and self not in _finalizers:
            # A process that multiprocessing started never runs atexit. The latest finalizer is called first.
            _finalizers[self] = Finalize(None, self._end, exitpriority=0)
        return run

    def _end(self) -> None:
        self.close(completed=not hasattr(sys, "last_value"))  # Python sets it for an exception that ends the program.

    def close(self, completed: bool) -> None:
        if finalizer := _finalizers.pop(self, None):
            finalizer.cancel()
        super().close(completed)


def _end_unused_runs() -> None:
    for adapter in reversed(list(_finalizers)):
        adapter.set_up.drop_unused()
        if not adapter.modules:
            adapter.close(completed=True)
