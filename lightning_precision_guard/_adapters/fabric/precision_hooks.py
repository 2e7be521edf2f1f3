"""Places the guard between Fabric and the methods of its stock precision plugin."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from multiprocessing.context import get_spawning_popen
from typing import Any

from lightning.fabric.strategies.strategy import Strategy

from ..._utils.patching import patch

_PRECISION_METHODS = (
    "convert_module",
    "module_init_context",
    "forward_context",
    "convert_input",
    "pre_backward",
    "backward",
    "post_backward",
    "optimizer_step",
)
_STRATEGY_METHODS = ("setup_optimizer", "setup_module", "setup_module_and_optimizers")


class Hook:
    """A replacement for one of Fabric's methods.

    It calls the listener's method of that name, with the stock method as the first argument.
    """

    def __init__(self, listener: Any, name: str, stock: Callable[..., Any]) -> None:
        self.listener = listener
        self.name = name
        self.stock = stock

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock method.

        Fabric demands ``fabric.backward`` where a plugin overrides a backward method, and unwraps the method to tell.
        """
        return self.stock

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.listener, self.name)(self.stock, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hook":
        """Copy the hook, but share its listener.

        A copy of a set-up module, such as an EMA, brings a copy of the plugin along, and stays in the same run.
        """
        return Hook(self.listener, self.name, deepcopy(self.stock, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the hook for a spawned process, and otherwise only the stock method, so no saved model has a guard."""
        if get_spawning_popen():
            return Hook, (self.listener, self.name, self.stock)
        return self.stock.__reduce__()  # type: ignore[return-value]


def install(strategy: Strategy, listener: object, undo: ExitStack) -> None:
    """Route the methods of a strategy's precision plugin, and those with which it sets up, to the listener."""
    precision = strategy.precision
    for name in _PRECISION_METHODS:
        patch(undo, precision, name, Hook(listener, name, getattr(precision, name)))
    for name in _STRATEGY_METHODS:
        patch(undo, strategy, name, Hook(listener, name, getattr(strategy, name)))


def listener_of(precision: object) -> Any:
    """Return the adapter whose hooks are installed on a precision plugin, or None."""
    hook = vars(precision).get("convert_input")
    return hook.listener if isinstance(hook, Hook) else None
