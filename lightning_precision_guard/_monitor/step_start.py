"""What a step that raises may leave half changed, and what has to be put back before it is taken again."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import compress
from operator import attrgetter, ne
from typing import Any

import torch
from torch import Tensor, nn

from .._replay.rng import RandomState
from .._replay.snapshots import Attributes, Entries, Items, Snapshot, TensorValues
from .._utils.containers import is_tensor
from .._utils.torch_private import is_wrapper_subclass, version

_MOST_PARTS, _MOST_INFERENCE_BYTES = 512, 2**27
_TRAINING, _REQUIRES_GRAD = attrgetter("training"), attrgetter("requires_grad")


class ModelParts:
    """The submodules and parameters of some models, which are too slow to list at every step."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.roots = list(roots)
        self.modules = [module for root in roots for module in root.modules()]
        self.parameters = [parameter for root in roots for parameter in root.parameters()]


class StepStart:
    """The random state, the modes of the modules and parameters, and a step's arguments, at one moment.

    Args:
        copies: Whether to keep the elements of the arguments' tensors. Those of inference tensors are kept anyway
            unless they are large, as nothing shows a write to one.
    """

    def __init__(self, device: torch.device, parts: ModelParts, arguments: Any, copies: bool) -> None:
        self._random, self._has_grad, self._parts = RandomState.capture(device), torch.is_grad_enabled(), parts
        self._training = list(map(_TRAINING, parts.modules))
        self._requires_grad = list(map(_REQUIRES_GRAD, parts.parameters))
        self._containers, tensors = _contents(arguments)
        self._versions = [(tensor, version(tensor)) for tensor in tensors]
        wanted = [tensor for tensor in tensors if (copies or tensor.is_inference()) and _can_copy(tensor)]
        fits = copies or sum(tensor.nbytes for tensor in wanted) <= _MOST_INFERENCE_BYTES
        self._values = {id(tensor): TensorValues(tensor) for tensor in wanted if fits}

    @property
    def written(self) -> list[Tensor]:
        return [tensor for tensor, writes in self._versions if version(tensor) != writes]

    @property
    def has_lost_arguments(self) -> bool:
        return any(id(tensor) not in self._values for tensor in self.written)

    def restore(self) -> None:
        self._random.restore()
        torch.set_grad_enabled(self._has_grad)
        for module, training in zip(self._parts.modules, self._training, strict=True):
            module.training = training
        parameters = self._parts.parameters
        for parameter in list(compress(parameters, map(ne, map(_REQUIRES_GRAD, parameters), self._requires_grad))):
            parameter.requires_grad = not parameter.requires_grad
        for snapshot in self._containers:
            if snapshot.has_changed():
                snapshot.write()
        for values in self._values.values():
            tensor = values.target
            if tensor.shape != values.saved.shape:
                tensor.data = values.saved.clone()
            elif not torch.equal(tensor, values.saved):
                values.write()


def _can_copy(tensor: Tensor) -> bool:
    """A write to a tensor that requires a gradient is in its graph too, where it cannot be undone."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or is_wrapper_subclass(type(tensor)))
    return is_plain and not tensor.requires_grad and 0 not in tensor.stride()


def _contents(arguments: Any) -> tuple[list[Snapshot], list[Tensor]]:
    """The containers of a batch and its tensors, the outermost first."""
    containers, tensors, queue = list[Snapshot](), list[Tensor](), [arguments]
    for value in queue:
        if is_tensor(value):
            tensors.append(value)
        elif len(queue) > _MOST_PARTS or isinstance(value, (int, float, str, nn.Module, type)):
            continue
        elif issubclass(type(value), (tuple, list)):
            containers += [Items(value)] if isinstance(value, list) else []
            queue += value[:_MOST_PARTS]
        elif issubclass(type(value), dict) or _is_batch_object(value):
            containers.append(entries := Entries(value) if isinstance(value, dict) else Attributes(vars(value)))
            queue += entries.saved.values()
    return containers, tensors


def _is_batch_object(value: object) -> bool:
    """Lightning moves these to the device, or what is in them."""
    cls = type(value)
    is_batch = issubclass(cls, Mapping) or dataclasses.is_dataclass(cls) or hasattr(cls, "to")
    return is_batch and hasattr(value, "__dict__")
