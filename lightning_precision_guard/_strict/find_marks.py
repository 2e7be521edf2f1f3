"""Names the marks that a model's code leads to, without running it."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from .._utils.torch_private import is_script_entry
from .._utils.user_code import is_plumbing
from . import mark_registry
from .code_swaps import codes_in, original_code
from .module_names import plain_name

_COMPUTES_IN_TORCH = ("torch.nn.modules.", "torch.nn.functional", "torch.functional")


def marks_in(root: object) -> list[str]:
    """Return the names of a model's marked submodules, and of the marks in any code that a ``forward`` refers to."""
    found: list[str] = []
    pending: list[tuple[Any, Any]] = [(root, None)]
    seen: dict[tuple[int, type], object] = {}
    for value, owner in pending:
        key = (id(value), type(owner))
        if key in seen:
            continue
        seen[key] = value
        if issubclass(type(value), nn.Module):
            if value is root or not isinstance(owner, nn.Module):
                found += _marked_modules(value)
                pending += [(method, module) for module in value.modules() for method in _entries(module)]
        elif type(value) is MethodType:
            pending.append((value.__func__, value.__self__))
        elif type(value) in (staticmethod, classmethod, partial, property):
            pending += [(getattr(value, name, None), owner) for name in ("__func__", "func", "fget")]
        elif type(value) is FunctionType:
            used = list(_used_by(value, owner))
            names_it = _may_compute(value) and "strict_fp32" in _names_in(value)  # It may be imported in the function.
            has_block = names_it or any(_is_strict_fp32(item) for item, _ in used)
            found += _marks_on(value, has_block)
            pending += [(vars(value).get("__wrapped__"), owner), *used]
        elif type(value) in (list, tuple, dict):
            items = value.values() if type(value) is dict else value
            pending += [(item, None) for item in items if callable(item)]
        elif issubclass(type(value), type):  # A custom autograd function, or a module that is made on the spot.
            pending.append((inspect.getattr_static(value, "forward", None), value))
        elif callable(value):
            pending.append((inspect.getattr_static(value, "__call__", None), value))
    return list(dict.fromkeys(found))


def _marked_modules(root: nn.Module) -> Iterator[str]:
    """Yield the names of the outermost marked modules."""
    marked_prefixes: tuple[str, ...] = ()
    for path, module in root.named_modules():
        if _is_marked_module(module) and not path.startswith(marked_prefixes):
            marked_prefixes += (f"{path}." if path else "",)
            yield plain_name(path) or type(module).__name__


def _is_marked_module(module: nn.Module) -> bool:
    forward: Any = vars(module).get("forward")
    # `isinstance` would ask the wrapper for its `__class__`, which is false during an export.
    return issubclass(type(forward), mark_registry.MarkCounts) and forward.strength is not None


def _is_strict_fp32(value: object) -> bool:
    """Return whether a value is ``strict_fp32``, which the user may have imported under another name."""
    return type(value) is FunctionType and value.__qualname__ == "strict_fp32"


def _entries(module: nn.Module) -> list[object]:
    """Return a module's ``forward``, from its class and its instance, and its ``@torch.jit.export`` methods."""
    exported = [method for cls in type(module).__mro__ for method in vars(cls).values() if is_script_entry(method)]
    return [inspect.getattr_static(type(module), "forward"), vars(module).get("forward"), *exported]


def _marks_on(function: FunctionType, has_block: bool) -> Iterator[str]:
    """Yield a name for each mark on a function: on the whole of it, on a block in it, and on each pinned line."""
    name = function.__qualname__.rpartition("<locals>.")[2].replace("_VariableFunctionsClass", "torch")
    counts = mark_registry.on_function(function)
    if mark_registry.is_marked(function) or counts.strength is not None:
        yield name
    if has_block:
        yield f"a block in {name}"
    for line in sorted({mark.place[0] for mark in counts.statement_marks if mark.place}):
        yield f"line {line} of {name}"


def _names_in(function: FunctionType) -> list[str]:
    """Return the global and attribute names in a function's code."""
    return list(dict.fromkeys(name for code in codes_in(original_code(function)) for name in code.co_names))


def _may_compute(function: FunctionType) -> bool:
    """Return whether to search a function for marks: any but a framework's, and torch's layers and ops too."""
    file = original_code(function).co_filename
    return not is_plumbing(file) or str(function.__module__).startswith(_COMPUTES_IN_TORCH)


def _used_by(function: FunctionType, owner: object) -> Iterator[tuple[object, object]]:
    """Yield each value that a name in the function may refer to, with the object that has it as an attribute."""
    if not _may_compute(function):
        return
    names = _names_in(function)
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            values.append(cell.cell_contents)
    yield from ((value, None) for value in values)
    holders = [owner, *values]
    seen = set(map(id, holders))
    for holder in holders:
        children = vars(holder)["_modules"] if issubclass(type(holder), nn.Module) else {}
        # The classes are searched too, as a method may be hidden by a mark on the instance, or reached by `super()`.
        for scope in (*map(vars, type(holder).__mro__), children, _attributes(holder)):
            for value in (scope[name] for name in names if name in scope):
                yield value, holder
                if id(value) not in seen:
                    seen.add(id(value))
                    holders.append(value)


def _attributes(value: object) -> Any:
    """Return the attributes of an instance that can be read without running any of its code."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
