"""Finds the objects that a call is likely to use, without making it."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .containers import leaves

_MOST_ITEMS = 64


def objects_near(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the function, its object, the items of its arguments, and the variables and globals that it names."""
    inner = function.func if isinstance(function, partial) else function
    nearby = [inner, getattr(inner, "__self__", None), *(leaf for _, leaf in leaves((args, kwargs)))]
    with suppress(TypeError, ValueError):  # It is no Python function, or has a variable without a value.
        closure = inspect.getclosurevars(inner)
        nearby += [leaf for _, leaf in leaves([*closure.nonlocals.values(), *closure.globals.values()], _is_large)]
    return nearby


def _is_large(container: Any) -> bool:
    """Return whether a container may be a data set, which is not worth a walk."""
    return hasattr(type(container), "__len__") and len(container) > _MOST_ITEMS
