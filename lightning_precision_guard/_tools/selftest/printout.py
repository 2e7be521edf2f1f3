"""Prints the system and the selftest's results for a bug report, as a Markdown table or as JSON."""

import json
import math
import os
import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import lightning
import torch

from ... import __version__, precision_state
from .rows import Row
from .target import Target

_FORMAT_VERSION = 1
_STATUS_WIDTH = len("inconclusive")
_CUDA_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)


@dataclass(frozen=True)
class System:
    """Where the selftest ran. The fields are those of the JSON."""

    versions: dict[str, str | None]
    platform: str
    device: str
    device_name: str
    emulated: bool
    why_emulated: str | None
    precisions: list[str]
    environment: dict[str, str]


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


def heading(system: System, width: int) -> str:
    """Describe the system, and open a table whose first column has the given width."""
    versions = ", ".join(f"{name} {version or 'none'}" for name, version in system.versions.items())
    variables = ", ".join(f"{name}={value}" for name, value in system.environment.items())
    tf32 = f"from the emulator, since {system.why_emulated}; no timings" if system.emulated else "the device's own"
    lines = [
        "precision-guard selftest",
        "",
        f"- Versions: {versions}",
        f"- Device: {system.device} ({system.device_name}) on {system.platform}",
        f"- TF32: {tf32}",
        f"- Environment: {variables or 'no relevant variable is set'}",
        "",
        _cells("test", "result", "detail", width),
        _cells("-" * width, "-" * _STATUS_WIDTH, "------", width),
    ]
    return "\n".join(lines)


def line(row: Row, width: int) -> str:
    return _cells(row.name, "FAIL" if row.status == "fail" else row.status, row.detail.replace("|", "\\|"), width)


def closing(rows: Sequence[Row]) -> str:
    """List each warning once, and count the results."""
    first_seen: dict[str, str] = {}
    for row in rows:
        for text in row.warnings:
            first_seen.setdefault(text, row.name)
    lines = [f'- Warning, first in "{name}": {text}' for text, name in first_seen.items()]
    counts = Counter(row.status for row in rows)
    tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    verdict = f"{'FAILED' if counts['fail'] else 'No failure'}: {tally}, in {sum(row.seconds for row in rows):.0f} s."
    return "\n".join(["", *lines, "", verdict] if lines else ["", verdict])


def as_json(system: System, rows: Sequence[Row]) -> str:
    entries = [
        asdict(row) | {"figures": {name: x if math.isfinite(x) else None for name, x in row.figures.items()}}
        for row in rows
    ]
    failed = any(row.status == "fail" for row in rows)
    return json.dumps({"version": _FORMAT_VERSION, "failed": failed, **asdict(system), "rows": entries}, indent=2)


def _cells(name: str, status: str, detail: str, width: int) -> str:
    return f"| {name:{width}} | {status:{_STATUS_WIDTH}} | {detail} |"
