"""Keeps a pin away from a graph that was built before it.

A checkpoint runs its forward pass again during backward, and raises unless that gives the same tensors.
"""

import torch

from .._utils.torch_private import current_node, next_sequence_number, sequence_number


class PinStart:
    """The moment at which some pins were put in force. By default no graph is older than that."""

    def __init__(self) -> None:
        self._first_node = 0

    @staticmethod
    def now() -> "PinStart":
        """Return a start in the middle of a run, at which a graph may still await its backward pass."""
        start = PinStart()
        start._first_node = next_sequence_number()
        return start

    def forget_older_graphs(self) -> None:
        """Treat all graphs alike again. Each thread numbers its own nodes, so the test must not outlast its need."""
        self._first_node = 0

    def is_after_running_graph(self) -> bool:
        """Return whether the caller is in the backward pass of a graph that was built before this moment."""
        if torch.compiler.is_compiling() or not self._first_node:
            return False
        node = current_node()
        return node is not None and sequence_number(node) < self._first_node
