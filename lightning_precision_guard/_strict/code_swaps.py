"""Swaps the code of live functions, and remembers the code that the user wrote."""

import inspect
import itertools
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar, cast

from .._utils.user_code import GENERATED_FILE

_F = TypeVar("_F", bound=Callable[..., Any])

HELPERS = "_precision_guard_helpers_"
"""The module from which swapped code imports its helpers. It exists only in a process that has swapped code.

cloudpickle copies a function's code. Where this import fails, the copy runs as the user wrote it.
"""

_bodies_by_key: dict[str, Callable[..., Any]] = {}
_wrappers_by_key: dict[str, Callable[..., Any]] = {}
_bodies: dict[FunctionType, list[FunctionType]] = {}
"""For each intercepted function, the body of each interception, the earliest first."""

_TRAMPOLINE = """
def outer({cells}):
    def trampoline({parameters}):
        try:
            from {helpers} import call_intercepted as _call_, is_intercepted as _is_intercepted_
        except ImportError:
            pass
        else:
            if _is_intercepted_({key!r}):
                return _call_({key!r}, ({positional}), {{{keywords}}})
        def _original_():
            [{cells}]
        return _original_({positional} **{{{keywords}}})
    return trampoline
"""


def offer_helpers(*helpers: Callable[..., Any]) -> None:
    """Let swapped code import these functions from ``HELPERS``."""
    module = sys.modules.setdefault(HELPERS, ModuleType(HELPERS))
    vars(module).update({helper.__name__: helper for helper in helpers})


def is_intercepted(key: str) -> bool:
    """Return whether a trampoline's interception is in force. A copy of the trampoline may outlast it."""
    return key in _wrappers_by_key


def call_intercepted(key: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Pass an intercepted call to its wrapper, with the function's real body."""
    return _wrappers_by_key[key](_bodies_by_key[key], args, kwargs)


def intercept(function: FunctionType, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Route a function's calls through ``wrapper(function, args, kwargs)``, until ``undo`` closes.

    The function's code is swapped, so calls are caught under every name that it has.
    """
    code = function.__code__
    key = uuid.uuid4().hex
    offer_helpers(is_intercepted, call_intercepted)
    body = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    _bodies_by_key[key] = body
    _wrappers_by_key[key] = wrapper
    _bodies.setdefault(function, []).append(body)
    undo.callback(_wrappers_by_key.pop, key)
    undo.callback(_bodies_by_key.pop, key)
    undo.callback(_take_out, function, body)
    function.__code__ = _trampoline(code, key)


def _take_out(function: FunctionType, body: FunctionType) -> None:
    """End one interception, and hand its body's code to the next interception, or else back to the function.

    Since the interception began, its body may have got line pins, and a later one may have taken the function's code.
    """
    bodies = _bodies[function]
    chain = [*bodies, function]
    successor = chain[chain.index(body) + 1]
    successor.__code__ = body.__code__
    bodies.remove(body)
    if not bodies:
        del _bodies[function]


def body_of(function: FunctionType) -> FunctionType:
    """Return the function object that holds the real code, which is ``function`` unless that is intercepted."""
    return _bodies.get(function, [function])[0]


def owner_of(body: _F) -> _F:
    """Return the intercepted function that ``body`` belongs to, or ``body`` itself if there is none."""
    for function, bodies in _bodies.items():
        if body in bodies:
            return cast(_F, function)
    return body


def _trampoline(code: CodeType, key: str) -> CodeType:
    """Build the code that replaces an intercepted function's code and calls :func:`call_intercepted`.

    It keeps the free variables, as Python requires the same number, and the parameters, as dynamo remembers them.
    """
    names = iter(code.co_varnames)
    positional = list(itertools.islice(names, code.co_argcount))
    keyword_only = list(itertools.islice(names, code.co_kwonlyargcount))
    var_positional = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    var_keyword = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    separator = ["*"] if keyword_only else []
    parameters = [*positional, *(var_positional or separator), *keyword_only, *var_keyword]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    source = _TRAMPOLINE.format(
        cells=", ".join(code.co_freevars),
        parameters=", ".join(parameters),
        helpers=HELPERS,
        key=key,
        positional="".join(f"{name}, " for name in (*positional, *var_positional)),
        keywords=", ".join([*(f"{name!r}: {name}" for name in keyword_only), *var_keyword]),
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, GENERATED_FILE, "exec"), namespace)
    trampoline: FunctionType = namespace["outer"](*code.co_freevars)
    # The real code takes the place of the placeholder's, which has the same free variables.
    constants = [code if isinstance(constant, CodeType) else constant for constant in trampoline.__code__.co_consts]
    return trampoline.__code__.replace(co_name=code.co_name, co_consts=tuple(constants))


class _Recompiled(NamedTuple):
    """A code object that was compiled from the source of the user's code, ``original``."""

    code: CodeType
    original: CodeType


_recompiled: dict[int, _Recompiled] = {}
"""All such code, by its id, as code objects from different files can be equal."""


def remember_recompiled(code: CodeType, original: CodeType) -> None:
    """Record that ``code`` was compiled from the source of ``original``, with changes."""
    _recompiled[id(code)] = _Recompiled(code, original)


def is_recompiled(code: CodeType) -> bool:
    return id(code) in _recompiled


def original_code(function: FunctionType) -> CodeType:
    """Return the code that the user wrote, whatever marks and pins the function has now."""
    code = body_of(function).__code__
    return _recompiled[id(code)].original if is_recompiled(code) else code


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and then all those that are defined in it at any depth."""
    yield code
    yield from inner_codes(code)


def inner_codes(code: CodeType) -> Iterator[CodeType]:
    """Yield the code objects that are defined in ``code``, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def counterpart(code: CodeType, outer: CodeType) -> CodeType | None:
    """Return the code in ``outer`` that has the same name and first line as ``code``, or None."""
    for other in codes_in(outer):
        if other.co_name == code.co_name and other.co_firstlineno == code.co_firstlineno:
            return other
    return None
