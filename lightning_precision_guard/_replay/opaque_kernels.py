"""Tells which kernels may round in a way that no replay can see or undo."""

from typing import Any

from torch import Tensor

from .._utils.dispatcher import Arguments, Operator
from .._utils.torch_private import tree_leaves

# The kernels in these namespaces follow torch's flags, or compute nothing.
_TORCHS_OWN = frozenset(
    (
        *("aten", "prim", "prims", "profiler", "mkl", "mkldnn", "onednn", "quantized", "inductor", "fsdp", "symm_mem"),
        *("torchvision", "torchaudio"),
    )
)


def is_custom(operator: Operator) -> bool:
    namespace = operator.namespace
    return namespace not in _TORCHS_OWN and "c10d" not in namespace and namespace != "_dtensor"


def computes_floats(args: Arguments, result: Any) -> bool:
    """Return whether a call takes floating-point tensors, and gives or may write some."""
    return _has_floats(args) and (result is None or _has_floats(result))


def _has_floats(tree: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in tree_leaves(tree))
