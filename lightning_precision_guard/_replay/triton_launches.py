"""Reads a Triton kernel's launch from its frame. Triton's launcher is written in C, and bypasses the dispatcher."""

import ast
import copy
import inspect
import os
import textwrap
from contextlib import ExitStack
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any, Literal, NamedTuple
from unittest import mock

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._utils.containers import is_tensor, leaves
from .._utils.patching import patch
from .layouts import attributes_of, is_of_triton

_MOST_DEPTH = 4
_CACHES = ("device_caches", "cache")  # Of compiled kernels, and of the autotuner's choices.
_Precision = Literal["ieee", "default", "other"]
_strict_caches = WeakIdKeyDictionary()


def tensor_arguments(frame: FrameType) -> list[Tensor]:
    """Return the tensors among the arguments of one of Triton's functions. A kernel may write to any of them."""
    arguments = list(frame.f_locals.values())
    # Other containers stay closed, as reading one may run the user's code.
    found = leaves(arguments, is_leaf=lambda value: not isinstance(value, (tuple, list, dict)))
    unwrapped = (_unwrapped(leaf) for _, leaf in found)
    return [value for value in unwrapped if is_tensor(value)]


def _unwrapped(value: object) -> object:
    """Return what one of Triton's wrappers holds. It wraps a tensor in a descriptor, or to read it as another type."""
    for _ in range(_MOST_DEPTH):
        if is_tensor(value) or not is_of_triton(type(value)):
            break
        value = attributes_of(value).get("base")
    return value


class Tf32Kernel(NamedTuple):
    """A kernel with a ``tl.dot`` that may use TF32, whatever torch's flags say."""

    name: str
    wrappers: list[Any]
    """Triton's objects around the function, the outermost first."""
    has_switch: bool
    """Whether Triton's default for float32 decides all of its dots, and it can be compiled a second time."""

    def make_strict(self, undo: ExitStack) -> None:
        """Have the kernel compiled without TF32 until ``undo`` closes.

        Triton's caches in memory do not tell the two apart. So it gets other caches, and training keeps its own code.
        """
        undo.enter_context(mock.patch.dict(os.environ, TRITON_F32_DEFAULT="ieee"))
        for wrapper in self.wrappers:
            attributes = attributes_of(wrapper)
            for name in filter(attributes.__contains__, _CACHES):
                empty = copy.copy(attributes[name])
                empty.clear()
                patch(undo, wrapper, name, _strict_caches.setdefault(wrapper, {}).setdefault(name, empty))


def tf32_kernel_in(frame: FrameType) -> Tf32Kernel | None:
    """Return the kernel that a function of Triton's launches, if that kernel may use TF32."""
    wrappers = _wrappers_of(frame.f_locals.get("self"))
    function = _function_of(frame.f_locals.get("self"))
    precisions = _precisions_of_dots(function) - {"ieee"} if function else set()
    if function is None or not precisions:
        return None
    has_switch = precisions == {"default"} and "device_caches" in attributes_of(wrappers[-1])
    return Tf32Kernel(function.__name__, wrappers, has_switch)


def _wrappers_of(kernel: Any) -> list[Any]:
    """Return ``triton.jit``'s object and the decorators around it, the outermost first."""
    wrappers: list[Any] = []
    while is_of_triton(type(kernel)) and len(wrappers) < _MOST_DEPTH:
        wrappers.append(kernel)
        kernel = attributes_of(kernel).get("fn")
    return wrappers


def _function_of(kernel: Any) -> FunctionType | None:
    """Return the Python function under ``triton.jit`` and the decorators around it."""
    wrappers = _wrappers_of(kernel)
    function = attributes_of(wrappers[-1]).get("fn") if wrappers else None
    return function if type(function) is FunctionType else None


@lru_cache(maxsize=1024)
def _precisions_of_dots(kernel: FunctionType) -> frozenset[_Precision]:
    """Return the precision that each ``tl.dot`` asks for, in a kernel and in the functions that it calls."""
    functions = [kernel]
    for function in functions:
        functions += [callee for callee in dict.fromkeys(_callees(function)) if callee not in functions]
    return frozenset(precision for function in functions for precision in _own_precisions(function))


def _callees(function: FunctionType) -> list[FunctionType]:
    names = function.__code__.co_names
    values = [function.__globals__.get(name) for name in names]
    values += [vars(module).get(name) for module in values if inspect.ismodule(module) for name in names]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    return [callee for callee in map(_function_of, values) if callee is not None]


def _own_precisions(function: FunctionType) -> list[_Precision]:
    if "dot" not in function.__code__.co_names:
        return []
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return ["other"]
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [_precision_of(call) for call in calls if ast.unparse(call.func).rpartition(".")[2] == "dot"]


def _precision_of(dot: ast.Call) -> _Precision:
    if {"input_precision='ieee'", "allow_tf32=False"}.intersection(map(ast.unparse, dot.keywords)):
        return "ieee"
    has_own_precision = len(dot.args) > 3 or any(keyword.arg == "input_precision" for keyword in dot.keywords)
    return "other" if has_own_precision else "default"
