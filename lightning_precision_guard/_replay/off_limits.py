"""Stand-ins that end a replay when it uses an object that could not be put back. Holding such an object is harmless."""

import inspect
import io
import queue
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any, NoReturn

import torch

from .known_code import has_known_state
from .thread_state import discards_effects, refuse

_BINARY_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_SPECIAL_METHODS = [
    f"__{name}__"
    for name in (
        *("call", "get", "set", "delete", "enter", "exit", "await", "iter", "next", "reversed", "aiter", "anext"),
        *("len", "contains", "getitem", "setitem", "delitem", "bool", "int", "float", "index", "neg", "invert"),
        *("repr", "str", "bytes", "format", "fspath", "hash", "eq", "ne", "lt", "le", "gt", "ge"),
        *(prefix + name for name in _BINARY_OPERATORS for prefix in ("", "r", "i")),
    )
]
_READABLE_CONTAINERS = (list, tuple, deque, set, dict, defaultdict, OrderedDict)


class OffLimits:
    """A stand-in that ends a replay at its first use.

    On other threads and in a ``keep_writes`` block, it passes each use on to the original.
    """

    __slots__ = ("__weakref__", "_original", "_reach")
    _original: Any
    _reach: Callable[[Any], Any]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        if discards_effects():
            if name == "get" and type(self._original) in _READABLE_CONTAINERS and hasattr(self._original, name):
                return lambda key, default=None: self[key] if key in self else default  # type: ignore  # noqa: SIM401
            _refuse_use(self._original)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if discards_effects():
            _refuse_use(self._original)
        setattr(self._original, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__getattr__("__reduce_ex__")(protocol)


def stand_in_for(original: Any, reach: Callable[[Any], Any]) -> OffLimits:
    """Return a stand-in for an object. A replay may still read single items of a container, through ``reach``."""
    stand_in: OffLimits = _class_for(type(original))()  # type: ignore[arg-type]
    object.__setattr__(stand_in, "_original", original)
    object.__setattr__(stand_in, "_reach", reach)
    return stand_in


def is_stand_in(value: object) -> bool:
    return issubclass(type(value), OffLimits)


def is_off_limits(cls: Any) -> bool:
    """Return whether the instances of ``cls`` have state that the journal cannot save."""
    is_bound_by_torch = cls is getattr(torch, "ScriptObject", None)  # It wraps an extension's C++ class.
    if not has_known_state(cls) or is_bound_by_torch or issubclass(cls, (io.IOBase, queue.Queue)):
        return True
    # An iterator that is written in Python keeps its state in attributes, but a DataLoader's has workers too. The
    # look-up is static, since an ordinary one would run a descriptor, which may do anything.
    advance = inspect.getattr_static(cls, "__next__", None)
    return advance is not None and (cls.__module__.startswith("torch.") or not _is_written_in_python(advance))


def _is_written_in_python(method: object) -> bool:
    cls = type(method)
    return cls is FunctionType or isinstance(inspect.getattr_static(cls, "__get__", None), FunctionType)


@lru_cache(maxsize=1024)
def _class_for(cls: type) -> type:
    """Return a stand-in class with the special methods of ``cls``. Python does not ask ``__getattr__`` for those."""
    defined = {name for base in cls.__mro__[:-1] for name in vars(base)}
    methods = {name: _special_method(name) for name in _SPECIAL_METHODS if name in defined}
    return type(cls.__name__, (OffLimits,), {"__slots__": (), **methods})


def _special_method(name: str) -> Callable[..., Any]:
    def method(stand_in: OffLimits, /, *args: Any, **kwargs: Any) -> Any:
        original = stand_in._original
        if discards_effects():
            return _read(stand_in, name, *args)
        # Compiled code would not accept a stand-in as an argument.
        keywords = {key: _original_of(value) for key, value in kwargs.items()}
        result = getattr(type(original), name)(original, *map(_original_of, args), **keywords)
        return stand_in if result is original else result

    return method


def _read(stand_in: OffLimits, name: str, *args: Any) -> Any:
    """Give a replay a container's length or one of its items, and refuse any other use of the original."""
    original = stand_in._original
    if type(original) in _READABLE_CONTAINERS:
        if name in ("__len__", "__contains__"):
            return getattr(original, name)(*args)
        if name == "__getitem__" and (type(original) is not defaultdict or args[0] in original):
            return stand_in._reach(original[args[0]])
    return _refuse_use(original)


def _original_of(value: Any) -> Any:
    return value._original if is_stand_in(value) else value


def _refuse_use(original: object) -> NoReturn:
    refuse(f"uses a {type(original).__name__} object, which a replay could not put back")
