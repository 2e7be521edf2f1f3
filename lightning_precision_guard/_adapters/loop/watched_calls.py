"""Gives each call of a function that ``precision-guard run --watch`` names to the run of its model."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from ... import in_shadow
from ..._guard import Guard
from ..._options import Options
from ..._utils.force_eager import eagerly
from ..._utils.torch_private import turns_gradients_off
from .call_site import name_of
from .nearby_model import Surroundings, surroundings_of
from .watch_adapter import WatchAdapter


class _Nesting(threading.local):
    """Whether this thread is in a watched call."""

    is_in_call = False


class WatchedCalls:
    """The watched calls of one process.

    One run is open at a time. It ends when a call trains a model that is new, as in the next fold. A model that comes
    back joins the present run, so models that take turns share one.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._adapter: WatchAdapter | None = None
        self._nesting = _Nesting()
        self._met_in_run: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._met_ever: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()

    def call(
        self, wrapper: Callable[..., Any], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call a function as a step, on behalf of the wrapper that has taken its name.

        The step calls the wrapper once more, since a mark or a pin that goes by that name is put on the wrapper.
        """
        if torch.compiler.is_compiling():
            if self._adapter:
                self._adapter.note_compiled_call()
            return function(*args, **kwargs)
        if self._nesting.is_in_call or in_shadow() or not self._options.enabled:
            return function(*args, **kwargs)
        if torch.is_grad_enabled() and turns_gradients_off(function):
            with torch.no_grad():  # The grad mode tells training from scoring.
                return self.call(wrapper, function, args, kwargs)
        adapter = self._adapter_for(wrapper, function, args, kwargs)
        if adapter is None:
            return function(*args, **kwargs)
        self._nesting.is_in_call = True
        try:
            return adapter.call_watched(wrapper, *args, **kwargs)
        finally:
            self._nesting.is_in_call = False

    @eagerly
    def _adapter_for(
        self, wrapper: Callable[..., Any], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> WatchAdapter | None:
        """Return the adapter for a call, or None if the guard of a Trainer, a Fabric or the program has the call."""
        if self._adapter and self._adapter.is_closed:  # The program has entered a LoopGuard since the last call.
            self._adapter = None
        adapter = self._adapter
        own_guards = 1 if adapter else 0
        if Guard.count_open() > own_guards:
            return None
        surroundings = surroundings_of(function, args, kwargs)
        modules = surroundings.modules
        newcomers = [module for module in modules if id(module) not in self._met_in_run]
        if adapter is None or (newcomers and self._starts_a_run(adapter, modules)):
            adapter = self._start_run(surroundings)
        elif newcomers:
            adapter.add_modules(newcomers)
        for module in modules:
            self._met_in_run[id(module)] = module
            self._met_ever[id(module)] = module
        if name_of(wrapper) not in map(name_of, adapter.watched_functions):
            adapter.watched_functions.append(wrapper)
        return adapter

    def _starts_a_run(self, adapter: WatchAdapter, modules: list[nn.Module]) -> bool:
        has_new_module = any(id(module) not in self._met_ever for module in modules)
        return torch.is_grad_enabled() and has_new_module and adapter.is_other_model(modules)

    def _start_run(self, surroundings: Surroundings) -> WatchAdapter:
        if self._adapter:
            self._adapter.close(completed=True)
        self._met_in_run.clear()
        self._adapter = WatchAdapter(Guard(self._options), surroundings)
        self._adapter.enter()
        return self._adapter
