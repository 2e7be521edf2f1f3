"""Remembers values from before a framework's cast to 16 bits, so that the FP32 replay can use them."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._flags.autocast import HALF_DTYPES
from .._strict.modules import is_metric
from .._utils.containers import is_tensor, leaves

Uncast = dict[str, tuple[Tensor, Tensor]]
_LARGEST_BUFFER = 2**22


class CastRecord:
    """The buffers and plain attributes of modules, as they were before the cast."""

    def __init__(self) -> None:
        self._buffers: list[tuple[str, nn.Module, str, Tensor]] = []
        self._attributes: list[tuple[nn.Module, dict[str, Any]]] = []

    def convert(self, cast: Callable[[nn.Module], nn.Module], root: nn.Module) -> nn.Module:
        """Call the framework's ``convert_module``, and record the original buffers and plain attributes."""
        named = [
            (prefix, module, *pair)
            for prefix, module in root.named_modules()
            for pair in module.named_buffers(recurse=False)
        ]
        converted = cast(root)
        for prefix, module, name, before in named:
            is_plain = type(before) is Tensor and before.layout == torch.strided and not before.is_meta
            was_cast = before.dtype not in HALF_DTYPES and getattr(module, name).dtype in HALF_DTYPES
            if is_plain and was_cast and before.numel() <= _LARGEST_BUFFER:
                self._buffers.append((f"{prefix}.{name}".lstrip("."), module, name, before.cpu()))
        for module in root.modules():
            plain = {name: value for name, value in vars(module).items() if isinstance(value, (type(None), int, float))}
            plain = {name: value for name, value in plain.items() if name != "training"}
            if module is not root and not is_metric(module) and None in plain.values():
                self._attributes.append((module, plain))
        return converted

    def buffers(self) -> Uncast:
        """Return the buffers that the cast has rounded and nothing has changed since, each with its original."""
        found: Uncast = {}
        for path, module, name, original in self._buffers:
            now = getattr(module, name, None)
            if isinstance(now, Tensor) and now.dtype in HALF_DTYPES and torch.equal(now.cpu(), original.to(now.dtype)):
                found |= _if_changed(f"the buffer {path}", now, original)
        return found

    def caches(self) -> dict[nn.Module, Mapping[str, Any]]:
        """Return the original attributes of each submodule that has since cached a 16-bit tensor in place of None."""
        return {
            module: first
            for module, first in self._attributes
            if any(value is None and _is_cached(vars(module).get(name)) for name, value in first.items())
        }


def copy_batch(batch: Any, raw: Any) -> tuple[Any, Uncast]:
    """Return a copy of ``batch`` that no hook will change, and the entries that the cast from ``raw`` has rounded."""
    # A deep copy of a view would bring along the whole data set that it was cut from.
    copies: dict[int, Any] = {id(t): t.clone() for _, t in _tensors("", batch) if not t.requires_grad}
    copied = copy.deepcopy(batch, copies)
    found = Uncast()
    for (name, original), (_, cast) in zip(_tensors("batch", raw), _tensors("batch", batch), strict=False):
        if id(cast) in copies and cast.dtype in HALF_DTYPES and original.dtype not in HALF_DTYPES:
            found |= _if_changed(name, copies[id(cast)], original)
    return copied, found


def _if_changed(name: str, cast: Tensor, original: Tensor) -> Uncast:
    is_same = original.layout != torch.strided or torch.equal(cast.to(original), original)
    return {} if is_same else {name: (cast, original)}


def _is_cached(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF_DTYPES and not value.requires_grad


def _tensors(name: str, tree: Any) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in leaves(tree):
        if is_tensor(leaf):
            yield name + "".join(f"[{key!r}]" for key in path), leaf
