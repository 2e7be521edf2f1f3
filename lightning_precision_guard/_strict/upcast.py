"""Computing 16-bit tensors in float32."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._flags.autocast import HALF_DTYPES
from .._utils.torch_private import tree_map_only, version

# These compute nothing, and a copy in place of the tensor would break them.
_PASS_THROUGH = frozenset(
    """__get__ __set__ __delete__ __len__ __iter__ __repr__ __format__ __hash__ __deepcopy__ __reduce_ex__ __array__
    __dlpack__ size dim numel stride storage_offset element_size is_contiguous is_floating_point data_ptr
    untyped_storage storage as_strided detach requires_grad_ detach_ squeeze_ unsqueeze_ transpose_ t_ resize_ set_
    share_memory_ record_stream register_hook retain_grad register_post_accumulate_grad_hook""".split()  # noqa: SIM905
)
_VIEWS = frozenset(
    """T mT __getitem__ view view_as reshape reshape_as flatten ravel unflatten squeeze unsqueeze expand expand_as
    broadcast_to contiguous permute transpose swapaxes swapdims t movedim moveaxis narrow select split split_with_sizes
    tensor_split chunk unbind unfold diagonal""".split()  # noqa: SIM905
)
NO_ARITHMETIC = _PASS_THROUGH | _VIEWS
# These write their running statistics without counting it as a write.
_UPDATES_STATISTICS = frozenset(("batch_norm", "instance_norm"))
_MOST_ITEMS = 100_000  # The limit for one level, as the items of cyclic containers multiply from level to level.
_MOST_LEVELS = 100

_arguments: dict[int, Tensor] = {}
"""The 16-bit original of each widened argument, by the copy's id, while its function runs."""
_uncast = WeakIdKeyDictionary()


def remember_uncast(cast: Tensor, original: Tensor) -> None:
    """Record that ``cast`` was made from ``original``, so that a strict region uses the original's values."""
    _uncast[cast] = original, version(cast), version(original)


def widen(tensor: Tensor) -> Tensor:
    """Return a float32 copy of a 16-bit tensor. The copy counts writes to it, also in inference mode."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return widen(tensor)
    original, *versions = _uncast.get(tensor, (None,))
    if original is not None and versions == [version(tensor), version(original)]:
        return original.to(torch.float32, copy=True)
    return tensor.float()


def has_half(values: Iterable[Any], depth: int = 3) -> bool:
    """Return whether there is a 16-bit tensor among the values, or in their containers down to ``depth``."""
    for levels_left in range(depth, -1, -1):
        inner: list[Any] = []
        for value in values:
            if isinstance(value, Tensor):
                if value.dtype in HALF_DTYPES:
                    return True
            elif levels_left and isinstance(value, (tuple, list, dict)) and len(inner) < _MOST_ITEMS:
                inner.extend(value.values() if isinstance(value, dict) else value)
        if not inner:
            break
        values = inner
    return False


def computes(operation: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Return whether an operation should get float32 copies of its 16-bit operands.

    A view is taken of the 16-bit tensor itself, unless a gradient will flow through it.
    """
    name = _name(operation)
    if name == "dtype":
        return _is_rnn_check()
    if name in _VIEWS and not (args and _takes_gradient(args[0]) and not isinstance(args[-1], torch.dtype)):
        return False
    return name not in _PASS_THROUGH and not _is_communication()


def _is_rnn_check() -> bool:
    """Return whether the caller is ``RNNBase.check_input``.

    RNN modules refuse input of another type than their weights, though their kernel will get both in float32.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith(("torch._dynamo.", "lightning_precision_guard.")):
        frame = frame.f_back
    return frame is not None and frame.f_code is torch.nn.RNNBase.check_input.__code__


def _is_communication() -> bool:
    """Return whether the operation comes from ``torch.distributed``.

    Collectives and FSDP write to buffers of their own, which must not be replaced by float32 copies.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame and (name := frame.f_globals.get("__name__", "")).startswith(("torch.", "lightning_precision_guard.")):
        if name.startswith(("torch.distributed.", "torch.nn.")):
            return name.startswith("torch.distributed.")
        frame = frame.f_back
    return False


def _name(operation: Any) -> str:
    name = getattr(operation, "__name__", "")
    attribute = getattr(operation.__self__, "__name__", "") if name == "__get__" else ""
    return attribute if attribute in _VIEWS or attribute == "dtype" else name


def _takes_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


