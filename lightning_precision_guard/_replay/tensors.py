"""Copies of tensors for a replay, which cost no memory until they are written."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._errors import UnsafeToReplay
from .._torch_private import lazy_clone, storage_has_tensors, storage_id

Alteration = Callable[[Tensor], Tensor | None]
"""Gives the data that a tensor has in a replay, or None to keep it."""

_TINY_BYTES = 2**14


class TensorCopies:
    def __init__(self, alter: Alteration | None, share_parameters: bool) -> None:
        self._alter, self._share_parameters = alter, share_parameters
        self.trainable: dict[int, Tensor] = {}
        """The copies that require a gradient, by the id of their original."""
        self._clones: dict[int, Tensor] = {}
        self._originals: list[torch.UntypedStorage] = []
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
            data = self._clone(tensor if is_plain else tensor.detach())
        if kind is nn.Parameter or (type(data) is not Tensor and isinstance(tensor, nn.Parameter)):
            data = nn.Parameter(data, tensor.requires_grad)
        else:
            data = data.detach() if type(data) is kind else data.detach().as_subclass(kind)
            data.requires_grad = tensor.requires_grad
        if tensor.requires_grad:
            self.trainable[id(tensor)] = data
        return data

    def _clone(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            tensor = tensor.detach()
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not is_dense or type(tensor) not in (Tensor, nn.Parameter):
            return tensor.clone()
        storage = tensor.untyped_storage()
        # Memory that NumPy or another process can see is not resizable, and must never move.
        if not storage.resizable() or not (tensor.is_cpu or tensor.is_cuda) or tensor.is_conj() or tensor.is_neg():
            return tensor.clone()
        key = storage_id(storage)
        if (clone := self._clones.get(key)) is not None:
            if clone.dtype != tensor.dtype:
                return tensor.clone()
            # Views of one storage stay views of one storage. With `data`, writing one does not outdate the rest.
            return clone.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data
        if type(tensor) is Tensor and tensor.nbytes == storage.nbytes() <= _TINY_BYTES and tensor.is_contiguous():
            # torch cannot resize a shared storage, which quantization's observers do to their buffers.
            return self._clones.setdefault(key, tensor.clone())
        self._originals.append(storage)
        try:
            clone = self._clones[key] = lazy_clone(tensor)
        except RuntimeError:
            return tensor.clone()
        return clone

    def release(self) -> None:
        """Make each original the only owner of its memory again, at the address that it had.

        Asking for a data pointer ends the sharing: whoever asks while another owner lives moves to new memory.
        """
        self.trainable = {}
        for weight, gradient in self._set_aside:
            weight.grad = gradient
        storages = [clone.untyped_storage() for clone in self._clones.values()]
        self._clones.clear()
        while storages:
            if storage_has_tensors(storages[-1]):
                storages[-1].data_ptr()
            storages.pop()
        while self._originals:
            self._originals.pop().data_ptr()
