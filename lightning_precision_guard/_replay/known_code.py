"""Lists the compiled code that a replay may run. A replay cannot see what such code writes, so all else is refused."""

import builtins
import enum
import io
import types
from collections import OrderedDict
from functools import lru_cache
from typing import Any

import torch

# The instances of these modules' classes never change, or the journal saves them. Iterators are the exception.
_MODULES_WITH_KNOWN_STATE = frozenset(
    (
        *("abc", "array", "ast", "collections", "contextvars", "datetime", "decimal", "functools", "grp", "operator"),
        *("os", "pwd", "random", "re", "resource", "struct", "sys", "thread", "time", "types", "typing", "weakref"),
        *("zoneinfo", "pybind11_builtins", "torch", "triton", "optree", "numpy", "ml_dtypes"),
    )
)
# These modules' functions change only their arguments, and the objects that they return.
_PURE_MODULES = _MODULES_WITH_KNOWN_STATE | {
    *("binascii", "bisect", "blake2", "builtins", "bz2", "cmath", "codecs", "csv", "gc", "hashlib", "heapq", "imp"),
    *("io", "itertools", "json", "locale", "lzma", "marshal", "math", "md5", "opcode", "pickle", "sha1", "sha2"),
    *("sha256", "sha3", "sha512", "sre", "stat", "statistics", "string", "tokenize", "unicodedata", "uuid"),
    *("warnings", "zlib"),
}
_PURE_SUBMODULES = ("scipy.optimize._lsap", "scipy.spatial._distance_", "scipy.special.", "markupsafe.")
_QUERIES_OF_THE_SYSTEM = frozenset(
    (
        *("access", "cpu_count", "fspath", "fstat", "get_terminal_size", "getcwd", "getpid", "getppid", "getuid"),
        *("isatty", "listdir", "lstat", "readlink", "scandir", "sched_getaffinity", "stat", "times", "uname"),
        *("urandom", "is_dir", "is_file", "is_symlink", "__exit__", "_path_normpath", "_path_splitroot_ex"),
    )
)
_QUERIES = {"posix": _QUERIES_OF_THE_SYSTEM, "nt": _QUERIES_OF_THE_SYSTEM, "asyncio": {"current_task"}}

_VIEWS = [
    view
    for table in (dict[int, int](), OrderedDict[int, int]())
    for view in (table.keys(), table.values(), table.items())
]
_INTERPRETERS_CLASSES = frozenset(
    (
        *(value for module in (builtins, types) for value in vars(module).values() if isinstance(value, type)),
        *map(type, _VIEWS),
    )
)
_DESCRIPTORS_OF_C = (
    *(types.WrapperDescriptorType, types.MethodDescriptorType),
    *(types.ClassMethodDescriptorType, types.GetSetDescriptorType),
)
_HEAP_TYPE_FLAG = 1 << 9


@lru_cache(maxsize=4096)
def has_known_state(cls: type) -> bool:
    """Return whether the journal can save all that may change in an instance of ``cls``."""
    if issubclass(cls, (memoryview, types.CoroutineType, types.AsyncGeneratorType)):
        return False
    return all(
        _is_pythons_or_torchs(base) or _package_of(base.__module__) in _MODULES_WITH_KNOWN_STATE
        for base in _compiled_bases(cls)
    )


@lru_cache(maxsize=4096)
def is_known_class(cls: type) -> bool:
    """Return whether a replay may make instances of ``cls``, and call their methods."""
    if issubclass(cls, (BaseException, enum.Enum)):
        return True
    if issubclass(cls, io.FileIO):  # Its constructor may create a file.
        return False
    return all(
        _is_pythons_or_torchs(base) or (base.__module__ != "builtins" and is_pure_module(base.__module__))
        for base in _compiled_bases(cls)
    )


@lru_cache(maxsize=4096)
def is_pure_module(name: str) -> bool:
    """Return whether a replay may call the compiled functions of the module with this name."""
    return _package_of(name) in _PURE_MODULES or f"{name}.".startswith(_PURE_SUBMODULES)


def is_cython_function(cls: type) -> bool:
    """Return whether this is a class of Cython's functions. Each version of Cython makes its own."""
    return cls.__name__ in ("cython_function_or_method", "fused_cython_function")


def is_known_function(function: Any) -> bool:
    """Return whether a replay may call a built-in function or method."""
    owner = function.__self__
    module = function.__module__ or (owner.__name__ if isinstance(owner, types.ModuleType) else None)
    if module is None:
        cls: Any = type(owner)
        return is_known_class(cls) or _is_query(cls.__module__, function.__name__)
    return is_pure_module(module) or _is_query(module, function.__name__) or is_tensor_kernel(function)


def _is_query(module: str, name: str) -> bool:
    return name in _QUERIES.get(_package_of(module), ())


def is_tensor_kernel(function: Any) -> bool:
    """Return whether a function of a torch extension takes tensors, by the signature that pybind11 gives it.

    Such a kernel, as flash attention's, has to bear being run twice, since activation checkpointing does that too.
    """
    signature = str(function.__doc__).partition("\n")[0]
    return ": torch.Tensor" in signature or ": at::Tensor" in signature


def _package_of(module: object) -> str:
    """Return a module's top-level name. The standard library's ``_json`` and the like count as their public modules."""
    return str(module).partition(".")[0].removeprefix("_")


def _is_pythons_or_torchs(cls: type) -> bool:
    """Return whether a class that names "builtins" as its module is the interpreter's, or an autograd node's.

    An extension's class has that module too, unless its author gave it another.
    """
    if cls.__module__ != "builtins":
        return False
    is_iterator = cls.__name__.endswith("iterator") and not cls.__flags__ & _HEAP_TYPE_FLAG
    is_interpreters = cls in _INTERPRETERS_CLASSES or is_iterator or cls.__name__ == "PyCapsule"
    return is_interpreters or issubclass(cls, torch.autograd.graph.Node)


def _compiled_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if _is_compiled(base)]


@lru_cache(maxsize=4096)
def _is_compiled(cls: type) -> bool:
    """Return whether compiled code defines a class. No flag tells that of a heap type, but its members do."""
    if not cls.__flags__ & _HEAP_TYPE_FLAG:
        return True
    for name, member in list(vars(cls).items()):
        if type(member) in _DESCRIPTORS_OF_C and member.__objclass__ is cls and name not in ("__dict__", "__weakref__"):
            return True
        if type(member) is types.BuiltinFunctionType and member.__self__ is cls:
            return True
        if type(member).__name__ == "instancemethod":  # pybind11 wraps each method in one.
            return True
    return False
