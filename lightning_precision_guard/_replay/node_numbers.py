"""Keeps a replay from changing the order in which autograd sums the real step's gradients.

Autograd runs the ready node with the highest sequence number first, and each thread counts its own nodes. On an
accelerator, a step that differentiates twice has nodes of two threads in one graph: the caller's, and those that the
device's thread made in the first backward pass. So the difference between the two counts decides the order of the
sums, and thus their last bits. A replay advances only the caller's count, and torch has no way to set it back.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._utils.dispatcher import no_dispatch_modes
from .._utils.torch_private import next_sequence_number, plain_torch


def advance_device_threads(devices: Iterable[torch.device], first_number: int) -> None:
    """Advance each device's count by as much as this thread's has advanced since ``first_number``.

    A run may begin to differentiate twice at any later step, so this is needed whatever the replay did.
    """
    if next_sequence_number() == first_number or not torch.autograd.is_multithreading_enabled():
        return
    with plain_torch(), no_dispatch_modes(), torch.enable_grad():
        # Empty tensors need no memory and no kernel, and still send their nodes to the device's thread.
        leaves = [torch.empty(0, device=device, dtype=torch.float32, requires_grad=True) for device in devices]
        roots = [leaf.view(0) for leaf in leaves]
        count = next_sequence_number() - first_number
        for leaf, root in zip(leaves, roots, strict=True):
            root.register_hook(lambda gradient: _make_nodes(count))
            torch.autograd.grad(root, leaf, leaf.detach())


def _make_nodes(count: int) -> None:
    with torch.enable_grad():
        leaf = torch.empty(0, device="cpu", dtype=torch.float32, requires_grad=True)
        for _ in range(count):
            Tensor.clone(leaf)