class _Copy:
    """A 16-bit tensor and its float32 copy, kept in step with each other."""

    def __init__(self, original: Tensor) -> None:
        self.original = original
        self.wide = widen(original)
        self._note_versions()

    def _note_versions(self) -> None:
        self._versions = version(self.original), version(self.wide)

    @property
    def is_stale(self) -> bool:
        return version(self.original) != self._versions[0]

    def carry_back(self, always: bool = False) -> bool:
        """Write the copy back to the original if the copy has changed, or with ``always``. Return whether it did."""
        original = self.original
        wide = self.wide
        if not always and version(wide) == self._versions[1]:
            return False
        if wide.shape != original.shape:  # As after `out=` or `unsqueeze_`.
            if original.requires_grad:
                return False
            original.resize_(wide.shape)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not (original.is_leaf and original.requires_grad)):
            original.copy_(wide)
        self._note_versions()
        return True


class Upcaster:
    """A runner of one region's torch operations on float32 copies of their 16-bit operands."""

    def __init__(self) -> None:
        # All uses of a tensor share one copy, so that its gradients are summed in float32.
        self._shared: dict[int, _Copy] = {}

    def call(self, operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        copies: dict[int, _Copy] = {}

        def copy_of(tensor: Tensor) -> Tensor:
            if tensor.dtype not in HALF_DTYPES:
                return tensor
            if id(tensor) not in copies:
                copies[id(tensor)] = self._copy(tensor)
            return copies[id(tensor)].wide

        wide_args, wide_kwargs = tree_map_only(Tensor, copy_of, (args, kwargs))
        result = operation(*wide_args, **wide_kwargs)
        statistics = _statistics(operation, args, kwargs)
        for key, copy in copies.items():
            if copy.carry_back(always=key in statistics):
                result = copy.original if result is copy.wide else result
                if key not in self._shared:  # It may be a shared tensor's `.data`, which has its own version counter.
                    self.finish()
            elif result is copy.wide and key in self._shared and _name(operation) not in _VIEWS:
                result = copy.wide.clone()  # The caller of `float()` may write to it.
        return result

    def _copy(self, tensor: Tensor) -> _Copy:
        shared = self._shared.get(id(tensor))
        if shared and not shared.is_stale:
            return shared
        copy = _Copy(tensor)
        if _takes_gradient(tensor):
            self._shared[id(tensor)] = copy
        return copy

    def finish(self) -> None:
        """Write back what was changed through views of the shared copies, and drop the copies."""
        while self._shared:
            self._shared.popitem()[1].carry_back()


def _statistics(operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """Return the ids of the running statistics that a batch norm or an instance norm may update."""
    if getattr(operation, "__name__", "") not in _UPDATES_STATISTICS:
        return []
    candidates = (*args[1:5], kwargs.get("running_mean"), kwargs.get("running_var"))
    return [
        id(item)
        for item in candidates
        if isinstance(item, Tensor) and not isinstance(item, torch.nn.Parameter) and not item.requires_grad
    ]


def upcast_arguments(value: Any, undo: ExitStack, done: dict[int, Any], level: int = 0) -> Any:
    """Return ``value`` with its 16-bit tensors in float32, for one call of a function.

    Lists and dicts keep their identity, so that the caller sees what the function does to them. Closing ``undo``
    puts the original tensors back, with anything that was written to their copies. ``done`` has, by id, what
    stands for each value that was met before.
    """
    if id(value) in done:
        return done[id(value)]
    if level > _MOST_LEVELS or not has_half((value,), depth=5):
        return value
    done[id(value)] = value
    if isinstance(value, Tensor):
        copy = _Copy(value)
        done[id(value)] = copy.wide
        _arguments[id(copy.wide)] = value
        undo.callback(_give_back, copy)
    elif isinstance(value, tuple):
        items = [upcast_arguments(item, undo, done, level + 1) for item in value]
        done[id(value)] = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    else:
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (wide := upcast_arguments(item, undo, done, level + 1)) is not item:
                value[key] = wide
                undo.callback(_put_back, value, item, wide)
    return done[id(value)]


def _give_back(copy: _Copy) -> None:
    del _arguments[id(copy.wide)]
    copy.carry_back()


def _put_back(container: Any, original: Any, wide: Any) -> None:
    for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
        if item is wide:
            container[key] = original


def as_passed(inputs: Any) -> Any:
    """Replace each widened argument among the ``inputs`` of ``autograd.grad`` with its 16-bit original.

    A graph made before the call leads to the 16-bit argument, and not to its copy.
    """
    if not _arguments:
        return inputs
    return tree_map_only(Tensor, lambda t: _arguments.get(id(t), t) if t.grad_fn else t, inputs)


def narrow(result: Any, dtype: torch.dtype) -> Any:
    """Cast the float32 tensors of a region's result to ``dtype``, for the 16-bit layers after it.

    A scalar mixes with any dtype, so it keeps its precision.
    """
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.dtype == torch.float32 and t.dim() else t, result)
