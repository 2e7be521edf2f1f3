"""Shows TorchScript the code behind a mark. It compiles from source, so no mark runs while it works."""

import sys
from collections.abc import Callable, Iterator, KeysView
from contextlib import ExitStack
from functools import partial
from traceback import walk_stack
from types import FunctionType
from typing import Any

from .._utils.patching import SharedContext, replace_all
from .._utils.torch_private import SCRIPT_READERS, forget_scripted, script_scope, script_starts, scripted_from
from . import export


def is_asking() -> bool:
    """Return whether TorchScript is the caller that inspects one of our objects, directly or through ``inspect``."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(sys._getframe(1)))
    helpers = ("inspect", "functools", "torch.package.", f"{__package__}.")  # torch.package wraps `inspect.getfile`.
    return next((name for name in modules if not name.startswith(helpers)), "").startswith(SCRIPT_READERS)


def tell() -> None:
    """Warn that the marks will be lost, and keep what is being compiled out of TorchScript's caches.

    An export that was served from those caches would meet no mark, and so give no warning.
    """
    for frame in export.exporter_frames():
        if frame.f_code.co_name == "script":
            forget_scripted(export.first_argument(frame))
    export.tell()


def instead(function: Callable[..., Any]) -> Callable[..., Any]:
    """Warn, and return ``function`` for TorchScript to compile. It serves as a mark's ``__prepare_scriptable__``."""
    tell()
    return function


def _source_behind(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the Python function behind a ``ScriptFunction``, and raise ``TypeError`` for any other callable.

    It serves as the ``__prepare_scriptable__`` of a mark on a callable that has no Python code.
    """
    if source := scripted_from(function):
        return instead(source)
    raise TypeError(
        f"TorchScript cannot compile strict_fp32({function!r}). Call it under `with strict_fp32():` instead."
    )


class _Scope(dict[str, Any]):
    """The globals of a wrapper. TorchScript reads the wrapped source, but looks its names up in a copy of these."""

    function: Callable[..., Any]

    def __iter__(self) -> Iterator[str]:
        """Iterate as a dict does. Without this override, copying the dict would not call :meth:`keys`."""
        return super().__iter__()

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        if not is_asking():
            return super().keys()
        tell()
        self._names = script_scope(self.function)
        return self._names.keys()

    def __missing__(self, name: str) -> Any:
        return vars(self).get("_names", {})[name]


def scriptable(wrapper: Any, function: Callable[..., Any]) -> FunctionType:
    """Return a copy of ``wrapper`` that TorchScript takes for ``function``, also as a method.

    The wrapper must use no globals.
    """
    scope = _Scope({name: wrapper.__globals__[name] for name in ("__name__", "__file__", "__builtins__")})
    scope.function = function
    # Dynamo keeps what it compiles on the code, and refers to it in the globals, so neither can be shared.
    copy = FunctionType(wrapper.__code__.replace(), scope, closure=wrapper.__closure__)
    if not hasattr(function, "__globals__"):
        vars(copy)["__prepare_scriptable__"] = partial(_source_behind, function)
    return copy


class StrictBlock:
    """The context manager that ``with strict_fp32():`` becomes in TorchScript. It does nothing."""

    def __init__(self) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        pass


def strict_block() -> StrictBlock:
    return StrictBlock()


def _without_pins(start: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an entry point of TorchScript, so that it warns of marks and sees each function's own code."""

    def start_without_pins(*args: Any, **kwargs: Any) -> Any:
        from .find_marks import marks_in
        from .functions import lift_marks

        if "_frames_up" in kwargs:
            kwargs["_frames_up"] += 1
        if any(frame.f_code is start_without_pins.__code__ for frame, _ in walk_stack(sys._getframe(1))):
            return start(*args, **kwargs)
        if marks_in(kwargs.get("obj")):
            export.tell()
        with ExitStack() as undo:
            lift_marks(undo)
            return start(*args, **kwargs)

    return start_without_pins


watching = SharedContext(lambda: replace_all((owner, name, _without_pins) for owner, name in script_starts()))
"""A context that wraps TorchScript's entry points while any function has swapped code, which offers it no hook."""
