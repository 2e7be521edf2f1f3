"""Tracks which of torch's flags a GPU would follow for the operation that is running now.

Not every matmul follows the matmul flag. On a GPU, those of an RNN run inside cuDNN, and torch turns TF32 off for those
of some linear algebra. On a CPU they all look alike, so their origin is tracked here, forward and backward.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._flags import allows_tf32
from .._utils.dispatcher import Arguments, Keywords, Operator, call_composite, name_of, wrap_composites
from .._utils.frames import module_of, nearest_frame
from .._utils.patching import SharedContext
from .._utils.torch_private import current_node, tree_leaves

# The flag that the matmuls inside each composite operator follow. None means that they never use TF32.
COMPOSITES: dict[str, str | None] = {
    "aten::rnn_tanh": "rnn",
    "aten::rnn_relu": "rnn",
    "aten::gru": "rnn",
    "aten::lstm": "rnn",
    "aten::matrix_power": None,
    "aten::linalg_matrix_power": None,
}

GUARDED_DERIVATIVES = frozenset(
    f"{name}Backward0"
    for name in (
        *("Cholesky", "CholeskyInverse", "CholeskySolve", "LinalgCholeskyEx"),
        *("LinalgDet", "LinalgEig", "LinalgEigh", "LinalgSvd", "LinalgQr"),
        *("LinalgLu", "LinalgLuFactorEx", "LinalgLuSolve"),
        *("LinalgLstsq", "LinalgSolveEx", "LinalgSolveTriangular", "TriangularSolve"),
        *("LinalgPinv", "LinalgMatrixExp"),
    )
)

_RNN_PRODUCTS = frozenset(f"{name}Backward0" for name in ("Mm", "Addmm", "Bmm", "MkldnnRnnLayer"))
_IN_RNN = "lightning_precision_guard.in_rnn"


class _GoverningFlag(threading.local):
    """The flag that governs the matmuls of the operation that this thread is in."""

    flag: str | None = "matmul"


_governing = _GoverningFlag()


def matmul_allowed() -> bool:
    """Return whether a GPU would allow TF32 in the matmul that is running now."""
    flag = _governing.flag
    if flag == "matmul" and (node := current_node()) is not None:
        flag = _flag_of(node)
    return flag is not None and allowed(flag)


def allowed(flag: str) -> bool:
    """Return whether a GPU would allow TF32 in a "matmul", "conv" or "rnn" kernel now."""
    # Without cuDNN, convolutions and RNNs are made of matmuls.
    return allows_tf32(flag if flag == "matmul" or torch.backends.cudnn.enabled else "matmul")


@contextmanager
def following(flag: str | None) -> Iterator[None]:
    """Make this thread's matmuls follow ``flag`` inside the block, or never use TF32 if it is None."""
    outer = _governing.flag
    _governing.flag = flag
    try:
        yield
    finally:
        _governing.flag = outer


# The COMPOSITES are wrapped, as autograd decomposes them before any dispatch mode sees them.
tracking_origins = SharedContext(lambda: wrap_composites(dict.fromkeys(COMPOSITES, _run_composite)))


def _run_composite(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Run a composite operator under its flag, and tag the autograd nodes of an RNN."""
    flag = COMPOSITES[name_of(operator)]
    with following(flag):
        result = call_composite(operator, args, kwargs)
    if flag == "rnn":
        _mark_rnn(_nodes(result), stop=_nodes(args))
    return result


def _mark_rnn(start: set[Node], stop: set[Node]) -> None:
    """Tag the matmul nodes from ``start`` back to ``stop`` as an RNN's, so that their backward follows its flag."""
    pending = list(start - stop)
    seen = start | stop
    while pending:
        node: Any = pending.pop()
        if node.name() in _RNN_PRODUCTS:
            node.metadata[_IN_RNN] = True
            node.register_hook(_mark_double_backward)
        earlier = _earlier(node) - seen
        seen |= earlier
        pending += earlier


def _mark_double_backward(results: Iterable[Tensor | None], gradients: Iterable[Tensor | None]) -> None:
    """Tag the nodes that the backward of an RNN's matmul has made. This is a hook on that matmul's node."""
    if torch.is_grad_enabled():
        node = current_node()
        _mark_rnn(_nodes(results), stop=_nodes(gradients) | _earlier(node) | {node})


def _nodes(tree: object) -> set[Node]:
    return {node for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and (node := leaf.grad_fn) is not None}


def _earlier(node: Node) -> set[Node]:
    return {earlier for earlier, _ in node.next_functions if earlier is not None}


def _flag_of(node: Any) -> str | None:
    """Return the flag that the matmuls of an autograd node follow, or None if they never use TF32."""
    name = node.name()
    if name in GUARDED_DERIVATIVES and not _recomputing():
        return None
    if name in _RNN_PRODUCTS and _IN_RNN in node.metadata and not _recomputing():
        return "rnn"
    return "matmul"


def _recomputing() -> bool:
    """Return whether a checkpoint is repeating forward code, which it does in whichever node first needs a tensor."""
    frame = nearest_frame(lambda frame: module_of(frame) in ("torch.utils.checkpoint", "torch.autograd.graph"))
    return frame is not None and module_of(frame) == "torch.utils.checkpoint"
