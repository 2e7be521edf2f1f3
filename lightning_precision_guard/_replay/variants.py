"""The ways in which a step is replayed."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._flags.autocast import HALF_DTYPES
from .tensors import Alteration

_NUDGE_DROPS_BITS = 9


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype | None = None
    """float32 or float64 for a strict replay. None replays as trained."""
    weight_noise_bits: int | None = None
    """Move the weights as much as rounding them to this many mantissa bits would."""
    noise_seed: int = 0
    truncated: bool = False
    """Move every float32 tensor very slightly. A value that does not follow is a count."""

    def alteration(self, modules: Sequence[nn.Module]) -> Alteration | None:
        if self.dtype is None:
            return None
        layer_weights = _layer_weights(modules) if self.weight_noise_bits else set()
        generators: dict[torch.device, torch.Generator] = {}
        widened = HALF_DTYPES if self.dtype == torch.float32 else (*HALF_DTYPES, torch.float32)

        def alter(tensor: Tensor) -> Tensor | None:
            data = tensor.detach().to(self.dtype) if tensor.dtype in widened else None
            is_weight = isinstance(tensor, nn.Parameter) and (tensor.requires_grad or id(tensor) in layer_weights)
            if not (self.truncated or (self.weight_noise_bits and is_weight)):
                return data
            exact = tensor.detach() if data is None else data
            if exact.dtype != torch.float32 or type(exact) is not Tensor or exact.layout != torch.strided:
                return data
            if self.weight_noise_bits is None:
                # Truncation keeps small integers, such as labels stored as floats.
                return (exact.view(torch.int32) & -(1 << _NUDGE_DROPS_BITS)).view(torch.float32)
            # Noise and not rounding, which would leave alone weights that came from a 16-bit checkpoint.
            if exact.device not in generators:
                generators[exact.device] = torch.Generator(exact.device).manual_seed(self.noise_seed)
            reach = 0.75 * 2.0 ** -(self.weight_noise_bits + 1)
            return (
                torch.empty_like(exact).uniform_(1 - reach, 1 + reach, generator=generators[exact.device]).mul_(exact)
            )

        return alter


def _layer_weights(modules: Sequence[nn.Module]) -> set[int]:
    """These count even when frozen. Other frozen parameters are constants, whose rounding may be the very fault."""
    named = (pair for module in modules for pair in module.named_parameters())
    return {id(weight) for name, weight in named if "weight" in name.rpartition(".")[2]}


AS_TRAINED = Variant()
STRICT = Variant(torch.float32)
TRUNCATED = Variant(torch.float32, truncated=True)
DOUBLE = Variant(torch.float64)


def batch_size(batch: Any) -> int:
    """The commonest leading size, or 1."""
    sizes = Counter(len(tensor) for tensor in _tensors(batch, depth=6) if tensor.dim() and not tensor.is_nested)
    return sizes.most_common(1)[0][0] if sizes else 1


def _tensors(tree: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif depth:
        for _, item in _entries(tree):
            yield from _tensors(item, depth - 1)


def _entries(tree: Any) -> list[tuple[Any, Any]]:
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, (tuple, list)):
        return list(enumerate(tree))
    if is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name)) for field in fields(tree)]
    return []


def leading_part(tree: Any, size: int, part: int) -> Any:
    """The first ``part`` of the ``size`` samples. ``tree`` is the replay's own copy, and may be changed."""
    if isinstance(tree, Tensor):
        return tree[:part] if tree.dim() and len(tree) == size else tree
    if isinstance(tree, (tuple, list)):
        if len(tree) == size and all(isinstance(item, str) for item in tree):
            return tree[:part]
        items = [leading_part(item, size, part) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    for key, item in _entries(tree):
        if isinstance(tree, Mapping):
            tree[key] = leading_part(item, size, part)  # type: ignore[index]
        else:
            object.__setattr__(tree, key, leading_part(item, size, part))
    return tree
