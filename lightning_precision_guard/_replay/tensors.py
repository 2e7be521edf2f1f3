"""Copies of tensors for a replay."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._utils.errors import UnsafeToReplay
from .._utils.torch_private import storage_id

Alteration = Callable[[Tensor], Tensor | None]
"""Gives the data that a tensor has in a replay, or None to keep it."""

_LARGE_STORAGE = 2**24


class TensorCopies:
    def __init__(self, alter: Alteration | None, share_parameters: bool) -> None:
        self._alter, self._share_parameters = alter, share_parameters
        self.trainable: dict[int, Tensor] = {}
        """The copies that require a gradient, by the id of their original."""
        self._storages: dict[tuple[int, torch.dtype], Tensor] = {}
        self._set_aside: list[tuple[Tensor, Tensor]] = []

    def copy(self, tensor: Tensor) -> Tensor:
        kind = type(tensor)
        is_plain = kind is nn.Parameter or kind is Tensor
        if not is_plain and nn.parameter.is_lazy(tensor):
            raise UnsafeToReplay("lazy parameters were not yet initialised")
        if self._share_parameters and isinstance(tensor, nn.Parameter):
            if tensor.grad is not None:  # The step may clip or clear what has accumulated.
                self._set_aside.append((tensor, tensor.grad))
                tensor.grad = None
            return tensor
        data = self._alter(tensor) if self._alter else None
        if data is None:
            data = self._clone(tensor)
        if kind is nn.Parameter or (type(data) is not Tensor and isinstance(tensor, nn.Parameter)):
            data = nn.Parameter(data, tensor.requires_grad)
        else:
            data = data.detach() if type(data) is kind else data.detach().as_subclass(kind)
            data.requires_grad = tensor.requires_grad
        if tensor.requires_grad:
            self.trainable[id(tensor)] = data
        return data

    def _clone(self, tensor: Tensor) -> Tensor:
        # Never lazily: if the first write to a lazy clone runs out of memory, torch frees the original's memory.
        tensor = tensor.detach()
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not is_dense or type(tensor) is not Tensor or tensor.is_conj() or tensor.is_neg() or tensor.is_meta:
            return tensor.clone()
        storage = tensor.untyped_storage()
        if storage.nbytes() > max(_LARGE_STORAGE, 64 * tensor.nbytes):  # A batch that was cut from a data set.
            return tensor.clone()
        if (key := (storage_id(storage), tensor.dtype)) not in self._storages:
            self._storages[key] = tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0).clone()
        # Views of one storage stay so, as a cuDNN RNN's weights must. With `data`, a write does not outdate the rest.
        return self._storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data

    def release(self) -> None:
        self.trainable, self._storages = {}, {}
        for weight, gradient in self._set_aside:
            weight.grad = gradient
