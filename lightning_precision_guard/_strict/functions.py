"""Marks functions as strict from the outside, wherever they were imported."""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from difflib import get_close_matches
from functools import partial
from importlib import import_module
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import nn

from .._utils.choices import quoted
from . import scripting, strict_state
from .casts import Strength, call_at
from .modules import is_metric_class, mark_module
from .operations import StrictOperations
from .region import check_markable, wrap_strictly

_F = TypeVar("_F", bound=Callable[..., Any])

originals: dict[int, Callable[..., Any]] = {}
"""The real body of each function whose code is swapped out now."""
_wrappers: dict[int, Callable[..., Any]] = {}
_keys = itertools.count()
_bodies: dict[FunctionType, list[FunctionType]] = {}
"""For each intercepted function, the body of each interception, the earliest first."""
_marks: dict[Callable[..., Any], "_Mark"] = {}

_TRAMPOLINE = """
def outer({cells}):
    def trampoline({parameters}):
        if False:
            [{cells}]
        from {module} import call_original as _call_original_
        return _call_original_({key}, ({positional}), {{{keywords}}})
    return trampoline
"""


def call_original(key: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Pass an intercepted call to its wrapper, with the function's real body. The trampolines call this."""
    return _wrappers[key](originals[key], args, kwargs)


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
    found = getattr(found, "__func__", found)
    try:
        check_markable(found)
    except TypeError as error:
        raise ValueError(f"strict_functions: {path!r} cannot be marked. {error}") from None
    if inspect.ismethoddescriptor(found):
        raise ValueError(f"strict_functions: {path!r} is a built-in method. Name the function that calls it.")
    return found


def _is_autograd_function(found: object) -> bool:
    return inspect.isclass(found) and issubclass(found, torch.autograd.Function)


def _namespaces(near: Iterable[object]) -> dict[str, dict[str, Any]]:
    """Return, by module name, the globals of the functions in ``near`` and of the methods of its modules."""
    functions: list[object] = []
    for owner in {type(item) if isinstance(item, nn.Module) else item for item in near}:
        functions += vars(owner).values() if isinstance(owner, type) else [owner]
    functions = [inspect.unwrap(function) for function in functions if isinstance(function, FunctionType)]
    return {f.__globals__.get("__name__", ""): f.__globals__ for f in functions if isinstance(f, FunctionType)}


def _longest_module(path: str, parts: list[str], namespaces: dict[str, dict[str, Any]]) -> tuple[Any, list[str]]:
    """Import the longest prefix of a dotted path that is a module. Return the module and the rest of the path."""
    for length in range(len(parts) - 1, 0, -1):
        name = ".".join(parts[:length])
        if name in namespaces:
            return SimpleNamespace(**namespaces[name]), parts[length:]
        try:
            return import_module(name), parts[length:]
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise ValueError(f"strict_functions: {path!r} cannot be imported: {error}.") from error
    raise ValueError(f"strict_functions: {path!r} does not exist, as there is no module {parts[0]!r}.")


def mark_function(function: Any, undo: ExitStack, strength: Strength = Strength.STRICT) -> None:
    """Make a function strict until ``undo`` closes. Of several marks on one function, the strongest counts."""
    if isinstance(function, nn.Module):
        mark_module(function, undo, strength)
    elif _is_autograd_function(function):
        mark_function(function.forward, undo, strength)
        mark_function(function.backward, undo, strength)
    else:
        function = owner_of(function)
        if function not in _marks:
            _marks[function] = _Mark(function)
        _marks[function].add(strength, undo)
        undo.enter_context(scripting.watching)


def is_pinned(function: FunctionType) -> bool:
    return function in _marks


def lift_marks(undo: ExitStack) -> None:
    """Give every function its own code and names back, until ``undo`` closes."""
    for mark in list(_marks.values()):
        mark.lift(undo)


class _Mark:
    """The mark on one function, which stays until everyone who added it has removed it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._undo = ExitStack()
        self._asked: list[Strength] = []
        self._strength = Strength.STRICT
        self._apply()

    def _apply(self) -> None:
        if isinstance(self._function, FunctionType):
            intercept(self._function, self._call, self._undo)
        else:
            _rebind_everywhere(self._function, self._call, self._undo)

    def lift(self, undo: ExitStack) -> None:
        self._undo.close()
        undo.callback(self._apply)

    def add(self, strength: Strength, undo: ExitStack) -> None:
        self._asked.append(strength)
        self._strength = max(self._asked)
        undo.callback(self._remove, strength)

    def _remove(self, strength: Strength) -> None:
        self._asked.remove(strength)
        self._strength = max(self._asked, default=strength)
        if not self._asked:
            del _marks[self._function]
            self._undo.close()

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # torch's own Python functions hand themselves to a region's mode, which calls them again with the mode off.
        is_torch = isinstance(function, FunctionType) and str(function.__module__).startswith("torch.")
        is_eager_torch = is_torch and not torch.compiler.is_dynamo_compiling()
        if is_eager_torch and strict_state.thread.regions and not StrictOperations.active():
            return function(*args, **kwargs)
        return call_at(self._strength, function, args, kwargs)


def intercept(function: FunctionType, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Route a function's calls through ``wrapper(function, args, kwargs)``, until ``undo`` closes.

    The function's code is swapped, so calls are caught under every name that it has.
    """
    code = function.__code__
    key = next(_keys)
    body = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    originals[key] = body
    _wrappers[key] = wrapper
    _bodies.setdefault(function, []).append(body)
    undo.callback(_wrappers.pop, key)
    undo.callback(originals.pop, key)
    undo.callback(_take_out, function, body)
    function.__code__ = _trampoline(code, key)


def _take_out(function: FunctionType, body: FunctionType) -> None:
    """End one interception, and hand its body's code to the next interception, or else back to the function.

    Since the interception began, its body may have got line pins, and a later one may have taken the function's code.
    """
    bodies = _bodies[function]
    [*bodies, function][bodies.index(body) + 1].__code__ = body.__code__
    bodies.remove(body)
    if not bodies:
        del _bodies[function]


def body_of(function: FunctionType) -> FunctionType:
    """Return the function object that holds the real code, which is ``function`` unless that is intercepted."""
    return _bodies.get(function, [function])[0]


def owner_of(body: _F) -> _F:
    """Return the intercepted function that ``body`` belongs to, or ``body`` itself if there is none."""
    return next((cast(_F, function) for function, bodies in _bodies.items() if body in bodies), body)


def _trampoline(code: CodeType, key: int) -> CodeType:
    """Build the code that replaces an intercepted function's code and calls :func:`call_original`.

    It keeps the free variables, as Python requires the same number, and the parameters, as dynamo remembers them.
    """
    names = iter(code.co_varnames)
    positional = list(itertools.islice(names, code.co_argcount))
    keyword_only = list(itertools.islice(names, code.co_kwonlyargcount))
    rest = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    more = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    separator = ["*"] if keyword_only else []
    parameters = [*positional, *(rest or separator), *keyword_only, *more]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    source = _TRAMPOLINE.format(
        cells=", ".join(code.co_freevars),
        parameters=", ".join(parameters),
        module=__name__,
        key=key,
        positional="".join(f"{name}, " for name in (*positional, *rest)),
        keywords=", ".join([*(f"{name!r}: {name}" for name in keyword_only), *more]),
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), namespace)
    return namespace["outer"](*code.co_freevars).__code__.replace(co_name=code.co_name)


def _rebind_everywhere(function: Callable[..., Any], call: Callable[..., Any], undo: ExitStack) -> None:
    """Replace a built-in with a strict wrapper in each module that has a name for it, as it has no code to swap."""
    strict = wrap_strictly(function, call)
    undo.callback(_rebind, strict, function)  # This also finds the modules that were imported meanwhile.
    _rebind(function, strict)


def _rebind(old: object, new: object) -> None:
    for module_name, module in list(sys.modules.items()):
        # torch looks an operation up in `torch._C` to hand it to a mode, which would then call the region again.
        if issubclass(type(module), ModuleType) and not module_name.startswith("torch._C"):
            vars(module).update({name: new for name, value in list(vars(module).items()) if value is old})
