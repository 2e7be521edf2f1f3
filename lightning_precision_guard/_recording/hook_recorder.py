"""Records a hook from its first call that rounds. Most hooks have none, and so cost next to nothing."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _flags
from .._flags.autocast import HALF_DTYPES, autocast_devices
from .._replay import stubs
from .._replay.exact_operators import is_exact
from .._replay.products import product_of
from .._strict import float8
from .._utils.dispatcher import no_function_modes
from .._utils.torch_private import view_base
from .entries import result_tensors
from .playback import Playback
from .recorder import Recorder, running_line
from .writes import written_by

_LEAVE_TORCH = frozenset(("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__format__"))
_SWITCHES = {"matmul": "matmul", "attention": "matmul", "convolution": "conv", "RNN": "rnn"}
_WIDE_DTYPES = (torch.float32, torch.float64)
# A hook may sample for minutes, or rewrite a whole copy of the model. Beyond these it is only named.
_MOST_CALLS = 20_000
_MOST_BYTES = 2**27
_MOST_RESULTS = 1024


class HookRecorder(Recorder):
    """The recording of one call of a hook.

    A hook returns nothing. Its results are the rounded values that it takes out of torch, or that outlast it.

    Args:
        function: The hook.
        has_tf32: Whether the device rounds float32 where the flags allow it.
    """

    def __init__(
        self, modules: Sequence[nn.Module], device: torch.device, function: Callable[..., Any], has_tf32: bool
    ) -> None:
        # No graph is younger than the largest number, so what the hook is given counts as an input.
        super().__init__(modules, device, sys.maxsize, function, lambda backward: None, sys._getframe(1))
        self._device = device
        self._has_tf32 = has_tf32
        self._rounded = WeakIdKeyDictionary()
        """The line that gave each tensor whose values depend on a call that rounds."""
        self._names: dict[tuple[str, torch.Size, bool], str] = {}
        self._calls = 0
        self._copied_bytes = 0
        self._results = 0
        self.place: str | None = None
        """The line of the first call that rounds."""
        self.half: torch.dtype | None = None
        """The 16-bit type of a call that rounds."""

    def call_function(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = str(getattr(function, "__name__", ""))
        if self.failure or (name in ("__get__", "backward") and not self.place):
            return function(*args, **kwargs)
        if name in _LEAVE_TORCH:
            self._note_result(args[0])
        operands = result_tensors((args, kwargs))
        written = written_by(function, args, kwargs)
        if self.place or self._rounds(name, operands, written):
            self._count_call(written)
            result = super().call_function(function, args, kwargs)
        else:
            result = function(*args, **kwargs)
            if not written and self._rounds(name, operands, result_tensors(result)):
                self._finish(self._begin(function, args, kwargs), result)  # Its operands are still as they were.
        self._follow(name, operands, [*result_tensors(result), *written])
        return result

    def call_whole(
        self, real_call: Callable[[], Any], function: Any, args: Any, kwargs: Any, *rest: Any, **options: Any
    ) -> Any:
        """Record a call that cannot be seen into, such as a compiled module's, if anything in it may round."""
        with no_function_modes():
            operands = result_tensors((args, kwargs))
            has_half = autocast_devices() or any(operand.dtype in HALF_DTYPES for operand in operands)
        may_round = has_half or float8.is_layer(function) or self._uses_tf32("matmul") or self._uses_tf32("conv")
        if may_round:
            self.place = self.place or running_line()
        result = super().call_whole(real_call, function if self.place else None, args, kwargs, *rest, **options)
        with no_function_modes():
            if may_round or any(operand in self._rounded for operand in operands):
                self._rounded.update((tensor, running_line()) for tensor in result_tensors(result))
        return result

    def _rounds(self, name: str, operands: list[Tensor], results: list[Tensor]) -> bool:
        """Return whether a call that gives or writes these results rounds, and note the first one that does."""
        half = next((result.dtype for result in results if result.dtype in HALF_DTYPES), None)
        if half:
            is_narrowed = any(operand.dtype in _WIDE_DTYPES and operand.dim() for operand in operands)
            rounds = is_narrowed or (bool(operands) and not is_exact(name))
        else:
            product = product_of(name.strip("_")) if results else None
            on_device = any(one.dtype == torch.float32 and one.device.type == self._device.type for one in results)
            rounds = product is not None and on_device and self._uses_tf32(_SWITCHES[product])
        if rounds:
            self.place = self.place or running_line()
            self.half = self.half or half
        return rounds

    def _uses_tf32(self, switch: Any) -> bool:
        return self._has_tf32 and _flags.allows_tf32(switch)

    def _follow(self, name: str, operands: list[Tensor], results: list[Tensor]) -> None:
        """Note the results of a call that rounds, or that uses a rounded value."""
        if not (self.place and results):
            return
        if any(operand in self._rounded for operand in operands) or self._rounds(name, operands, results):
            line = running_line()
            self._rounded.update((result, line) for result in results)

    def _count_call(self, written: list[Tensor]) -> None:
        """Give up before a call that would make the recording too long, or have it copy too much."""
        self._calls += 1
        older = (
            view_base(tensor) if view_base(tensor) is not None else tensor
            for tensor in written
            if tensor not in self._rounded
        )
        self._copied_bytes += sum(tensor.numel() * tensor.element_size() for tensor in older if tensor is not None)
        if self._calls > _MOST_CALLS or self._copied_bytes > _MOST_BYTES:
            self.failure = "the hook does too much to record"

    def _note_result(self, tensor: Tensor) -> None:
        """Have a replay compare a rounded tensor, together with the others of its line and its shape."""
        line = self._rounded.get(tensor)
        if line is None or tensor.layout != torch.strided or tensor.is_nested or self._results >= _MOST_RESULTS:
            return
        size = tensor.numel() * tensor.element_size()
        if self._copied_bytes + size > _MOST_BYTES:
            return
        self._copied_bytes += size
        self._results += 1
        earlier = sum(key[0] == line for key in self._names)
        new_name = f"result {earlier + 1} of {line}" if earlier else f"the result of {line}"
        name = self._names.setdefault((line, tensor.shape, tensor.is_floating_point()), new_name)
        with no_function_modes():
            Recorder.call_whole(self, stubs.no_op, partial(stubs.add_part, name), (tensor,), {}, is_result=True)

    def playback(self) -> Playback | None:
        """Return the playback of all that leads to the hook's results, or None if there is nothing to compare."""
        for tensor in list(self._rounded):
            self._note_result(tensor)
        return self.playback_of_result(None) if self._results and not self.failure else None
