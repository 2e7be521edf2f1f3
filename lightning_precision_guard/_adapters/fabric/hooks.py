"""Places the guard between Fabric and the methods of its stock precision plugin."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import deepcopy
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from lightning.fabric.utilities.apply_func import apply_to_collection
from torch import Tensor

from ..._strict import strict_state
from ..._strict.upcast import remember_uncast
from ..._utils.patching import patch

_PRECISION_METHODS = (
    *("convert_module", "module_init_context", "forward_context", "convert_input"),
    *("pre_backward", "backward", "post_backward", "optimizer_step"),
)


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


def install(strategy: Any, listener: object, undo: ExitStack) -> None:
    for owner, name in (*((strategy.precision, name) for name in _PRECISION_METHODS), (strategy, "setup_optimizer")):
        patch(undo, owner, name, Hook(listener, name, getattr(owner, name)))


def listener_of(precision: Any) -> Any:
    """Return the run whose hooks are installed on a precision plugin, or None."""
    hook = vars(precision).get("convert_input")
    return hook.listener if isinstance(hook, Hook) else None


def context_for(stock: Callable[[], Any], mixed: bool, strict: bool) -> AbstractContextManager[Any]:
    """Return the stock plugin's forward context, or an empty one where its casts are skipped."""
    return nullcontext() if _skips_casts(mixed, strict) else stock()


def inputs_for(stock: Callable[[Any], Any], data: Any, mixed: bool, strict: bool) -> Any:
    """Convert a call's inputs with the stock plugin, unless its casts are skipped."""
    if _skips_casts(mixed, strict):
        return data
    converted = stock(data)
    if mixed and not torch.compiler.is_compiling():
        # A strict submodule should get the input as it was before Fabric rounded it.
        casts = _tensors(converted)
        originals = _tensors(data)
        for cast, original in zip(casts, originals, strict=True) if len(casts) == len(originals) else ():
            if cast is not original:
                remember_uncast(cast, original)
    return converted


def _skips_casts(mixed: bool, strict: bool) -> bool:
    """Return whether to leave out Fabric's casts for this call.

    Mixed precision skips them in strict code. Weights of 16 bits need inputs of 16 bits, except in the reference
    replay, which widens them.
    """
    if mixed:
        return strict or strict_state.strict_now()
    return not torch.compiler.is_compiling() and strict_state.thread.is_reference


def _tensors(data: Any) -> list[Tensor]:
    """Return the tensors in ``data``, in the order in which Fabric visits them."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    apply_to_collection(data, Tensor, note)
    return found
