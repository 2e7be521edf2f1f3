"""Tells the losses that watched functions have returned from those that a loop has computed itself."""

from typing import Any

from .._replay.replay_values import loss_in

_WATCHED = "lightning_precision_guard.watched"
"""A key in the metadata of the autograd node of a watched function's loss."""
_NEAREST_NODES = 64
"""The most autograd nodes that are searched for watched losses.

A loop may scale and add up watched losses before backward, which takes only a few operations.
"""


def tag_as_watched(result: Any) -> None:
    """Tag the loss in what a watched function has returned, if there is one."""
    loss = loss_in(result)
    if loss is not None and loss.grad_fn is not None:
        node: Any = loss.grad_fn
        node.metadata[_WATCHED] = True


def is_watched(loss: Any) -> bool:
    """Return whether a watched function has returned this very loss."""
    return _is_tagged(getattr(loss, "grad_fn", None))


def is_made_of_watched_losses(loss: Any) -> bool:
    """Return whether every path from a loss to the weights leads through the loss of a watched function."""
    pending = [getattr(loss, "grad_fn", None)]
    for node in pending:
        is_weight = hasattr(node, "variable")
        if node is None or is_weight or len(pending) > _NEAREST_NODES:
            return False
        pending += [child for child, _ in node.next_functions if child is not None and not _is_tagged(child)]
    return True


def _is_tagged(node: Any) -> bool:
    return node is not None and _WATCHED in node.metadata
