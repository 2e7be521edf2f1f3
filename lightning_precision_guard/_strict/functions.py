"""Marks functions as strict from the outside, wherever they were imported."""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from difflib import get_close_matches
from functools import partial
from importlib import import_module
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeGuard

import torch
from torch import nn

from .._utils.choices import quoted
from .._utils.patching import SharedContext
from . import mark_registry, scripting, strict_state
from .casts import Strength
from .code_swaps import intercept, owner_of
from .execution import call_strictly, wrap_strictly
from .mark_registry import STRICT_MARK, Mark, check_markable
from .modules import is_metric_class, mark_module
from .operations import StrictOperations


def resolve(path: str, near: Iterable[object] = ()) -> Callable[..., Any]:
    """Return the function at a dotted path, such as ``"losses.Chamfer.forward"``.

    A module class stands for its ``forward``. The files of the modules and functions in ``near`` are found even if they
    were loaded without an import.
    """
    parts = path.replace(":", ".").split(".")
    if len(parts) < 2 or not all(parts):
        raise ValueError(f"strict_functions: {path!r} is not a dotted path such as 'package.module.function'.")
    found, rest = _longest_module(path, parts, _namespaces(near))
    for index, name in enumerate(rest):
        if name == "apply" and _is_autograd_function(found):  # All custom functions share one `apply`.
            break
        if not hasattr(found, name):
            nearest = get_close_matches(name, dir(found), n=3, cutoff=0.3)
            owner = ".".join(parts[: len(parts) - len(rest) + index])
            hint = f" The nearest names are {quoted(nearest)}." if nearest else ""
            raise ValueError(f"strict_functions: {path!r} does not exist, as {owner!r} has no {name!r}.{hint}")
        found = getattr(found, name)
    return _function_behind(found, path)


def _function_behind(found: Any, path: str) -> Callable[..., Any]:
    """Return the function to mark for the object at a path, or raise ``ValueError`` if there is none."""
    if _is_autograd_function(found):
        return found
    if inspect.isclass(found) and issubclass(found, nn.Module):
        if is_metric_class(found):
            raise ValueError(
                f"strict_functions: {path!r} is a metric. Name '{path}.update' and '{path}.compute', "
                "or put the metric object in strict_modules."
            )
        found = found.forward
    while isinstance(found, partial):
        found = found.func
    function: Callable[..., Any] = getattr(found, "__func__", found)
    try:
        check_markable(function)
    except TypeError as error:
        raise ValueError(f"strict_functions: {path!r} cannot be marked. {error}") from None
    if inspect.ismethoddescriptor(function):
        raise ValueError(f"strict_functions: {path!r} is a built-in method. Name the function that calls it.")
    return function


def _is_autograd_function(found: object) -> TypeGuard[type[torch.autograd.Function]]:
    return inspect.isclass(found) and issubclass(found, torch.autograd.Function)


def _namespaces(near: Iterable[object]) -> dict[str, dict[str, Any]]:
    """Return, by module name, the globals of the functions in ``near`` and of the methods of its modules."""
    candidates: list[object] = []
    for owner in {type(item) if isinstance(item, nn.Module) else item for item in near}:
        candidates += vars(owner).values() if isinstance(owner, type) else [owner]
    namespaces = {}
    for candidate in candidates:
        function = inspect.unwrap(candidate) if isinstance(candidate, FunctionType) else None
        if isinstance(function, FunctionType):
            namespaces[function.__globals__.get("__name__", "")] = function.__globals__
    return namespaces


def _longest_module(path: str, parts: list[str], namespaces: dict[str, dict[str, Any]]) -> tuple[Any, list[str]]:
    """Import the longest prefix of a dotted path that is a module. Return the module and the rest of the path."""
    for length in range(len(parts) - 1, 0, -1):
        name = ".".join(parts[:length])
        if name in namespaces:
            return SimpleNamespace(**namespaces[name]), parts[length:]
        try:
            return import_module(name), parts[length:]
        except ModuleNotFoundError as error:
            is_own_name_missing = f"{name}.".startswith(f"{error.name}.")
            if not is_own_name_missing:
                raise ValueError(f"strict_functions: {path!r} cannot be imported: {error}.") from error
    raise ValueError(f"strict_functions: {path!r} does not exist, as there is no module {parts[0]!r}.")


def mark_function(function: Any, undo: ExitStack, mark: Mark = STRICT_MARK) -> None:
    """Make a function strict until ``undo`` closes. Of several marks on one function, the strongest counts."""
    if isinstance(function, nn.Module):
        mark_module(function, undo, mark)
    elif _is_autograd_function(function):
        mark_function(function.forward, undo, mark)
        mark_function(function.backward, undo, mark)
    else:
        function = owner_of(function)
        mark_registry.add_to_function(function, [mark], undo, on_change=partial(_update_redirect, function))
        undo.enter_context(watching_torchscript)


class _Redirect:
    """The detour that takes each call of one marked function through a strict region."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._marks = mark_registry.on_function(function)
        self._undo = ExitStack()
        self.install()

    def install(self) -> None:
        if isinstance(self._function, FunctionType):
            intercept(self._function, self._call, self._undo)
        else:
            _rebind_everywhere(self._function, self._call, self._undo)

    def remove(self) -> None:
        self._undo.close()

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # torch's own Python functions hand themselves to a region's mode, which calls them again with the mode off.
        is_torch = isinstance(function, FunctionType) and str(function.__module__).startswith("torch.")
        is_eager_torch = is_torch and not torch.compiler.is_dynamo_compiling()
        if is_eager_torch and strict_state.thread.open_regions and not StrictOperations.active():
            return function(*args, **kwargs)
        # Somebody may have kept a built-in's wrapper, and call it after the last mark has ended.
        strength = Strength.STRICT if self._marks.strength is None else self._marks.strength_now()
        if strength is None:
            return function(*args, **kwargs)
        return call_strictly(function, args, kwargs, strength)


_redirects: dict[Callable[..., Any], _Redirect] = {}


def _update_redirect(function: Callable[..., Any]) -> None:
    """Redirect a function's calls when its first mark starts, and stop when its last one ends."""
    is_marked = mark_registry.on_function(function).strength is not None
    if is_marked and function not in _redirects:
        _redirects[function] = _Redirect(function)
    elif not is_marked and function in _redirects:
        _redirects.pop(function).remove()


def _lift_marks(undo: ExitStack) -> None:
    """Give every marked function its own code and names back, until ``undo`` closes."""
    for redirect in list(_redirects.values()):
        redirect.remove()
        undo.callback(redirect.install)


watching_torchscript = SharedContext(partial(scripting.watch_entry_points, _lift_marks))
"""A context that each mark with swapped code stays in, so that TorchScript sees the code behind it."""


def _rebind_everywhere(function: Callable[..., Any], call: Callable[..., Any], undo: ExitStack) -> None:
    """Replace a built-in with a strict wrapper in each module that has a name for it, as it has no code to swap."""
    strict = wrap_strictly(function, call)
    undo.callback(_rebind, strict, function)  # This also finds the modules that were imported meanwhile.
    _rebind(function, strict)


def _rebind(old: object, new: object) -> None:
    """Make each global name of ``old``, in every imported module, refer to ``new``."""
    for module_name, module in list(sys.modules.items()):
        # torch looks an operation up in `torch._C` to hand it to a mode, which would then call the region again.
        if issubclass(type(module), ModuleType) and not module_name.startswith("torch._C"):
            vars(module).update({name: new for name, value in list(vars(module).items()) if value is old})
