"""The modules that a Fabric has set up. Fabric keeps no list of them, only their number."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import nn


class SetUpModules:
    """The set-up modules in the order in which the guard has met them.

    A run keeps its modules alive. Between runs they are only remembered, so that the loop can let them go.
    """

    def __init__(self) -> None:
        self.in_run: list[nn.Module] = []
        self.count = 0
        """The number of modules met so far, alive or not."""
        self._known: WeakKeyDictionary[nn.Module, ref[nn.Module] | None] = WeakKeyDictionary()
        """Every module met, with Fabric's wrapper once that has been seen."""
        self._numbers: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._next_number = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as empty, since a spawned process sets up its own modules."""
        return SetUpModules, ()

    def add(self, module: nn.Module, wrapper: nn.Module | None = None) -> bool:
        """Make a module a part of the run, and return whether it was not one yet.

        Without ``wrapper``, Fabric is setting the module up just now.
        """
        if wrapper is None or module not in self._known:
            self.count += 1
        self._known[module] = None if wrapper is None else ref(wrapper)
        return self._join_run(module)

    def _join_run(self, module: nn.Module) -> bool:
        if module in self.in_run:
            return False
        self.in_run.append(module)
        self._numbers[module] = self._next_number
        self._next_number += 1
        return True

    def has_any(self, is_wanted: Callable[[nn.Module], object]) -> bool:
        """Return whether ``is_wanted`` accepts any module that has been met and that the loop still has."""
        return any(is_wanted(module) for module in list(self._known) if self._has_wrapper(module))

    def name_of(self, module: nn.Module) -> str:
        return f"module {self._numbers[module]}"

    def bring_back(self) -> None:
        """Make the modules of earlier runs a part of this one, if the loop still has them."""
        for module in list(self._known):
            if self._has_wrapper(module):
                self._join_run(module)

    def drop_unused(self) -> None:
        """Drop the modules that the loop no longer refers to, as from one fold to the next."""
        in_use = [ref(module) for module in self.in_run if self._has_wrapper(module)]
        self.in_run.clear()  # A module that only this list kept alive goes now.
        self.in_run += [module for reference in in_use if (module := reference()) is not None]

    def end_run(self) -> None:
        self.in_run = []
        self._next_number = 0

    def _has_wrapper(self, module: nn.Module) -> bool:
        """Return whether the module's wrapper is alive, or has not been seen."""
        wrapper = self._known[module]
        return wrapper is None or wrapper() is not None
