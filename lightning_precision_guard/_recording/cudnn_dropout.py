"""cuDNN's RNNs draw their dropout from a hidden state, which can be neither read nor put back.

So a replay leaves that dropout out, and cannot give the real step's result. Two equal runs would not either.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .entries import result_tensors

_RNNS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def draws_hidden_dropout(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Return whether this is a call of an RNN on CUDA that has dropout. That is its only argument of type float."""
    is_rnn = any(function is rnn for rnn in _RNNS)
    return is_rnn and any(type(arg) is float and arg > 0 for arg in args) and result_tensors(args)[0].is_cuda


def without_dropout(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(0.0 if type(arg) is float else arg for arg in args)


def has_hidden_dropout(modules: Iterable[nn.Module]) -> bool:
    """Return whether a model has an RNN on CUDA that is drawing dropout."""
    rnns = (part for module in modules for part in module.modules() if isinstance(part, nn.RNNBase))
    return any(rnn.training and rnn.dropout and next(rnn.parameters()).is_cuda for rnn in rnns)
