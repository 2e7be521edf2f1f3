"""The guard that ``PRECISION_GUARD`` and ``precision-guard run`` add to a Fabric."""

import sys
from multiprocessing.util import Finalize
from typing import Any

from ..._monitor.monitor import Monitor
from ..._options import Options
from ..._replay.current import in_shadow
from .. import lightning_private
from . import hooks
from .plugin import PrecisionGuardPlugin
from .run import FabricRun

_open_runs: dict["AddedRun", Finalize] = {}


def add_guard(options: Options) -> None:
    """Add a guard to the Fabric that is being built, unless it has one. Nothing changes before that Fabric is used."""
    fabric = lightning_private.fabric_being_built()
    if fabric is None or in_shadow():
        return
    precision = fabric.strategy.precision
    if not (isinstance(precision, PrecisionGuardPlugin) or hooks.listener_of(precision)):
        AddedRun(Monitor(options, is_added=True), fabric)


class AddedRun(FabricRun):
    """The run of an added guard.

    A Fabric never says that it is done, so the run ends with its process, or when another run begins and its own
    modules are no longer in use.
    """

    def __init__(self, monitor: Monitor, fabric: Any) -> None:
        super().__init__(monitor)
        self._take_fabric(fabric, for_good=True)
        hooks.install(fabric.strategy, self, self._hooks)

    def _begin(self, all_ranks_come: bool) -> None:
        super()._begin(all_ranks_come)
        if self.monitor.run:
            # A process that multiprocessing started never runs atexit. The latest finalizer is called first.
            _open_runs[self] = Finalize(None, self._end, exitpriority=0)

    def open(self, begin: bool, all_ranks_come: bool = True) -> None:
        for other in reversed(list(_open_runs)) if begin and self.monitor.run is None else ():
            if not other._calls.registry.is_in_use():
                other.close(completed=True)
        super().open(begin, all_ranks_come)

    def _end(self) -> None:
        self.close(completed=not hasattr(sys, "last_value"))  # Python sets it for an exception that ends the program.

    def close(self, completed: bool) -> None:
        if finalizer := _open_runs.pop(self, None):
            finalizer.cancel()
        super().close(completed)
