"""Routes the uses of set-up modules to the adapter of their Fabric.

Fabric passes its wrapper of a module to no hook, and no method of the precision plugin spans a call. So the wrapper's
class is patched while any guard needs it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

import torch
from torch import nn

from ..._utils.patching import SharedContext, replace_all
from .. import lightning_private
from .precision_hooks import listener_of


def route_calls(wrapper_class: type, undo: ExitStack) -> None:
    """Call the adapter's ``call_wrapper`` for each call, and its ``note_forward_method`` for each marked method."""
    undo.enter_context(_patch(wrapper_class, "forward", _routed_forward))
    undo.enter_context(_patch(wrapper_class, "mark_forward_method", _routed_marking))


def route_uses(wrapper_class: type, undo: ExitStack) -> None:
    """Call the adapter's ``note_wrapper`` for each use of a wrapper, as every use looks up the module inside it."""
    undo.enter_context(_patch(wrapper_class, "__getattr__", _routed_lookup))


@cache
def _patch(wrapper_class: type, name: str, make: Callable[[Any], Any]) -> SharedContext:
    return SharedContext(lambda: replace_all([(wrapper_class, name, make)]))


def adapter_of(wrapper: nn.Module) -> Any:
    """Return the adapter of the Fabric that has made a wrapper, or None if that has no guard."""
    strategy = lightning_private.strategy_of(wrapper)
    return None if strategy is None else listener_of(strategy.precision)


def _routed_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def forward(wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # In compiled code the precision plugin's hooks do what little can be done.
        adapter = None if torch.compiler.is_compiling() else adapter_of(wrapper)
        if adapter is None:
            return original(wrapper, *args, **kwargs)
        return adapter.call_wrapper(original, wrapper, args, kwargs)

    return forward


def _routed_marking(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def mark_forward_method(wrapper: nn.Module, method: Any) -> None:
        original(wrapper, method)
        if adapter := adapter_of(wrapper):
            adapter.note_forward_method(wrapper, getattr(method, "__name__", method))

    return mark_forward_method


def _routed_lookup(original: Callable[..., Any]) -> Callable[..., Any]:
    def look_up(wrapper: nn.Module, name: str) -> Any:
        if not torch.compiler.is_compiling() and (adapter := adapter_of(wrapper)):
            adapter.note_wrapper(wrapper)
        # The adapter may have given the wrapper this very attribute just now.
        return vars(wrapper)[name] if name in vars(wrapper) else original(wrapper, name)

    return look_up
