"""Reads a Triton kernel's launch from its frame. Triton's launcher is written in C, and bypasses the dispatcher."""

import ast
import inspect
import textwrap
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any

from torch import Tensor

from .._utils.containers import is_tensor, leaves
from .layouts import attributes_of, is_of_triton

_MOST_DEPTH = 4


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


def tf32_kernel_in(frame: FrameType) -> str | None:
    """Return the name of the kernel that a function of Triton's launches, if that kernel may use TF32."""
    kernel = _function_of(frame.f_locals.get("self"))
    return kernel.__name__ if kernel is not None and _may_use_tf32(kernel) else None


def _function_of(kernel: Any) -> FunctionType | None:
    """Return the Python function under ``triton.jit`` and the decorators around it."""
    if not is_of_triton(type(kernel)):
        return None
    for _ in range(_MOST_DEPTH):
        kernel = attributes_of(kernel).get("fn")
        if type(kernel) is FunctionType:
            return kernel
    return None


@lru_cache(maxsize=1024)
def _may_use_tf32(kernel: FunctionType) -> bool:
    """Return whether a kernel, or a function that it calls, has a ``tl.dot`` that does not rule TF32 out."""
    functions = [kernel]
    for function in functions:
        if "dot" in function.__code__.co_names and not _has_only_exact_dots(function):
            return True
        for callee in _callees(function):
            if callee not in functions:
                functions.append(callee)
    return False


def _callees(function: FunctionType) -> list[FunctionType]:
    names = function.__code__.co_names
    values = [function.__globals__.get(name) for name in names]
    values += [vars(module).get(name) for module in values if inspect.ismodule(module) for name in names]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    return [callee for callee in map(_function_of, values) if callee is not None]


def _has_only_exact_dots(function: FunctionType) -> bool:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return False
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    dots = [call for call in calls if ast.unparse(call.func).rpartition(".")[2] == "dot"]
    exact = {"input_precision='ieee'", "allow_tf32=False"}
    return all(exact.intersection(map(ast.unparse, dot.keywords)) for dot in dots)
