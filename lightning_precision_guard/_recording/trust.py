"""Decides whether a recording stands for the real step. It does only if it gives the real step's result."""

import torch
from torch import Tensor

from .._replay.replayer import Replayer, ReplayHooks
from .._replay.variants import AS_IT_RAN, STRICT, Variant
from .._utils.errors import UnsafeToReplay
from .cudnn_dropout import has_hidden_dropout
from .entries import Slot
from .playback import Playback

# Equal runs may differ by a few roundings, as with atomic adds, or with a compiled module that a replay runs eagerly.
_ROUNDING = 2e-3
_HALF_ROUNDING = 2e-2
_SHARE_OF_ERROR = 0.5


def verify(playback: Playback, replayer: Replayer) -> None:
    """Raise :class:`UnsafeToReplay` unless the latest replay, or an exact one, gives what the real step did.

    A step that magnifies rounding also magnifies the difference between two equal runs. So a replay may be further
    off, as long as it is much nearer to the real result than FP32 is.
    """
    _refuse_if_blind(playback)
    if replayer.ranks.any("hidden dropout", has_hidden_dropout(replayer.step.modules)):
        return
    real = playback.real_values
    rounding = _HALF_ROUNDING if replayer.half else _ROUNDING
    if not replayer.ranks.any("recording differs", _differing(playback.played_values, real, rounding)):
        return
    # To be comparable with FP32, the replay as trained may have drawn other random numbers than the real step.
    played = _forward_values(playback, replayer, AS_IT_RAN)
    differing = _differing(played, real, rounding)
    if not replayer.ranks.any("recording still differs", differing):
        return
    exact = _forward_values(playback, replayer, STRICT)
    for slot in differing:
        if not _distance(played[slot], real[slot]) <= _SHARE_OF_ERROR * _distance(exact[slot], real[slot]):
            raise UnsafeToReplay(
                "the recording of the step does not give the step's result. Something that torch does not see has "
                "changed a tensor, as a write through NumPy would, or the weights have changed since"
            )


def _refuse_if_blind(playback: Playback) -> None:
    """Refuse a recording that lacks the step's work. It would give the real result under any flags."""
    for gap in playback.gaps:
        if gap.is_in_module or not playback.reaches_model:
            raise UnsafeToReplay(
                f"{gap.place} uses a result of code that a recording cannot see into, such as a compiled function"
            )
    if playback.only_logs:
        raise UnsafeToReplay(
            "all that the step logs comes from Python numbers or from code that a recording cannot see"
        )


def _differing(played: dict[Slot, Tensor], real: dict[Slot, Tensor], rounding: float) -> list[Slot]:
    """Return the slots whose values in a replay are further from the real ones than rounding explains."""
    return [slot for slot in real if not _distance(played[slot], real[slot]) <= rounding * _size(real[slot])]


def _forward_values(playback: Playback, replayer: Replayer, variant: Variant) -> dict[Slot, Tensor]:
    replayer.run(variant, hooks=ReplayHooks(forward_only=True))
    return playback.played_values


def _distance(first: Tensor, second: Tensor) -> float:
    """Return the norm of a difference. Elements that are not finite count as equal if both are so."""
    if first.shape != second.shape:
        return float("inf")
    first, second = _as_floats(first), _as_floats(second)
    both_failed = ~first.isfinite() & ~second.isfinite()
    return float(torch.linalg.vector_norm((first - second).masked_fill(both_failed, 0)))


def _size(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(_as_floats(tensor).nan_to_num(0, 0, 0)))


def _as_floats(tensor: Tensor) -> Tensor:
    dense = tensor.to_dense()
    return (
        torch.view_as_real(dense) if dense.is_complex() else dense.to(torch.promote_types(dense.dtype, torch.float32))
    )
