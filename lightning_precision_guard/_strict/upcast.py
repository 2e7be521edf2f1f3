"""Computes 16-bit tensors in float32."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._flags.autocast import HALF_DTYPES
from .._utils.containers import PLAIN_CONTAINERS, entries, has_tensor_of, replace_leaves
from .._utils.frames import IN_PACKAGE, module_of, nearest_frame, nearest_frame_outside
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
_COMMUNICATES_OR_COMPUTES = ("torch.distributed.", "torch.nn.")

_arguments: dict[int, Tensor] = {}
"""The 16-bit original of each upcast argument, by the copy's id, while its function runs."""
_uncast = WeakIdKeyDictionary()
"""An :class:`_Uncast` for each 16-bit tensor that a framework has cast from a more precise one."""


class _Uncast(NamedTuple):
    """The tensor from which a cast was made, and the versions that the two had then."""

    original: Tensor
    original_version: int
    cast_version: int


def remember_uncast(cast: Tensor, original: Tensor) -> None:
    """Record that ``cast`` was made from ``original``, so that a strict region uses the original's values."""
    _uncast[cast] = _Uncast(original, version(original), version(cast))


def float32_copy(tensor: Tensor) -> Tensor:
    """Return a float32 copy of a 16-bit tensor. The copy counts writes to it, also in inference mode."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return float32_copy(tensor)
    uncast: _Uncast | None = _uncast.get(tensor)
    if uncast and uncast.cast_version == version(tensor) and uncast.original_version == version(uncast.original):
        return uncast.original.to(torch.float32, copy=True)
    return tensor.float()


def has_half(values: Iterable[Any], depth: int = 3) -> bool:
    """Return whether there is a 16-bit tensor among the values, or in their containers down to ``depth``."""
    return has_tensor_of(HALF_DTYPES, values, depth)


def computes(operation: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Return whether an operation should get float32 copies of its 16-bit operands.

    A view is taken of the 16-bit tensor itself, unless a gradient will flow through it.
    """
    name = _name(operation)
    if name == "dtype":
        return _is_rnn_check()
    if name in _VIEWS and not _is_differentiable_view(args):
        return False
    return name not in _PASS_THROUGH and not _is_communication()


def _is_differentiable_view(args: tuple[Any, ...]) -> bool:
    """Return whether a gradient will flow through a view. None flows through one that reads bytes as another dtype."""
    return bool(args) and _takes_gradient(args[0]) and not isinstance(args[-1], torch.dtype)


def operation_caller() -> FrameType | None:
    """Return the frame that called the operation which a strict mode is handling."""
    return nearest_frame_outside(("torch._dynamo.", IN_PACKAGE))


def _is_rnn_check() -> bool:
    """Return whether the caller is ``RNNBase.check_input``.

    RNN modules refuse input of another type than their weights, though their kernel will get both in float32.
    """
    caller = operation_caller()
    return caller is not None and caller.f_code is torch.nn.RNNBase.check_input.__code__


def _is_communication() -> bool:
    """Return whether the operation comes from ``torch.distributed``.

    Collectives and FSDP write to buffers of their own, which must not be replaced by float32 copies.
    """
    caller = nearest_frame(_shows_purpose)
    return caller is not None and module_of(caller).startswith("torch.distributed.")


def _shows_purpose(frame: FrameType) -> bool:
    """Return whether a frame shows what an operation is for, which this package's and most of torch's do not."""
    module = module_of(frame)
    return module.startswith(_COMMUNICATES_OR_COMPUTES) or not module.startswith(("torch.", IN_PACKAGE))


def _name(operation: Any) -> str:
    """Return an operation's name, or the attribute's name if it reads ``dtype`` or a view such as ``T``."""
    name: str = getattr(operation, "__name__", "")
    if name != "__get__":
        return name
    attribute: str = getattr(operation.__self__, "__name__", "")
    return attribute if attribute in _VIEWS or attribute == "dtype" else name


def _takes_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


class _UpcastPair:
    """A 16-bit tensor and its float32 copy, kept in step with each other."""

    def __init__(self, original: Tensor) -> None:
        self.original = original
        self.upcast = float32_copy(original)
        self._note_versions()

    def _note_versions(self) -> None:
        self._original_version = version(self.original)
        self._upcast_version = version(self.upcast)

    @property
    def is_stale(self) -> bool:
        return version(self.original) != self._original_version

    def carry_back(self, always: bool = False) -> bool:
        """Write the copy back to the original if the copy has changed, or with ``always``. Return whether it did."""
        original = self.original
        upcast = self.upcast
        if not always and version(upcast) == self._upcast_version:
            return False
        if upcast.shape != original.shape:  # As after `out=` or `unsqueeze_`.
            if original.requires_grad:
                return False
            original.resize_(upcast.shape)
        refuses_recorded_write = original.is_leaf and original.requires_grad
        with torch.set_grad_enabled(torch.is_grad_enabled() and not refuses_recorded_write):
            original.copy_(upcast)
        self._note_versions()
        return True


