"""Computing 16-bit tensors in float32."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._autocast import HALF_DTYPES
from .._torch_private import tree_leaves, tree_map_only, version

# These compute nothing, and a copy in place of the tensor would break them or cut a view from its base.
_PASS_THROUGH = frozenset(
    """__get__ __set__ __delete__ __getitem__ __len__ __iter__ __repr__ __format__ __hash__ __deepcopy__ __reduce_ex__
    __array__ __dlpack__ size dim numel stride storage_offset element_size is_contiguous is_floating_point data_ptr
    untyped_storage storage view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as permute
    transpose t movedim narrow select split chunk unbind diagonal as_strided detach requires_grad_ detach_ squeeze_
    unsqueeze_ transpose_ t_ resize_ set_ share_memory_ record_stream backward grad register_hook retain_grad
    register_post_accumulate_grad_hook""".split()  # noqa: SIM905
)
_IN_PLACE = frozenset(f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow", "imod"))
_UPDATES_STATISTICS = frozenset(("batch_norm", "instance_norm"))

_uncast = WeakIdKeyDictionary()


def remember_uncast(cast: Tensor, original: Tensor) -> None:
    """Let a strict region get ``original`` where it is handed ``cast``."""
    _uncast[cast] = original, version(cast), version(original)


def widen(tensor: Tensor) -> Tensor:
    if tensor.dtype not in HALF_DTYPES:
        return tensor
    original, *versions = _uncast.get(tensor, (None,))
    if original is not None and versions == [version(tensor), version(original)]:
        return original.to(torch.float32, copy=True)
    return tensor.float()


def has_half(values: Iterable[Any], depth: int = 3) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype in HALF_DTYPES:
                return True
        elif (
            depth
            and isinstance(value, (tuple, list, dict))
            and has_half(value.values() if isinstance(value, dict) else value, depth - 1)
        ):
            return True
    return False


def computes(operation: Callable[..., Any]) -> bool:
    return getattr(operation, "__name__", "") not in _PASS_THROUGH


def call_widened(operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run one torch operation on float32 copies, and carry what it writes back to the originals."""
    copies: dict[int, Tensor] = {}

    def copy_of(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = widen(tensor)
        return copies[id(tensor)]

    wide_args, wide_kwargs = tree_map_only(Tensor, copy_of, (args, kwargs))
    result = operation(*wide_args, **wide_kwargs)
    for target in tree_leaves(_written(operation, args, kwargs)):
        if isinstance(target, Tensor) and copies[id(target)] is not target:
            target.copy_(copies[id(target)])
            result = target if result is copies[id(target)] else result
    return result


def _written(operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(operation, "__name__", "")
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        return args[:1]
    if name in _UPDATES_STATISTICS:
        statistics = (*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var"))
        return [tensor for tensor in statistics if tensor is not None and not tensor.requires_grad]
    return kwargs.get("out")


def widen_arguments(value: Any, undo: ExitStack) -> Any:
    """``value`` with its 16-bit tensors in float32, for one call of a function.

    Lists and dicts keep their identity, so that the caller sees what the function does to them. Closing ``undo``
    puts the original tensors back, with anything that was written to their copies.
    """
    if not has_half((value,)):
        return value
    if isinstance(value, Tensor):
        wide = widen(value)
        undo.callback(_carry_back, value, wide, version(wide))
        return wide
    if isinstance(value, tuple):
        items = [widen_arguments(item, undo) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
        if (wide := widen_arguments(item, undo)) is not item:
            value[key] = wide
            undo.callback(_put_back, value, item, wide)
    return value


def _carry_back(original: Tensor, wide: Tensor, unwritten: int) -> None:
    if version(wide) != unwritten and wide.shape == original.shape:
        original.copy_(wide)


def _put_back(container: Any, original: Any, wide: Any) -> None:
    for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
        if item is wide:
            container[key] = original


def narrow(result: Any, dtype: torch.dtype) -> Any:
    """Fit a region's result for the 16-bit layers after it. A scalar fits anywhere, and keeps its precision."""
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.dtype == torch.float32 and t.dim() else t, result)
