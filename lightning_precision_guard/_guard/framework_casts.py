"""Follows a framework's casts to 16 bits, so that strict code and the FP32 replay can do without them."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._flags.autocast import HALF_DTYPES, no_autocast
from .._replay.step import Uncast
from .._strict import strict_state
from .._strict.modules import is_metric
from .._strict.upcast import remember_uncast
from .._utils.containers import is_tensor, leaves

_LARGEST_BUFFER = 2**22


class _CastBuffer(NamedTuple):
    """A buffer that the framework has cast, with its value from before."""

    path: str
    module: nn.Module
    name: str
    original: Tensor


class FrameworkCasts:
    """Remembers what a framework has cast. An adapter routes the framework's casts through it."""

    def __init__(self) -> None:
        self._buffers: list[_CastBuffer] = []
        self._attributes: list[tuple[nn.Module, dict[str, Any]]] = []

    def convert_module(self, cast: Callable[[nn.Module], nn.Module], root: nn.Module) -> nn.Module:
        """Call the framework's cast of a module, and record the original buffers and plain attributes.

        DeepSpeed and FSDP1 cast the buffers only after this.
        """
        buffers = [
            _CastBuffer(f"{prefix}.{name}".lstrip("."), module, name, buffer)
            for prefix, module in root.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        for buffer in buffers:
            before = buffer.original
            is_plain = type(before) is Tensor and before.layout == torch.strided and not before.is_meta
            may_be_cast = before.is_floating_point() and before.dtype not in HALF_DTYPES
            if is_plain and may_be_cast and before.numel() <= _LARGEST_BUFFER:
                self._buffers.append(buffer._replace(original=before.detach().to("cpu", copy=True)))
        converted = cast(root)
        for module in root.modules():
            attributes = _plain_attributes(module)
            if module is not root and not is_metric(module) and None in attributes.values():
                self._attributes.append((module, attributes))
        return converted

    def buffers(self) -> Uncast:
        """Return the buffers that the cast has rounded and nothing has changed since, each with its original."""
        found: dict[str, tuple[Tensor, Tensor]] = {}
        for path, module, name, original in self._buffers:
            now = getattr(module, name, None)
            if not (isinstance(now, Tensor) and now.dtype in HALF_DTYPES):
                continue
            if torch.equal(now.cpu(), original.to(now.dtype)) and _was_rounded(now, original):
                found[f"the buffer {path}"] = (now, original)
        return found

    def caches(self) -> dict[nn.Module, Mapping[str, Any]]:
        """Return the original attributes of each submodule that has since cached a 16-bit tensor in place of None."""
        return {
            module: attributes
            for module, attributes in self._attributes
            if any(value is None and _is_cached(vars(module).get(name)) for name, value in attributes.items())
        }

    @staticmethod
    def copy_batch(batch: Any, before_cast: Any) -> tuple[Any, Uncast]:
        """Return a copy of a batch that no hook will change, and its entries that the framework's cast has rounded."""
        # A deep copy of a view would bring along the whole data set that it was cut from.
        copies: dict[int, Any] = {id(t): t.clone() for _, t in _named_tensors(batch) if not t.requires_grad}
        copied = copy.deepcopy(batch, copies)
        uncast: dict[str, tuple[Tensor, Tensor]] = {}
        for (name, original), (_, cast) in zip(_named_tensors(before_cast), _named_tensors(batch), strict=False):
            was_cast = cast.dtype in HALF_DTYPES and original.dtype not in HALF_DTYPES
            if was_cast and id(cast) in copies and _was_rounded(cast, original):
                uncast[name] = (copies[id(cast)], original)
        return copied, uncast

    @staticmethod
    def note_cast_input(cast: Tensor, original: Tensor) -> None:
        """Let a strict submodule have an input as it was before the framework rounded it."""
        remember_uncast(cast, original)

    @staticmethod
    def is_strict_now() -> bool:
        """Return whether the caller is in strict code, where the framework's autocast has to stay off."""
        return strict_state.strict_now()

    @staticmethod
    def are_weights_upcast() -> bool:
        """Return whether the caller is in an FP32 replay, in which 16-bit weights need no 16-bit inputs."""
        return not torch.compiler.is_compiling() and strict_state.thread.is_reference

    @staticmethod
    def step_context(stock: Callable[[], AbstractContextManager[Any]]) -> AbstractContextManager[Any]:
        """Return the framework's context around a step, with its autocast off if the caller is in strict code."""
        return _without_autocast(stock()) if strict_state.strict_now() else stock()


@contextmanager
def _without_autocast(context: AbstractContextManager[Any]) -> Iterator[None]:
    with context, no_autocast():
        yield


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that are None or numbers, as those of an empty cache are."""
    return {
        name: value
        for name, value in vars(module).items()
        if name != "training" and isinstance(value, (type(None), int, float))
    }


def _was_rounded(cast: Tensor, original: Tensor) -> bool:
    return original.layout == torch.strided and not torch.equal(cast.to(original), original)


def _is_cached(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF_DTYPES and not value.requires_grad


def _named_tensors(batch: Any) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in leaves(batch):
        if is_tensor(leaf):
            yield "batch" + "".join(f"[{key!r}]" for key in path), leaf
