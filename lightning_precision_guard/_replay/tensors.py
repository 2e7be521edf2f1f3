"""Copies of tensors for a replay, which cost no memory until they are written."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._errors import UnsafeToReplay
from .._torch_private import lazy_clone, storage_has_tensors, storage_id

Alteration = Callable[[Tensor], Tensor | None]
"""Gives the data that a tensor has in a replay, or None to keep it."""


class TensorCopies:
    def __init__(self, alter: Alteration | None, share_parameters: bool) -> None:
        self._alter, self._share_parameters = alter, share_parameters
        self.trainable: dict[int, Tensor] = {}
        """The copies that require a gradient, by the id of their original."""
        self._clones: dict[int, Tensor] = {}
        self._originals: list[torch.UntypedStorage] = []

    def copy(self, tensor: Tensor) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        if nn.parameter.is_lazy(tensor):
            raise UnsafeToReplay("lazy parameters were not yet initialised")
        if is_parameter and self._share_parameters:
            return tensor
        data = self._alter(tensor) if self._alter else None
        if data is None:
            data = self._clone(tensor.detach())
        if type(tensor) is nn.Parameter or (is_parameter and type(data) is not Tensor):
            data = nn.Parameter(data, tensor.requires_grad)
        else:
            data = data.as_subclass(type(tensor)) if type(data) is not type(tensor) else data
            data.requires_grad = tensor.requires_grad
        for name, value in vars(tensor).items():
            vars(data).setdefault(name, value)
        if tensor.requires_grad:
            self.trainable[id(tensor)] = data
        return data

    def _clone(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return tensor.clone()
        storage = tensor.untyped_storage()
        # Memory that NumPy or another process can see is not resizable, and must never move.
        if not storage.resizable() or not (tensor.is_cpu or tensor.is_cuda) or tensor.is_conj() or tensor.is_neg():
            return tensor.clone()
        clone = self._clones.get(storage_id(storage))
        if clone is not None and clone.dtype == tensor.dtype:
            # Views of one storage stay views of one storage.
            return clone.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
        if clone is not None:
            return tensor.clone()
        try:
            clone = self._clones[storage_id(storage)] = lazy_clone(tensor)
        except RuntimeError:
            return tensor.clone()
        self._originals.append(storage)
        return clone.detach()

    def release(self) -> None:
        """Make each original the only owner of its memory again, at the address that it had.

        Asking for a data pointer ends the sharing: whoever asks while another owner lives moves to new memory.
        """
        self.trainable = {}
        storages = [clone.untyped_storage() for clone in self._clones.values()]
        self._clones.clear()
        while storages:
            if storage_has_tensors(storages[-1]):
                storages[-1].data_ptr()
            storages.pop()
        while self._originals:
            self._originals.pop().data_ptr()
