"""Keeps torchao's float8 layers out of float8 in strict code. Their weights are stored in a wider type."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.patching import SharedContext, replace_all
from . import strict_state

FLOAT8_DTYPES = frozenset(value for name, value in vars(torch).items() if name.startswith("float8_"))
TRANSFORMER_ENGINE = "transformer_engine"
_HOME = "torchao.float8.float8_linear"


def layer_classes() -> list[type]:
    """Return torchao's class of float8 layers if that has been imported, and otherwise nothing."""
    cls = getattr(sys.modules.get(_HOME), "Float8Linear", None)
    return [cls] if cls else []


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, tuple(layer_classes()))


def may_use_float8(roots: Sequence[nn.Module]) -> bool:
    """Return whether a model has any float8 layer of torchao's, or any layer of Transformer Engine's."""
    modules = (module for root in roots for module in root.modules())
    return (_HOME in sys.modules and any(map(is_layer, modules))) or has_transformer_engine(roots)


def has_transformer_engine(roots: Sequence[nn.Module]) -> bool:
    if TRANSFORMER_ENGINE not in sys.modules:
        return False
    classes = {base for root in roots for module in root.modules() for base in type(module).__mro__}
    return any(cls.__module__.partition(".")[0] == TRANSFORMER_ENGINE for cls in classes)


def _with_bypass(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(self: Any, input: Tensor) -> Tensor:
        is_selected = not torch.compiler.is_compiling() and strict_state.thread.is_selected()
        if is_selected or strict_state.strict_now():
            return nn.functional.linear(input, self.weight, self.bias)
        return original(self, input)

    return forward


bypass = SharedContext(lambda: replace_all((cls, "forward", _with_bypass) for cls in layer_classes()))
"""A context in which such a layer is a plain linear layer wherever the code is strict."""
