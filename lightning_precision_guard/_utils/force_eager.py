"""Ways to keep dynamo from compiling code, without touching its compiled graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from .patching import SharedContext

_T = TypeVar("_T")

force_eager = SharedContext(lambda: partial(torch.compiler.set_stance("force_eager").__exit__, None, None, None))
"""A context in which compiled code runs eagerly, on all threads."""


@torch.compiler.disable
def outside_dynamo(function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    """Call a function eagerly from code that dynamo is tracing. Compiled code that it calls stays compiled."""
    return function(*args, **kwargs)
