"""The modules and optimizers that a Fabric has set up. Fabric keeps no list of them."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from traceback import walk_stack
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from torch import nn

from .. import lightning_private

_MOST_OBJECTS = 5_000_000


class SetupRegistry:
    """The modules in the order of their set-up, and the optimizers."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.optimizers: WeakSet[Any] = WeakSet()
        self.set_ups_seen = 0
        self._wrappers: WeakKeyDictionary[nn.Module, ref[nn.Module]] = WeakKeyDictionary()
        self._numbers: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._added = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty registry, since a spawned process sets up its own modules."""
        return SetupRegistry, ()

    def add_module(self, module: nn.Module) -> bool:
        """Register a module, and return whether it is new."""
        if is_new := module not in self.modules:
            self.modules.append(module)
            self._numbers[module] = self._added
            self._added += 1
        return is_new

    def add_wrapper(self, wrapper: nn.Module) -> bool:
        """Register Fabric's wrapper of a module, and return whether the module is new."""
        self._wrappers[module := lightning_private.original_of(wrapper)] = ref(wrapper)
        return self.add_module(module)

    def name_of(self, wrapper: nn.Module) -> str:
        return f"module {self._numbers[lightning_private.original_of(wrapper)]}"

    def find_earlier(self, set_ups: int, is_ours: Callable[[nn.Module], bool]) -> None:
        """Register the modules that were set up before the guard came, as with a late ``attach``.

        Nothing lists them, so the heap is searched.
        """
        if set_ups > self.set_ups_seen:
            self.set_ups_seen = set_ups
            found = list(filter(is_ours, _wrappers_among(gc.get_objects())))
            if len(found) < set_ups and gc.get_freeze_count():
                found = list(islice(filter(is_ours, _wrappers_among(_reachable_objects())), set_ups))
            # Sorting gives the same order on all ranks.
            for wrapper in sorted(found, key=lambda item: list(dict(item.named_parameters()))):
                self.add_wrapper(wrapper)

    def is_in_use(self) -> bool:
        """Drop the unused modules, and return whether any remain."""
        self.drop_unused()
        return bool(self.modules)

    def drop_unused(self) -> None:
        """Drop the modules that the loop no longer refers to, as from one fold to the next."""
        in_use = [ref(module) for module in self.modules if self._wrappers.get(module, ref(module))() is not None]
        self.modules.clear()
        self.modules += [module for reference in in_use if (module := reference()) is not None]


def _wrappers_among(objects: Iterable[Any]) -> Iterator[nn.Module]:
    return (
        item for item in objects if issubclass(type(item), nn.Module) and lightning_private.is_fabric_module(type(item))
    )


def _reachable_objects() -> Iterator[Any]:
    """Yield what the running code leads to, the nearest first.

    The garbage collector does not list the objects that ``gc.freeze`` has frozen, and once they are thawed they
    cannot be frozen again apart from the others.
    """
    pending: list[Any] = []
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_globals is not globals():
            pending += [*frame.f_locals.values(), frame.f_globals]
    pending = list({id(item): item for item in (*pending, sys.modules)}.values())
    seen = set(map(id, pending))
    for item in pending:
        yield item
        if len(pending) < _MOST_OBJECTS:
            new = {id(part): part for part in gc.get_referents(item) if gc.is_tracked(part) and id(part) not in seen}
            seen.update(new)
            pending += new.values()
