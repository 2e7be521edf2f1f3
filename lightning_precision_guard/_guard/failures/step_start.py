"""Notes the state in which a real step starts, so that it can be replayed or taken again from there."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress, filterfalse
from operator import attrgetter, ne
from typing import Any

import torch
from torch import Tensor, nn

from ..._replay.rng import RandomState
from ..._replay.snapshots import Entries, Items, TensorValues
from ..._utils.torch_private import is_wrapper_subclass, set_version, storage_key, version_of_normal_tensor

_MOST_PARTS = 512
_MOST_INFERENCE_BYTES = 2**27
_TRAINING = attrgetter("training")
_REQUIRES_GRAD = attrgetter("requires_grad")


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
        # This runs at every step, so it leaves its loops to built-in functions for speed.
        self._device = device
        self._parts = parts
        self._arguments = arguments
        self._random = RandomState.capture(device)
        self._has_grad = torch.is_grad_enabled()
        self._training = list(map(_TRAINING, parts.modules))
        self._requires_grad = list(map(_REQUIRES_GRAD, parts.parameters))
        self._containers, tensors = _contents(arguments)
        self._tensors = tensors
        self._versioned = list(filterfalse(Tensor.is_inference, tensors))
        self._versions = list(map(version_of_normal_tensor, self._versioned))
        self._values: dict[int, TensorValues] = {}
        if copies or len(self._versioned) < len(tensors):
            wanted = [tensor for tensor in tensors if (copies or tensor.is_inference()) and _can_copy(tensor)]
            if copies or sum(tensor.nbytes for tensor in wanted) <= _MOST_INFERENCE_BYTES:
                self._values = {id(tensor): TensorValues(tensor) for tensor in wanted}

    @property
    def written(self) -> list[Tensor]:
        """The arguments' tensors that have been written in place since this moment."""
        return list(compress(self._versioned, map(ne, map(version_of_normal_tensor, self._versioned), self._versions)))

    @property
    def has_lost_arguments(self) -> bool:
        """Whether a tensor of the arguments has been overwritten, and no copy of it was kept."""
        return any(id(tensor) not in self._values for tensor in self.written)

    def is_argument(self, value: object) -> bool:
        """Return whether a container, or a tensor's memory, is a part of the step's arguments."""
        if isinstance(value, Tensor):
            return storage_key(value) in map(storage_key, self._tensors)
        return any(value is container for container, _ in self._containers)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Go back to this moment for the block, and then to the present."""
        present = StepStart(self._device, self._parts, self._arguments, copies=False)
        counts = [(tensor, version_of_normal_tensor(tensor)) for tensor in self._versioned]
        values = [TensorValues(saved.target) for saved in self._values.values()]
        self.restore()
        try:
            yield
        finally:
            present.restore()
            for saved in values:
                _put_back(saved)
            for tensor, count in counts:  # The step's graph may have saved it, and would raise if its version changed.
                set_version(tensor, count)

    def restore(self) -> None:
        self._random.restore()
        torch.set_grad_enabled(self._has_grad)
        for module, training in zip(self._parts.modules, self._training, strict=True):
            module.training = training
        parameters = self._parts.parameters
        for parameter in list(compress(parameters, map(ne, map(_REQUIRES_GRAD, parameters), self._requires_grad))):
            parameter.requires_grad = not parameter.requires_grad
        for container, contents in self._containers:
            snapshot = Entries(container) if isinstance(container, dict) else Items(container)
            snapshot.saved = contents
            if snapshot.has_changed():
                snapshot.write()
        for values in self._values.values():
            _put_back(values)


def _put_back(values: TensorValues) -> None:
    tensor = values.target
    if tensor.shape != values.saved.shape:
        tensor.data = values.saved.clone()
    elif not torch.equal(tensor, values.saved):
        values.write()


def _can_copy(tensor: Tensor) -> bool:
    """Return whether a tensor's elements can be saved and written back.

    A write to a tensor that requires a gradient is in its graph too, where it cannot be undone.
    """
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or is_wrapper_subclass(type(tensor)))
    return is_plain and not tensor.requires_grad and 0 not in tensor.stride()


def _contents(arguments: Any) -> tuple[list[tuple[Any, Any]], list[Tensor]]:
    """Return the lists and dicts of a batch, each with a copy, and its tensors. The outermost come first."""
    containers: list[tuple[Any, Any]] = []
    tensors: list[Tensor] = []
    queue = [arguments]
    for value in queue:
        if issubclass(type(value), Tensor):  # `isinstance` would accept a mock of a tensor.
            tensors.append(value)
        elif len(queue) > _MOST_PARTS or isinstance(value, (int, float, str, nn.Module, type)):
            continue
        elif issubclass(type(value), (tuple, list)):
            # A subclass's own methods are not called, as they may behave differently.
            items = list.copy(value) if isinstance(value, list) else list(tuple.__iter__(value))
            if isinstance(value, list):
                containers.append((value, items))
            queue += items[:_MOST_PARTS]
        elif issubclass(type(value), dict) or _is_batch_object(value):
            entries = value if issubclass(type(value), dict) else vars(value)
            base: Any = OrderedDict if isinstance(entries, OrderedDict) else dict
            containers.append((entries, contents := dict(base.items(entries))))
            queue += contents.values()
    return containers, tensors


def _is_batch_object(value: object) -> bool:
    """Return whether this is an object that Lightning moves to the device, whole or by its contents."""
    cls = type(value)
    is_batch = issubclass(cls, Mapping) or dataclasses.is_dataclass(cls) or hasattr(cls, "to")
    return is_batch and hasattr(value, "__dict__")