class Upcaster:
    """A runner of one region's torch operations on float32 copies of their 16-bit operands."""

    def __init__(self) -> None:
        # All uses of a tensor share one copy, so that its gradients are summed in float32.
        self._shared: dict[int, _UpcastPair] = {}

    def call(self, operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operation on float32 copies, and carry what it writes to them back to the 16-bit operands."""
        copies: dict[int, _UpcastPair] = {}

        def copy_of(tensor: Tensor) -> Tensor:
            if tensor.dtype not in HALF_DTYPES:
                return tensor
            if id(tensor) not in copies:
                copies[id(tensor)] = self._copy(tensor)
            return copies[id(tensor)].upcast

        upcast_args, upcast_kwargs = tree_map_only(Tensor, copy_of, (args, kwargs))
        result = operation(*upcast_args, **upcast_kwargs)
        statistics = _statistics(operation, args, kwargs)
        for key, copy in copies.items():
            if copy.carry_back(always=key in statistics):
                result = copy.original if result is copy.upcast else result
                if key not in self._shared:  # It may be a shared tensor's `.data`, which has its own version counter.
                    self.finish()
            elif result is copy.upcast and key in self._shared and _name(operation) not in _VIEWS:
                result = copy.upcast.clone()  # The caller of `float()` may write to it.
        return result

    def _copy(self, tensor: Tensor) -> _UpcastPair:
        shared = self._shared.get(id(tensor))
        if shared and not shared.is_stale:
            return shared
        copy = _UpcastPair(tensor)
        if _takes_gradient(tensor):
            self._shared[id(tensor)] = copy
        return copy

    def finish(self) -> None:
        """Write back what was changed through views of the shared copies, and drop the copies."""
        while self._shared:
            _, copy = self._shared.popitem()
            copy.carry_back()


def _statistics(operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """Return the ids of the running statistics that a batch norm or an instance norm may update."""
    if getattr(operation, "__name__", "") not in _UPDATES_STATISTICS:
        return []
    # The statistics are among these four in torch.nn.functional's order of arguments, and in that of the operator.
    candidates = (*args[1:5], kwargs.get("running_mean"), kwargs.get("running_var"))
    return [
        id(item)
        for item in candidates
        if isinstance(item, Tensor) and not isinstance(item, torch.nn.Parameter) and not item.requires_grad
    ]


def upcast_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], undo: ExitStack
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments with their 16-bit tensors in float32, for one call of a function.

    Lists and dicts keep their identity, so that the caller sees what the function does to them. Closing ``undo``
    puts the original tensors back, with anything that was written to their copies.
    """
    copies: dict[int, _UpcastPair] = {}
    changed: list[tuple[Any, dict[Any, Any]]] = []

    def upcast_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.dtype not in HALF_DTYPES:
            return leaf
        if id(leaf) not in copies:
            copy = _UpcastPair(leaf)
            copies[id(leaf)] = copy
            _arguments[id(copy.upcast)] = leaf
            undo.callback(_give_back, copy)
        return copies[id(leaf)].upcast

    def keep_entries(container: Any) -> None:
        changed.append((container, dict(entries(container))))

    try:
        args, kwargs = replace_leaves((args, kwargs), upcast_leaf, before_write=keep_entries, is_leaf=_stays_as_it_is)
    finally:
        for container, before in changed:
            for key, item in entries(container):
                if item is not before[key]:
                    undo.callback(_put_back, container, before[key], item)
    return args, kwargs


def _stays_as_it_is(container: object) -> bool:
    """Return whether an argument's container is passed on unopened.

    A dataclass or a custom mapping may refuse a write. The mode upcasts its tensors when an operation uses them.
    """
    return not isinstance(container, PLAIN_CONTAINERS) or not has_half((container,), depth=5)


def _give_back(copy: _UpcastPair) -> None:
    del _arguments[id(copy.upcast)]
    copy.carry_back()


def _put_back(container: Any, original: Any, upcast: Any) -> None:
    """Put an original wherever its replacement is now in a container, as the function may have moved it."""
    for key, item in list(entries(container)):
        if item is upcast:
            container[key] = original


def as_passed(inputs: Any) -> Any:
    """Replace each upcast argument among the ``inputs`` of ``autograd.grad`` with its 16-bit original.

    A graph made before the call leads to the 16-bit argument, and not to its copy.
    """
    if not _arguments:
        return inputs

    def original_of(tensor: Tensor) -> Tensor:
        return _arguments.get(id(tensor), tensor) if tensor.grad_fn else tensor

    return tree_map_only(Tensor, original_of, inputs)


def narrow(result: Any, dtype: torch.dtype) -> Any:
    """Cast the float32 tensors of a region's result to ``dtype``, for the 16-bit layers after it.

    A scalar mixes with any dtype, so it keeps its precision.
    """

    def narrow_tensor(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype == torch.float32 and tensor.dim() else tensor

    return tree_map_only(Tensor, narrow_tensor, result)
