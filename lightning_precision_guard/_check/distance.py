"""Distances between two outcomes, brought to the host in one transfer."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from .._replay.replay_values import GRADIENT, LOSS, Value
from .._replay.replayer import Outcome
from .verdict import Difference


def compare(outcome: Outcome, reference: Outcome, weights: Mapping[str, int] = {}) -> dict[str, Difference]:
    """Return the difference of each value, of the whole gradient, and of the gradient of each of ``weights``.

    ``weights`` maps the name of a reading to the id of its weight.
    """
    numbers = {}
    arrays = {}
    for name, expected in reference.values.items():
        # A step may return None instead of a loss that is not finite, so that its batch is skipped.
        value = outcome.values.get(name, math.nan if name == LOSS else None)
        if value is not None and _is_number(value) and _is_number(expected):
            numbers[name] = value, expected
        elif isinstance(value, Tensor) and isinstance(expected, Tensor) and value.shape == expected.shape:
            arrays[name] = _distance_and_size(value, expected)
    if outcome.gradient_size is not None and reference.gradient_size is not None:
        arrays[GRADIENT] = outcome.gradient_size, reference.gradient_size
    for name, key in weights.items():
        if key in outcome.distances:
            arrays[name] = outcome.distances[key], reference.sizes[key]
    floats = iter(_to_host([part for pair in (*numbers.values(), *arrays.values()) for part in pair]))
    differences = {}
    for name in numbers:
        got = next(floats)
        wanted = next(floats)
        differences[name] = Difference(_finite_or_inf(abs(got - wanted)), abs(wanted), got, wanted)
    for name in arrays:
        differences[name] = Difference(_finite_or_inf(next(floats)), next(floats))
    return differences


def gradient_sizes(outcome: Outcome, reference: Outcome) -> dict[int, tuple[float, float]]:
    """Return the norm of each weight's gradient in the outcome and in the reference, where both have kept it."""
    keys = [key for key in outcome.sizes if key in reference.sizes]
    floats = iter(_to_host([part for key in keys for part in (outcome.sizes[key], reference.sizes[key])]))
    return {key: (next(floats), next(floats)) for key in keys}


def _is_number(value: Value) -> bool:
    return not isinstance(value, Tensor) or (value.numel() == 1 and not value.is_complex())


def _finite_or_inf(distance: float) -> float:
    return distance if math.isfinite(distance) else math.inf


def _distance_and_size(value: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Return the norm of the difference of two tensors and the norm of ``expected``, without masked entries."""
    value = value.to_dense()
    expected = expected.to_dense()
    # For indices and masks, the error is the share of the elements that differ.
    if not (expected.is_floating_point() or expected.is_complex()):
        return (value != expected).float().mean(), expected.new_ones((), dtype=torch.float32)
    expected = expected.to(torch.promote_types(expected.dtype, torch.float32))
    # A mask is written as minus infinity, or as the lowest number of whichever type is in use.
    masked = ~expected.isfinite() | (expected.abs() >= torch.finfo(torch.float32).max / 2)
    difference = (value - expected).masked_fill_(masked, 0)
    expected = expected.masked_fill(masked, 0)
    return torch.linalg.vector_norm(difference), torch.linalg.vector_norm(expected)


def _to_host(values: list[Value]) -> list[float]:
    """Convert numbers and one-element tensors to floats, with one transfer for each device."""
    floats = [0.0 if isinstance(value, Tensor) else value for value in values]
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            dtype = torch.float64 if value.is_cpu or value.is_cuda else torch.float32  # MPS has no float64.
            by_device[value.device][index] = value.reshape(()).to(dtype)
    for tensors in by_device.values():
        for index, number in zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True):
            floats[index] = number
    return floats
