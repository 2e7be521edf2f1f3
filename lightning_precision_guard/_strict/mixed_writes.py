"""Lets a float32 value be written into a 16-bit tensor, and the reverse, where torch insists on one type.

A cure can give float32 where there were 16 bits, also on a path through the code that no check has taken.
"""

from typing import Any

import torch
from torch import Tensor

from .._flags.autocast import HALF_DTYPES
from .._utils.dispatcher import Arguments, Keywords, adjust_arguments
from .._utils.patching import SharedContext

# These write to their first operand, and have a variant without the underscore that writes to a copy of it.
_WRITE_TO_FIRST = (
    "index_put_.default",
    "index_copy_.default",
    "index_add_.default",
    "index_reduce_.default",
    "scatter_.src",
    "scatter_add_.default",
    "scatter_reduce_.two",
    "masked_scatter_.default",
    "put_.default",
    "lerp_.Scalar",
    "lerp_.Tensor",
)
_PRODUCTS = ("addmm_.default", "addmv_.default", "addbmm_.default", "baddbmm_.default", "mm.out", "bmm.out")
_OPERATORS = (*_WRITE_TO_FIRST, *(name.replace("_.", ".") for name in _WRITE_TO_FIRST), *_PRODUCTS)


def _in_type_of_target(args: Arguments, kwargs: Keywords) -> Arguments:
    target: Any = kwargs.get("out") if "out" in kwargs else args[0]

    def matched(value: Any) -> Any:
        dtypes = {value.dtype, target.dtype} if isinstance(value, Tensor) else set()
        is_mixed = torch.float32 in dtypes and not dtypes.isdisjoint(HALF_DTYPES)
        return value.to(target.dtype) if is_mixed else value

    return tuple(map(matched, args))


mixed_writes = SharedContext(lambda: adjust_arguments(_OPERATORS, _in_type_of_target))
"""A context in which the values of such a write are cast to the type of its target, on all threads."""
