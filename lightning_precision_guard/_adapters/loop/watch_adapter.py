"""The guard that ``precision-guard run --watch`` adds to a loop with no framework."""

import sys
from dataclasses import replace
from multiprocessing.util import Finalize
from weakref import ref

from torch import nn
from torch.optim import Optimizer

from ..._guard import Framework, Guard
from .call_site import enclosing
from .nearby_model import Surroundings, roots_among, trainable_weights_of, weights_stepped_by
from .torch_adapter import TorchAdapter


class WatchAdapter(TorchAdapter):
    """The adapter of one run, whose modules are those that were found near its watched calls.

    The loop never says that it is done, so the run ends with its process unless it is closed before.
    """

    is_added = True
    hidden_by_compile = "torch.compile hides the call from the guard. Watch a function that calls the compiled one"

    def __init__(self, guard: Guard, surroundings: Surroundings) -> None:
        super().__init__(guard, roots_among(surroundings.modules, surroundings.optimizers), optimizers=[], log=None)
        self._scaler = next((scaler for scaler in surroundings.scalers if scaler.is_enabled()), None)
        self._tensor_device = next((tensor.device for tensor in surroundings.tensors if not tensor.is_cpu), None)
        # A process that multiprocessing started never runs atexit.
        self._finalizer = Finalize(None, self._end_with_process, exitpriority=0)

    def describe(self, all_ranks_come: bool) -> Framework:
        framework = super().describe(all_ranks_come)
        if framework.device.type == "cpu" and self._tensor_device:  # The weights may be in no module.
            return replace(framework, device=self._tensor_device)
        return framework

    def is_other_model(self, modules: list[nn.Module]) -> bool:
        """Return whether these modules can be trained, and have none of the weights that this run has trained."""
        theirs = trainable_weights_of(modules)
        ours = weights_stepped_by(self.optimizers) or trainable_weights_of(self.modules)
        return self._has_run_backward and bool(theirs and ours) and theirs.isdisjoint(ours)

    def add_modules(self, modules: list[nn.Module]) -> None:
        """Make modules a part of the run, and let go of those that the program no longer has."""
        references = [ref(module) for module in self.modules]
        self.modules.clear()
        in_use = [module for reference in references if (module := reference()) is not None]
        self.modules += roots_among([*in_use, *modules], self.optimizers)
        self.route_module_calls()
        self.note_new_module()

    def _trains_our_model(self, optimizer: Optimizer) -> bool:
        """Return whether an optimizer is this run's. Its weights may be in no module that was found."""
        return enclosing.watched_call or super()._trains_our_model(optimizer) or not trainable_weights_of(self.modules)

    def _end_with_process(self) -> None:
        self.close(completed=not hasattr(sys, "last_value"))  # Python sets it for an exception that ends the program.

    def close(self, completed: bool) -> None:
        self._finalizer.cancel()
        super().close(completed)
