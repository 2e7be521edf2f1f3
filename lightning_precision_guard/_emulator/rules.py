"""The table of operations that a GPU may run in TF32. Whatever is not here runs as it is."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._utils.dispatcher import Arguments
from . import convolution, fused_attention, lstm
from .op_flags import allowed, matmul_allowed
from .rounding import Rounding


class Rule(NamedTuple):
    """The emulation of one operation.

    ``applies(args)`` says whether a call uses TF32, and ``compute(kernel, tf32, *args, **kwargs)`` then gives its
    result.
    """

    applies: Callable[[Arguments], bool]
    compute: Callable[..., Any]


def _operands(first: int, second: int) -> Callable[..., Any]:
    """Return a ``compute`` that rounds the arguments at these two positions and calls the kernel."""

    def compute(kernel: Callable[..., Any], tf32: Rounding, /, *args: Any, **kwargs: Any) -> Any:
        rounded = list(args)
        rounded[first] = tf32(args[first])
        rounded[second] = tf32(args[second])
        return kernel(*rounded, **kwargs)

    return compute


def _matmul(args: Arguments) -> bool:
    return matmul_allowed()


def _rnn(args: Arguments) -> bool:
    return allowed("rnn")


def _conv(args: Arguments) -> bool:
    inputs, weight, _bias, _stride, _padding, _dilation, transposed, _output_padding, groups, *_ = args
    return allowed("conv") and not convolution.is_native_depthwise(inputs, weight, transposed, groups)


def _conv_backward(args: Arguments) -> bool:
    return _conv(args[1:])  # After the gradient, the arguments are in the order of the forward pass.


_PRODUCT = Rule(_matmul, _operands(0, 1))
_ADDEND_AND_PRODUCT = Rule(_matmul, _operands(1, 2))

RULES: dict[str, Rule] = {
    "aten::mm": _PRODUCT,
    "aten::bmm": _PRODUCT,
    "aten::addmm": _ADDEND_AND_PRODUCT,
    "aten::addmm_": _ADDEND_AND_PRODUCT,
    "aten::addbmm": _ADDEND_AND_PRODUCT,
    "aten::addbmm_": _ADDEND_AND_PRODUCT,
    "aten::baddbmm": _ADDEND_AND_PRODUCT,
    "aten::baddbmm_": _ADDEND_AND_PRODUCT,
    "aten::_addmm_activation": _ADDEND_AND_PRODUCT,
    "aten::convolution": Rule(_conv, _operands(0, 1)),
    "aten::_convolution": Rule(_conv, _operands(0, 1)),
    "aten::convolution_backward": Rule(_conv_backward, convolution.backward),
    "aten::mkldnn_rnn_layer": Rule(_rnn, lstm.forward),
    "aten::mkldnn_rnn_layer_backward": Rule(_rnn, lstm.backward),
    "aten::_scaled_dot_product_flash_attention_for_cpu": Rule(_matmul, fused_attention.forward),
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": Rule(_matmul, fused_attention.backward),
}

# Kernels that use no TF32 and that a mode would disturb. The first two need lazy conjugation, and under a mode the
# others would compute vectors too, by another algorithm.
SHIELDED = frozenset({"aten::linalg_pinv", "aten::linalg_lstsq", "aten::linalg_svdvals", "aten::linalg_eigvalsh"})

# Higher-order operators that call the functions which they are given.
CONTROL_FLOW = frozenset({"higher_order::cond", "higher_order::while_loop"})
