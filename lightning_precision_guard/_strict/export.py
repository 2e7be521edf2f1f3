"""Notices that a marked model is being exported, and warns once that the exported model loses its marks."""

import sys
import warnings
from collections.abc import Iterator
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch

from .._utils.errors import PrecisionGuardWarning
from .._utils.torch_private import is_tracing, keep_weights_as_attributes
from .._utils.user_code import is_plumbing, place_among
from .._utils.wording import listed

_IN_TORCH = (
    "Run it outside autocast and under `with precision_policy('fp32'):`, or with torch.backends.cuda.matmul.allow_tf32 "
    "and torch.backends.cudnn.allow_tf32 set to False."
)
_IN_ONNX = (
    "Give ONNX Runtime's CUDA provider the option use_tf32=0. For TensorRT, pass --noTF32 to trtexec or clear "
    "BuilderFlag.TF32, and leave FP16 and BF16 off."
)
_ARTIFACTS = {
    "onnx": ("ONNX model", _IN_ONNX),
    "jit": ("TorchScript model", _IN_TORCH),
    "export": ("exported program", _IN_TORCH),
    "_export": ("exported program", _IN_TORCH),
}
_TOLD = "_precision_guard_told_"
_MOST_NAMES = 12


def _exporter(frame: FrameType) -> str | None:
    """Return the name of the torch exporter whose code a frame runs, or None."""
    parts = str(frame.f_globals.get("__name__")).split(".")
    return parts[1] if parts[0] == "torch" and parts[1:] and parts[1] in _ARTIFACTS else None


def exporter_frames() -> Iterator[FrameType]:
    """Return the frames of torch's exporters on this thread's stack, the innermost first."""
    return (frame for frame, _ in walk_stack(sys._getframe()) if _exporter(frame))


def first_argument(frame: FrameType) -> Any:
    return next((frame.f_locals.get(name) for name in frame.f_code.co_varnames), None)


def tell() -> bool:
    """Warn, once for each export, that the marks will be lost. Return whether an export is running."""
    frames = list(exporter_frames())
    # Exporters call each other and trace more than once. A flag in the outermost frame lasts for exactly one export.
    if frames and _TOLD not in (entry := frames[-1]).f_locals:
        caller = next((frame for frame, _ in walk_stack(entry) if not is_plumbing(frame.f_code.co_filename)), entry)
        # No registry is passed, or Python would hide the warning for a second export from the same line.
        place = caller.f_code.co_filename, caller.f_lineno, caller.f_globals.get("__name__", "")
        warnings.warn_explicit(_message(entry), PrecisionGuardWarning, *place)
        entry.f_locals[_TOLD] = True
    return bool(frames)


def _message(entry: FrameType) -> str:
    from .find_marks import marks_in

    # No hook runs at the end of an export, so the warning comes at the first mark and has to search for the others.
    names = marks_in(first_argument(entry)) or [f"the code called at {place_among(walk_stack(sys._getframe()))}"]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more"]
    artifact, advice = _ARTIFACTS[_exporter(entry) or ""]
    return (
        f"PrecisionGuard: the {artifact} cannot keep the strict FP32 marks on {listed(names)}. "
        f"That code will use TF32 wherever the rest does. {advice}"
    )


@torch.compiler.assume_constant_result
def _precision_guard_export() -> bool:
    """Return whether dynamo is tracing for an export, and warn if so.

    Dynamo runs this function while it traces. torch's own ``is_exporting`` is missing or always true in older releases.
    """
    if not tell():
        return False
    if "forward" in getattr(first_argument(list(exporter_frames())[-1]), "__dict__", ()):
        keep_weights_as_attributes()
    return True


def notice() -> bool:
    """Warn if an export is running, and return whether dynamo is tracing for one. Each mark calls this on entry."""
    if torch.compiler.is_dynamo_compiling():
        return _precision_guard_export()
    if torch.compiler.is_compiling() or is_tracing():
        tell()
    return False


def is_recording() -> bool:
    """Return whether ``torch.export`` is running the model without dynamo."""
    return torch.compiler.is_compiling() and any(exporter_frames())
