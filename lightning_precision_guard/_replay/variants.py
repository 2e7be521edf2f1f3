"""The ways in which a step is replayed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._flags.autocast import HALF_DTYPES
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
    """The type of a strict replay, float32 or float64. With None the step is replayed as trained."""
    weight_noise_bits: int | None = None
    """The number of mantissa bits for weight noise, which moves the weights as much as rounding to them would."""
    noise_seed: int = 0
    keeps_cast: str | None = None
    """The name of one tensor that a strict replay gets as the framework has cast it."""
    is_comparable: bool = True
    """Whether random draws and attention are made as they are in the other types. If not, they are the real step's."""

    def alteration(self, modules: Sequence[nn.Module], inputs: Sequence[Tensor] | None) -> Alteration | None:
        """Return what this variant does to the operands of each operator, or None if it leaves them alone.

        If ``inputs`` are given, noise goes into them in place, so they must have been saved.
        """
        if self.dtype == torch.float64:
            return Alteration(torch.float64)
        if self.weight_noise_bits:
            tensors = _weights_of(modules) if inputs is None else inputs
            noise = _WeightNoise(tensors, self.weight_noise_bits, self.noise_seed)
            if inputs is None:
                return Alteration(operand=noise)
            for tensor in inputs:  # The step writes them, and has to read what it wrote.
                tensor.copy_(noise(tensor))
        return None

    def shard_conversion(self) -> Callable[[Tensor], Tensor]:
        """Return what this variant does to each shard of the weights, before FSDP gathers it."""
        generators: dict[torch.device, torch.Generator] = {}

        def convert(shard: Tensor) -> Tensor:
            if self.dtype is None or type(shard) is not Tensor:
                return shard
            if shard.dtype in HALF_DTYPES:
                shard = shard.float()
            if self.weight_noise_bits and _is_plain_float32(shard):
                return _with_noise(shard, self.weight_noise_bits, self.noise_seed, generators)
            return shard

        return convert


AS_TRAINED = Variant()
AS_IT_RAN = Variant(is_comparable=False)
STRICT = Variant(torch.float32)
DOUBLE = Variant(torch.float64)


def _is_plain_float32(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.layout == torch.strided and not tensor.is_nested


def _weights_of(modules: Sequence[nn.Module]) -> list[Tensor]:
    """Return the parameters that get noise: the trainable ones, and frozen ones that are named as weights.

    Any other frozen parameter is a constant, whose rounding may be the very fault.
    """
    named = (pair for module in modules for pair in module.named_parameters())
    return [weight for name, weight in named if weight.requires_grad or "weight" in name.split(".")[-1]]


def _with_noise(exact: Tensor, bits: int, seed: int, generators: dict[torch.device, torch.Generator]) -> Tensor:
    """Return a copy that is as far off as rounding to ``bits`` would put it. Each device has its own generator."""
    reach = 0.75 * 2.0 ** -(bits + 1)
    generator = generators.setdefault(exact.device, torch.Generator(exact.device).manual_seed(seed))
    return torch.empty_like(exact).uniform_(1 - reach, 1 + reach, generator=generator).mul_(exact)


class _WeightNoise:
    """A function that returns each weight with noise, and any other tensor as it is.

    Rounding would not do, as it would leave alone the weights that came from a 16-bit checkpoint.
    """

    def __init__(self, weights: Sequence[Tensor], bits: int, seed: int) -> None:
        self._noisy: dict[int, Tensor | None] = dict.fromkeys(map(storage_key, weights))
        self._bits = bits
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if (key := storage_key(tensor)) not in self._noisy or not _is_plain_float32(tensor):
            return tensor
        if (noisy := self._noisy[key]) is None:
            # The whole storage gets the noise, so that views agree and an RNN's weights stay flat.
            exact = tensor.as_strided((tensor.untyped_storage().nbytes() // 4,), (1,), 0)
            noisy = self._noisy[key] = _with_noise(exact, self._bits, self._seed, self._generators)
        return noisy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
