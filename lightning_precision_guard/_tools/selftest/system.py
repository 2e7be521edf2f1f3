"""The versions, device and variables that a bug report needs."""

import os
import platform

import lightning
import torch

from ... import __version__, precision_state
from .records import System
from .target import Target

_CUDA_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)


def describe(target: Target) -> System:
    variables = {name: os.environ[name] for name in _CUDA_VARIABLES if name in os.environ}
    return System(
        versions={
            "lightning-precision-guard": __version__,
            "Python": platform.python_version(),
            "torch": f"{torch.__version__}",
            "CUDA": torch.version.cuda,
            "cuDNN": _cudnn_version(),
            "Lightning": lightning.__version__,
        },
        platform=f"{platform.system()} {platform.machine()}",
        device=str(target.device),
        device_name=target.name,
        emulated=target.emulated,
        why_emulated=target.why_emulated,
        precisions=list(target.precisions),
        environment=precision_state("cpu").environment | variables,
    )


def _cudnn_version() -> str | None:
    try:
        version = torch.backends.cudnn.version()
    except RuntimeError:  # The library that was loaded is not the one that torch was built for.
        return "incompatible"
    return None if version is None else str(version)
