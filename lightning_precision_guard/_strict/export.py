"""Notices that a marked model is being exported, and warns once that the exported model loses its marks."""

from types import FrameType

import torch

from .._utils.errors import warn_from_user_line
from .._utils.force_eager import constant_while_tracing
from .._utils.frames import first_argument, live_frames, module_of
from .._utils.torch_private import is_tracing, keep_weights_as_attributes
from .._utils.user_code import current_place
from .._utils.wording import listed
from .find_marks import marks_in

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
_WARNED = "_precision_guard_warned_"
_MOST_NAMES = 12


def _exporter(frame: FrameType) -> str | None:
    """Return the name of the torch exporter whose code a frame runs, or None."""
    package, _, rest = module_of(frame).partition(".")
    subpackage = rest.partition(".")[0]
    return subpackage if package == "torch" and subpackage in _ARTIFACTS else None


def exporter_frames() -> list[FrameType]:
    """Return the frames of torch's exporters on this thread's stack, the innermost first."""
    return [frame for frame in live_frames() if _exporter(frame)]


def warn_of_lost_marks() -> bool:
    """Warn, once for each export, that the marks will be lost. Return whether an export is running."""
    frames = exporter_frames()
    if not frames:
        return False
    # Exporters call each other and trace more than once. A flag in the outermost frame lasts for exactly one export.
    entry = frames[-1]
    if _WARNED not in entry.f_locals:
        warn_from_user_line(_message(entry), start=entry)
        entry.f_locals[_WARNED] = True
    return True


def _message(entry: FrameType) -> str:
    """Return the warning for the export that was entered in this frame."""
    # No hook runs at the end of an export, so the warning comes at the first mark and has to search for the others.
    names = marks_in(first_argument(entry)) or [f"the code called at {current_place()}"]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more"]
    artifact, advice = _ARTIFACTS[_exporter(entry) or ""]
    return (
        f"PrecisionGuard: the {artifact} cannot keep the strict FP32 marks on {listed(names)}. "
        f"That code will use TF32 wherever the rest does. {advice}"
    )


@constant_while_tracing
def _precision_guard_export() -> bool:
    """Return whether dynamo is tracing for an export, and warn if so.

    Dynamo runs this function while it traces. torch's own ``is_exporting`` is missing or always true in older releases.
    """
    if not warn_of_lost_marks():
        return False
    model = first_argument(exporter_frames()[-1])
    if "forward" in getattr(model, "__dict__", ()):
        keep_weights_as_attributes()
    return True


def notice() -> bool:
    """Warn if an export is running, and return whether dynamo is tracing for one. Each mark calls this on entry."""
    if torch.compiler.is_dynamo_compiling():
        return _precision_guard_export()
    if torch.compiler.is_compiling() or is_tracing():
        warn_of_lost_marks()
    return False


def is_recording() -> bool:
    """Return whether ``torch.export`` is running the model without dynamo."""
    return torch.compiler.is_compiling() and bool(exporter_frames())
