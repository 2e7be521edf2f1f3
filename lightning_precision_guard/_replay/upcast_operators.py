"""Runs an operator of a replay in float32, whatever 16-bit type the step's code asks for."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._flags.autocast import HALF_DTYPES
from .._utils.dispatcher import Arguments, Keywords
from .._utils.frames import calling_frame, nearest_frame
from .._utils.patching import assign
from .._utils.torch_private import current_node, next_sequence_number, sequence_number, tree_leaves, tree_map_only
from .._utils.user_code import Function, is_plumbing, origin_of
from .thread_state import thread

Kernel = Callable[..., Any]
Written = Callable[[Arguments, Keywords], list[Tensor]]
"""Gives the tensors among an operator's arguments that it writes to."""

_FROM_VALUES = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


@contextmanager
def keeping_casts() -> Iterator[None]:
    """Let a part of the reference run in 16 bits, in its backward pass too."""
    first = next_sequence_number()
    with ExitStack() as undo:
        assign(undo, thread, "undoes_casts", False)
        yield
    thread.half_nodes.update(range(first, next_sequence_number()))


def undoes_casts() -> bool:
    """Return whether the operator that is about to run is to be upcast to float32."""
    node = current_node() if thread.undoes_casts and thread.half_nodes else None
    return thread.undoes_casts and (node is None or sequence_number(node) not in thread.half_nodes)


def _enter_autocast(original: Callable[..., Any], autocast: torch.autocast) -> Any:
    """Enter an autocast. Turn it off again in a reference, and otherwise record where it was opened."""
    entered = original(autocast)
    if undoes_casts():  # The autocast's own exit restores the earlier state.
        torch.set_autocast_enabled(autocast.device, False)
    elif torch.is_autocast_enabled(autocast.device):
        code, line = _opener(calling_frame(2))
        thread.autocasts[None if is_plumbing(code.co_filename) else Function.of(code)] = line
    return entered


def _opener(caller: FrameType) -> tuple[CodeType, int]:
    """Return the code and the line of the ``with`` or the decorator that opens an autocast."""
    decorated = caller.f_locals.get("func") if caller.f_code.co_name == "decorate_autocast" else None
    if code := getattr(decorated, "__code__", None):
        return code, code.co_firstlineno
    frame = nearest_frame(lambda frame: origin_of(frame.f_code.co_filename) != "torch", caller) or caller
    return frame.f_code, frame.f_lineno


PATCHES: list[tuple[Any, str, Callable[..., Any]]] = [(torch.autocast, "__enter__", _enter_autocast)]


def half_among(values: Any) -> torch.dtype | None:
    """Return the first 16-bit type among these tensors, lists of tensors and dtypes, or None."""
    for value in values:
        if isinstance(value, (tuple, list)):
            found = half_among(value) if value and isinstance(value[0], Tensor) else None
        else:
            found = value.dtype if isinstance(value, Tensor) else value
        if found is torch.float16 or found is torch.bfloat16:
            return found
    return None


def call_in(
    dtype: torch.dtype, others: tuple[Any, ...], kernel: Kernel, written: Written, args: Arguments, kwargs: Keywords
) -> Any:
    """Call an operator with its operands of the ``others`` types cast to ``dtype``, and copy back what it writes."""
    operands, options = tree_map_only(Tensor, lambda t: t.to(dtype) if t.dtype in others else t, (args, kwargs))
    result = kernel(*operands, **options)
    for real, cast in zip(written(args, kwargs), written(operands, options), strict=True):
        if real is not cast:
            if real.shape != cast.shape:
                real.resize_(cast.shape)
            real.copy_(cast)
            result = real if result is cast else result
    return result


def call_upcast(name: str, kernel: Kernel, written: Written, args: Arguments, kwargs: Keywords) -> Any:
    """Call an operator with float32 for each 16-bit operand, and for each 16-bit type that it is asked for."""
    args, kwargs = tree_map_only(torch.dtype, lambda d: torch.float32 if d in HALF_DTYPES else d, (args, kwargs))
    if name in ("_softmax.default", "_log_softmax.default"):  # Their `half_to_float` refuses float32.
        args = (*args[:2], False)
    return call_in(torch.float32, HALF_DTYPES, kernel, written, args, kwargs)


def call_matching(kernel: Kernel, written: Written, args: Arguments, kwargs: Keywords) -> Any:
    """Call an operator, and if it refuses a mix of float32 and 16-bit operands, call it again with one type.

    The mix arises when it is handed the result of an operator that was upcast.
    """
    try:
        return kernel(*args, **kwargs)
    except RuntimeError:
        dtypes = {leaf.dtype for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        if torch.float32 not in dtypes or not (half := half_among(dtypes)):
            raise
    dtype = next((tensor.dtype for tensor in written(args, kwargs) if tensor.is_floating_point()), half)
    return call_in(dtype, (torch.float32, half), kernel, written, args, kwargs)


class UpcastLiterals(TorchFunctionMode):
    """A function mode that makes ``torch.tensor(values, dtype=torch.float16)`` and the like return float32.

    Such a call has rounded its values before any dispatch mode sees it.
    """

    def __init__(self, applies: Callable[[], bool]) -> None:
        super().__init__()
        self._applies = applies

    def __torch_function__(self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None) -> Any:
        if kwargs and kwargs.get("dtype") in HALF_DTYPES and func in _FROM_VALUES and self._applies():
            kwargs = {**kwargs, "dtype": torch.float32}
        return func(*args, **(kwargs or {}))
