"""The file that holds a failing step: its batch, its weights and its random state."""

import io
import os
from typing import Any

import numpy as np
import torch

from .._policy import Policy
from .._replay.rng import RandomState
from .._replay.step import Step
from .._utils.io import read_bytes, write_atomically
from .._utils.torch_private import tree_map_only

_FORMAT = "lightning-precision-guard failure"
_VERSION = 1


def save_failure(step: Step, policy: Policy, path: str) -> None:
    """Write a step to a failure file, with the flags that it ran under."""
    rng = RandomState.capture(step.device)
    # The tensors are copied, since a view would bring along the whole data set that it was cut from.
    args, kwargs = tree_map_only(
        torch.Tensor, lambda t: t.detach().to("cpu", copy=True), (step.call.args, step.call.kwargs)
    )
    contents = {
        "format": _FORMAT,
        "version": _VERSION,
        "stage": step.position.stage,
        "step": step.position.number,
        "policy": {"matmul": policy.matmul, "conv": policy.conv},
        "half": step.precision.half,
        "line_search": step.precision.line_search,
        "args": args,
        "kwargs": kwargs,
        "weights": [module.state_dict() for module in step.modules],
        "training": [[part.training for part in module.modules()] for module in step.modules],
        "rng": {
            "python": rng.python,
            "numpy": [item.tolist() if isinstance(item, np.ndarray) else item for item in rng.numpy],
            "cpu": rng.cpu,
            "accelerator": rng.accelerators.get(step.device),
        },
    }
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    write_atomically(path, buffer.getvalue())


def load_failure(path: str | os.PathLike[str], weights_only: bool) -> dict[str, Any]:
    """Return the contents of a failure file. Raises ValueError for a damaged, foreign or newer one."""
    with io.BytesIO(read_bytes(path)) as file:
        try:
            contents = torch.load(file, map_location="cpu", weights_only=weights_only)
        except Exception as error:
            message = f"{os.fspath(path)} is damaged, or cannot be loaded safely."
            if weights_only:
                message += " If its batch holds your own classes and you trust it, pass weights_only=False."
            raise ValueError(message) from error
    if not isinstance(contents, dict) or contents.get("format") != _FORMAT:
        raise ValueError(f"{os.fspath(path)} is not a file that save_failure=True wrote.")
    if contents.get("version") != _VERSION:
        raise ValueError(
            f"{os.fspath(path)} has format version {contents.get('version')!r}, and this release reads version "
            f"{_VERSION}. Upgrade lightning-precision-guard."
        )
    return contents


def random_state_in(contents: dict[str, Any], device: torch.device) -> RandomState:
    """Return the random streams in a failure file's contents, with the accelerator's assigned to ``device``."""
    rng = contents["rng"]
    accelerators = {device: rng["accelerator"]} if rng["accelerator"] is not None and device.type != "cpu" else {}
    return RandomState(rng["python"], tuple(rng["numpy"]), rng["cpu"], accelerators)
