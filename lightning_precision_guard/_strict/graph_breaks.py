"""Keeps dynamo from compiling a strict region, as it would silently drop the region's writes to the flags."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])

NEEDS_GRAPH_BREAK = (
    "a strict_fp32 region needs a graph break. Compile without fullgraph=True, move the marked code out of the "
    "compiled function, or mark the whole stage with strict_stages"
)


def never_compiled(function: _F) -> _F:
    """Make dynamo break the graph at a function and run it eagerly. Under ``fullgraph=True``, its error says why."""
    disable: Callable[..., _F] = torch.compiler.disable
    if "reason" in inspect.signature(disable).parameters:
        return disable(function, reason=NEEDS_GRAPH_BREAK)
    # torch 2.6 shows no reason, only the function's name.
    function.__name__ = function.__qualname__ = NEEDS_GRAPH_BREAK
    return disable(function)
