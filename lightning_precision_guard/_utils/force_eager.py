"""Ways to keep dynamo from compiling code, without touching its compiled graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from .patching import SharedContext

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])


def _start_forcing_eager() -> Callable[[], object]:
    """Set dynamo's stance, which takes effect on construction, and return the function that restores it."""
    stance = torch.compiler.set_stance("force_eager")
    return partial(stance.__exit__, None, None, None)


force_eager = SharedContext(_start_forcing_eager)
"""A context in which compiled code runs eagerly, on all threads."""

# torch leaves both of these decorators without types.
eagerly: Callable[[_F], _F] = torch.compiler.disable
"""A decorator that keeps dynamo from compiling a function. Compiled code that it calls stays compiled."""
_assume_constant_result: Callable[[_F], _F] = torch.compiler.assume_constant_result


def constant_while_tracing(function: _F) -> _F:
    """Make dynamo call a function eagerly while it traces, and keep the result as a constant of the graph."""
    return _assume_constant_result(function)


@eagerly
def outside_dynamo(function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    """Call a function eagerly from code that dynamo is tracing. Compiled code that it calls stays compiled."""
    return function(*args, **kwargs)
