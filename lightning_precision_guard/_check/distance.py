"""Distances between two outcomes, brought to the host in one transfer."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._replay.replay_values import GRADIENT, LOSS, OPERATIONS, UPDATE, VARIATION, Value
from .._replay.replayer import Outcome
from .verdict import Difference

_FEW_PRODUCTS = 16  # A short step does not count as slow for a few more matmuls.
# Probabilities and their logarithms are under this level. Those of an untrained model hardly vary, which is no fault.
_HIGH_LEVEL = 16
_FEWEST_TO_VARY = 4
# A variation has a reading if it is between these shares of the output's norm.
_CONSTANT = 1e-4
_SMALL_VARIATION = 0.1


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
    for name in [name for name in arrays if name in reference.values and name != UPDATE]:
        if variation := _variation(outcome.values[name], reference.values[name], differences[name]):
            differences[VARIATION + name] = variation
    more_products = max(0, outcome.products - reference.products)
    differences[OPERATIONS] = Difference(
        more_products, max(reference.products, _FEW_PRODUCTS), outcome.products, reference.products
    )
    return differences


def _variation(value: Any, expected: Any, whole: Difference) -> Difference | None:
    """Return the difference of what varies in an output that lies high above zero, or None for any other output.

    The output is centred along the dimension in which it varies least, such as the horizon of a forecast.
    """
    is_dense = expected.layout == torch.strided and expected.is_floating_point()
    if not (is_dense and math.isfinite(whole.distance) and whole.size > _HIGH_LEVEL * math.sqrt(expected.numel())):
        return None
    expected = expected.to(torch.promote_types(expected.dtype, torch.float32))
    difference = value - expected
    dims = [dim for dim in range(expected.dim()) if expected.size(dim) >= _FEWEST_TO_VARY]
    centred = (tensor - tensor.mean(dim, keepdim=True) for dim in dims for tensor in (difference, expected))
    norms = _to_host([torch.linalg.vector_norm(tensor) for tensor in centred])
    found = map(Difference, norms[::2], norms[1::2])
    varying = [one for one in found if _CONSTANT * whole.size < one.size < _SMALL_VARIATION * whole.size]
    return min(varying, key=lambda one: one.size, default=None)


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
