"""Makes a device as repeatable as torch can."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..quiet import without_trace


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Use deterministic algorithms inside a ``with`` block, and restore the settings afterwards."""
    cudnn = torch.backends.cudnn
    with without_trace(), ExitStack() as stack:
        stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        cudnn.deterministic, cudnn.benchmark = True, False
        configure_cublas()
        # With warn_only, fused attention keeps its nondeterministic backward.
        torch.use_deterministic_algorithms(True)
        try:
            torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)
        except RuntimeError as error:
            if "CUBLAS_WORKSPACE_CONFIG" not in str(error):
                raise
            torch.use_deterministic_algorithms(True, warn_only=True)  # The process had used cuBLAS before.
        yield


def configure_cublas() -> None:
    """Set the variable that deterministic matmuls need. Older versions of torch read it once, at the first matmul."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
