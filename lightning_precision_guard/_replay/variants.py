"""The ways in which a step is replayed."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._utils.torch_private import storage_key


class Alteration(NamedTuple):
    """What a variant does to the operands of each operator. The tensors themselves stay as they are."""

    dtype: torch.dtype | None = None
    """Float32 operands are cast to it."""
    operand: Callable[[Tensor], Tensor] = lambda tensor: tensor
    """Gives what is read in place of a tensor that is older than the replay."""


@dataclass(frozen=True)
class Variant:
    """The precision of a replay, and how its inputs are perturbed."""

    dtype: torch.dtype | None = None
    """float32 or float64 for a strict replay. None replays as trained."""
    weight_noise_bits: int | None = None
    """Move the weights as much as rounding them to this many mantissa bits would."""
    noise_seed: int = 0
    keeps_cast: str | None = None
    """The name of one tensor that a strict replay gets as the framework has cast it."""

    def alteration(self, modules: Sequence[nn.Module], inputs: Sequence[Tensor] | None) -> Alteration | None:
        """``inputs``, which must have been saved, are perturbed in place."""
        if self.dtype == torch.float64:
            return Alteration(torch.float64)
        if self.weight_noise_bits:
            noise = _WeightNoise(
                _weights_of(modules) if inputs is None else inputs, self.weight_noise_bits, self.noise_seed
            )
            if inputs is None:
                return Alteration(operand=noise)
            for tensor in inputs:  # The step writes them, and has to read what it wrote.
                tensor.copy_(noise(tensor))
        return None


AS_TRAINED = Variant()
STRICT = Variant(torch.float32)
DOUBLE = Variant(torch.float64)


def _is_plain_float32(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.layout == torch.strided and not tensor.is_nested


def _weights_of(modules: Sequence[nn.Module]) -> list[Tensor]:
    """A frozen parameter other than a layer's weight is a constant, whose rounding may be the very fault."""
    named = (pair for module in modules for pair in module.named_parameters())
    return [weight for name, weight in named if weight.requires_grad or "weight" in name.split(".")[-1]]


class _WeightNoise:
    """Gives each weight with noise. Rounding would leave alone the weights that came from a 16-bit checkpoint."""

    def __init__(self, weights: Sequence[Tensor], bits: int, seed: int) -> None:
        self._noisy: dict[int, Tensor | None] = dict.fromkeys(map(storage_key, weights))
        self._reach, self._seed = 0.75 * 2.0 ** -(bits + 1), seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if (key := storage_key(tensor)) not in self._noisy or not _is_plain_float32(tensor):
            return tensor
        if (noisy := self._noisy[key]) is None:
            # The whole storage, so that views agree and an RNN's weights stay flat.
            exact = tensor.as_strided((tensor.untyped_storage().nbytes() // 4,), (1,), 0)
            generator = self._generators.setdefault(exact.device, torch.Generator(exact.device).manual_seed(self._seed))
            noise = torch.empty_like(exact).uniform_(1 - self._reach, 1 + self._reach, generator=generator)
            noisy = self._noisy[key] = noise.mul_(exact)
        return noisy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def batch_size(batch: Any) -> int:
    """The commonest leading size, or 1."""
    sizes = Counter(len(tensor) for tensor in _tensors(batch, depth=6) if tensor.dim() and not tensor.is_nested)
    return sizes.most_common(1)[0][0] if sizes else 1


def _tensors(tree: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif depth:
        for _, item in entries(tree):
            yield from _tensors(item, depth - 1)


def entries(tree: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a container. torch's pytrees take a ``UserDict`` or a dataclass for a leaf."""
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, (tuple, list)):
        return list(enumerate(tree))
    if is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name)) for field in fields(tree)]
    return []


def leading_part(tree: Any, size: int, part: int, before_write: Callable[[Any], object]) -> Any:
    """The first ``part`` of the ``size`` samples. Mappings and dataclasses are changed, after ``before_write``."""
    if isinstance(tree, Tensor):
        return tree[:part] if tree.dim() and len(tree) == size else tree
    if isinstance(tree, (tuple, list)):
        if len(tree) == size and all(isinstance(item, str) for item in tree):
            return tree[:part]
        items = [leading_part(item, size, part, before_write) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    before_write(tree)
    for key, item in entries(tree):
        if isinstance(tree, Mapping):
            tree[key] = leading_part(item, size, part, before_write)  # type: ignore[index]
        else:
            object.__setattr__(tree, key, leading_part(item, size, part, before_write))
    return tree
