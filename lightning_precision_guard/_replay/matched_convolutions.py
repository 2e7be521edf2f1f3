"""Lets a convolution run in a replay that has changed the type of some of its operands.

torch compares the types of the input and the bias before the replay's dispatch mode could match them.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._flags.autocast import HALF_DTYPES, autocast_devices
from .._utils.patching import replace_all
from .thread_state import in_replay_only

_NAMES = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


def match_convolutions(is_upcast: Callable[[], bool], undo: ExitStack) -> None:
    """Give the input and the bias of each convolution one type, until ``undo`` closes.

    Args:
        is_upcast: Returns whether the replay computes the coming call in a wider type.
    """

    def convolve(
        original: Callable[..., Any], input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(bias, Tensor) and is_upcast():
            # A copy goes through the dispatch mode, which gives it the replay's type.
            input = _widened(input)
            bias = _widened(bias)
        elif isinstance(bias, Tensor) and not autocast_devices():
            input = input.to(bias.dtype)
        return original(input, weight, bias, *args, **kwargs)

    def patched(original: Callable[..., Any]) -> Callable[..., Any]:
        return in_replay_only(partial(convolve, original), original)

    undo.callback(replace_all((torch.nn.functional, name, patched) for name in _NAMES))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor.clone()
