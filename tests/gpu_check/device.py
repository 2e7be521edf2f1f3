"""Prints the CUDA device and the versions as JSON, or exits with the reason why there is no device to check."""

import json
import platform
import sys

import lightning
import torch

from tests.cuda_stand_in import is_active


def describe():
    if not torch.cuda.is_available():
        sys.exit(f"no CUDA device: torch {torch.__version__} in {sys.executable} finds none")
    name = torch.cuda.get_device_name()
    if not torch.version.hip and torch.cuda.get_device_capability() < (8, 0):
        sys.exit(f"the {name} has no TF32, which needs compute capability 8.0")
    torch.ones(1, device="cuda").sum().item()
    return {
        "name": name,
        # A build of torch for CPUs has no GPU, whatever has made it report one.
        "stand_in": is_active() or not (torch.version.cuda or torch.version.hip),
        "versions": {
            "Python": platform.python_version(),
            "torch": torch.__version__,
            "CUDA": torch.version.cuda,
            "cuDNN": torch.backends.cudnn.version() if torch.version.cuda else None,
            "Lightning": lightning.__version__,
        },
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
