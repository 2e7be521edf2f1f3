"""Shows TorchScript the code behind a mark. It compiles from source, so no mark runs while it works."""

from collections.abc import Callable, Iterator, KeysView
from contextlib import ExitStack
from functools import partial
from types import FunctionType
from typing import Any

from .._utils.frames import calling_frame, first_argument, module_of, nearest_frame, nearest_frame_outside
from .._utils.patching import replace_all
from .._utils.torch_private import SCRIPT_READERS, forget_scripted, script_scope, script_starts, scripted_from
from . import export
from .find_marks import marks_in

# The modules through which TorchScript may reach one of our objects. torch.package wraps `inspect.getfile`.
_GO_BETWEENS = ("inspect", "functools", "torch.package.", f"{__package__}.")


def is_asking() -> bool:
    """Return whether TorchScript is the caller that inspects one of our objects, directly or through ``inspect``."""
    caller = nearest_frame_outside(_GO_BETWEENS)
    return caller is not None and module_of(caller).startswith(SCRIPT_READERS)


def warn_and_skip_caches() -> None:
    """Warn that the marks will be lost, and keep what is being compiled out of TorchScript's caches.

    An export that was served from those caches would meet no mark, and so give no warning.
    """
    for frame in export.exporter_frames():
        if frame.f_code.co_name == "script":
            forget_scripted(first_argument(frame))
    export.warn_of_lost_marks()


def compile_instead(function: Callable[..., Any]) -> Callable[..., Any]:
    """Warn, and return ``function`` for TorchScript to compile. It serves as a mark's ``__prepare_scriptable__``."""
    warn_and_skip_caches()
    return function


def _source_behind(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the Python function behind a ``ScriptFunction``, and raise ``TypeError`` for any other callable.

    It serves as the ``__prepare_scriptable__`` of a mark on a callable that has no Python code.
    """
    if source := scripted_from(function):
        return compile_instead(source)
    raise TypeError(
        f"TorchScript cannot compile strict_fp32({function!r}). Call it under `with strict_fp32():` instead."
    )


class _WrapperGlobals(dict[str, Any]):
    """The globals of a wrapper. TorchScript reads the wrapped source, but looks its names up in a copy of these."""

    function: Callable[..., Any]

    def __iter__(self) -> Iterator[str]:
        """Iterate as a dict does. Without this override, copying the dict would not call :meth:`keys`."""
        return super().__iter__()

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        if not is_asking():
            return super().keys()
        warn_and_skip_caches()
        self._names = script_scope(self.function)
        return self._names.keys()

    def __missing__(self, name: str) -> Any:
        return vars(self).get("_names", {})[name]


def scriptable(wrapper: Any, function: Callable[..., Any]) -> FunctionType:
    """Return a copy of ``wrapper`` that TorchScript takes for ``function``, also as a method.

    The wrapper must use no globals.
    """
    scope = _WrapperGlobals({name: wrapper.__globals__[name] for name in ("__name__", "__file__", "__builtins__")})
    scope.function = function
    # Dynamo keeps what it compiles on the code, and refers to it in the globals, so neither can be shared.
    copy = FunctionType(wrapper.__code__.replace(), scope, closure=wrapper.__closure__)
    if not hasattr(function, "__globals__"):
        vars(copy)["__prepare_scriptable__"] = partial(_source_behind, function)
    return copy


class ScriptedBlock:
    """The context manager that ``with strict_fp32():`` becomes in TorchScript. It does nothing."""

    def __init__(self) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        pass


def scripted_block() -> ScriptedBlock:
    return ScriptedBlock()


def watch_entry_points(lift_marks: Callable[[ExitStack], None]) -> Callable[[], None]:
    """Wrap TorchScript's entry points, as a function with swapped code offers it no hook, and return the undo.

    Each entry point then warns of marks, and calls ``lift_marks`` so that it sees each function's own code.
    """
    wrap = partial(_without_marks, lift_marks)
    return replace_all((owner, name, wrap) for owner, name in script_starts())


def _without_marks(lift_marks: Callable[[ExitStack], None], start: Callable[..., Any]) -> Callable[..., Any]:
    def start_without_marks(*args: Any, **kwargs: Any) -> Any:
        if "_frames_up" in kwargs:  # TorchScript counts frames to find its caller's variables.
            kwargs["_frames_up"] += 1
        outer_call = nearest_frame(lambda frame: frame.f_code is start_without_marks.__code__, calling_frame())
        if outer_call is not None:
            return start(*args, **kwargs)
        if marks_in(kwargs.get("obj")):
            export.warn_of_lost_marks()
        with ExitStack() as undo:
            lift_marks(undo)
            return start(*args, **kwargs)

    return start_without_marks
