"""Tells the user's own code from that of libraries, and finds the function that a piece of code belongs to."""

import gc
import os
import re
import sys
import sysconfig
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from importlib.util import find_spec
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from .frames import live_frames

Origin = Literal["user", "library", "torch", "python", "guard"]

GENERATED_FILE = "<precision guard>"
"""The file name of code that the guard writes."""

_GUARD = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(str(getattr(find_spec("torch"), "origin", "torch"))) + os.sep
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
# These packages only run the user's code, so their own functions and methods are never marked or blamed.
FRAMEWORKS = ("lightning", "pytorch_lightning", "lightning_fabric")
_PLUMBING_IN_LIBRARIES = (
    *(("torchmetrics", "metric.py"), ("torchao", "float8")),
    *(("deepspeed", "runtime"), ("deepspeed", "comm"), ("deepspeed", "utils")),
)
_OWN_MODELS = (
    os.path.join(_GUARD, "_tools", "demo", "demo_model.py"),
    os.path.join(_GUARD, "_tools", "selftest", "models.py"),
)
_SITE_FOLDER = re.compile(r"(?:^|[/\\])(?:site|dist)-packages[/\\]")
_MOST_OBJECTS = 200_000
_MOST_ITEMS = 10_000
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, bytearray, array)


class Function(NamedTuple):
    """Where a function is defined."""

    file: str
    name: str
    line: int

    @staticmethod
    def of(code: CodeType) -> "Function":
        return Function(code.co_filename, code.co_name, code.co_firstlineno)


@lru_cache(maxsize=4096)
def origin_of(file: str) -> Origin:
    """Return whose code a file holds. The models of the demo and the selftest count as the user's."""
    if file.startswith((_GUARD, GENERATED_FILE)):
        return "user" if file in _OWN_MODELS else "guard"
    if file.startswith(_TORCH):
        return "torch"
    if _path_from_package(file):
        return "library"
    return "python" if file.startswith(_PYTHON) else "user"


@lru_cache(maxsize=4096)
def _path_from_package(file: str) -> tuple[str, ...]:
    """Return the parts of a library's path from its top-level package on, or nothing for any other file.

    A framework is a library wherever it was imported from, such as a source checkout.
    """
    for package in (*FRAMEWORKS, "torchmetrics", "torchao"):
        init_file = getattr(sys.modules.get(package), "__file__", None)
        if not isinstance(init_file, str):
            continue
        folder = os.path.dirname(init_file) + os.sep
        if file.startswith(folder):
            return (package, *file.removeprefix(folder).split(os.sep))
    *outside, inside = _SITE_FOLDER.split(file)
    return tuple(re.split(r"[/\\]", inside)) if outside else ()


def origin_of_globals(scope: dict[str, Any]) -> Origin:
    """Return whose module has these globals. An extension module has no file, so its name decides."""
    if isinstance(file := scope.get("__file__"), str):
        return origin_of(file)
    package = str(scope.get("__name__")).partition(".")[0]
    if package == "torch":
        return "torch"
    return "python" if package in sys.stdlib_module_names else "user"


def origin_of_class(cls: type) -> Origin:
    """Return whose module defines a class."""
    name = cls.__module__ if isinstance(cls.__module__, str) else "builtins"  # Cython's function type has none.
    return origin_of_globals(getattr(sys.modules.get(name), "__dict__", {"__name__": name}))


def is_installed(file: str) -> bool:
    """Return whether a file belongs to torch or another library, so that the user cannot edit it."""
    return origin_of(file) in ("library", "torch")


def is_plumbing(file: str) -> bool:
    """Return whether a file belongs to torch, Python, the guard or a framework, whose lines are never blamed."""
    if origin_of(file) == "library":
        path = _path_from_package(file)
        return path[0] in FRAMEWORKS or path[:2] in _PLUMBING_IN_LIBRARIES
    return origin_of(file) != "user"


def has_own_method(owner: object, name: str) -> bool:
    """Return whether an object has a method that is not a framework's default."""
    code = getattr(getattr(owner, name, None), "__code__", None)
    return code is not None and not is_plumbing(code.co_filename)


def short_path(file: str) -> str:
    """Return a file's name for a message. A notebook's cell is named as its prompt is, as in "cell In[3]"."""
    return cell_of(file) or portable_path(file)


def cell_of(file: str) -> str | None:
    """Return the name of the notebook's cell that was compiled under this file name, or None if there is none."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    format_name = getattr(getattr(shell, "compile", None), "format_code_name", None)  # IPython 7 has none.
    label = format_name(file) if format_name else None
    return f"cell {label[1]}" if label else None


def portable_path(file: str) -> str:
    """Shorten a library's path to start at its package, and any other to its name. A second call changes nothing."""
    if is_installed(file):
        return os.sep.join(_path_from_package(file)) or file
    return os.path.basename(file) if os.path.isabs(file) or file.startswith(".") else file


def place_among(lines: Iterable[tuple[FrameType, int]]) -> str | None:
    """Return the first of the user's lines as "file:line", or else the first of a library's, or None."""
    places = [(frame.f_code.co_filename, line) for frame, line in lines]
    for wanted in ("user", "library"):
        for file, line in places:
            if origin_of(file) == wanted:
                return f"{short_path(file)}:{line}"
    return None


def current_place() -> str | None:
    """Return the nearest of the user's lines on the stack as "file:line", or else a library's, or None."""
    return place_among((frame, frame.f_lineno) for frame in live_frames())


def find_functions(roots: Iterable[object], wanted: Callable[[FunctionType], bool]) -> Iterator[FunctionType]:
    """Yield the ``wanted`` functions that can be reached by references from ``roots``, the nearest first.

    The search is needed because a frame knows only its code, and a local function has no importable name. A decorator's
    wrapper is left out: its code serves many functions, and the wrapped one is found by itself.
    """
    pending = list(roots)
    seen = set(map(id, pending))
    for value in pending:
        parts = referents_of(value, _MOST_ITEMS) if len(pending) < _MOST_OBJECTS else []
        if type(value) is FunctionType:
            if wanted(value) and value.__code__.co_name == value.__name__:
                yield value
            if origin_of_globals(value.__globals__) != "user":
                parts = [value.__closure__, vars(value)]
        elif issubclass(type(value), ModuleType):
            parts = [vars(value)] if origin_of_globals(vars(value)) == "user" else []
        elif _is_guards_own(value):
            parts = [getattr(value, "__wrapped__", None)]
        if len(parts) <= _MOST_ITEMS and len(pending) < _MOST_OBJECTS:
            new = {id(part): part for part in parts if gc.is_tracked(part) and id(part) not in seen}
            seen.update(new)
            pending += new.values()


def referents_of(value: object, most_items: int) -> list[Any]:
    """Return the objects that ``value`` refers to, or none if it is a container of over ``most_items``."""
    return [] if length_of(value) > most_items else gc.get_referents(value)


def length_of(value: object) -> int:
    """Return a built-in container's length without running a subclass's code, and 0 for any other object."""
    cls = type(value)
    base: Any
    for base in _CONTAINERS:
        if issubclass(cls, base):
            return int(base.__len__(value))
    return 0


def _is_guards_own(value: Any) -> bool:
    """Return whether a value is one of this package's classes, or an instance of one."""
    is_class = issubclass(type(value), type)
    return origin_of_class(value if is_class else type(value)) == "guard"
