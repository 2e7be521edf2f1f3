"""The operators and functions that only move, choose or make values, and so add no error in any type."""

import re
from functools import lru_cache

from .._strict.upcast import NO_ARITHMETIC

_EXACT = re.compile(
    r"relu|neg|abs|clone|cpu|cuda|pin_memory|copy|setitem|getitem|[hv]?stack|cat|concat(enate)?|where|masked_(fill|select)"
    r"|index(_select|_put|_copy)?|gather|take.*|flip|roll|repeat.*|tile|tril|triu|diag|clamp.*|clip|nan_to_num|sort|topk"
    r"|a?m(ax|in)(imum)?|median|unique|pad|constant_pad_nd|unsafe_view|(new_)?(zeros|ones|empty).*|zero|broadcast"
    r"|all_gather.*|to|type|type_as|half|bfloat16"
)


@lru_cache(maxsize=4096)
def is_exact(name: str) -> bool:
    """Return whether the operator or the function of this name keeps its values, given operands of one type."""
    return name in NO_ARITHMETIC or bool(_EXACT.fullmatch(name.strip("_")))
