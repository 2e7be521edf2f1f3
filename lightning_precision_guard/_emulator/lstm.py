"""The CPU's fused kernel for one direction of one LSTM layer, written out as matmuls."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .rounding import Rounding


class _TimeStep(NamedTuple):
    """What backward needs of one time step."""

    time: int
    rounded_hidden_before: Tensor
    cell_before: Tensor
    gates: tuple[Tensor, Tensor, Tensor, Tensor]
    hidden: Tensor
    cell: Tensor


def forward(kernel: Callable[..., Any], tf32: Rounding, *args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Compute the results of ``mkldnn_rnn_layer`` with TF32 operands in each matmul."""
    inputs, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell, *settings = args
    reverse, _batch_sizes, _mode, _hidden_size, _layers, has_biases, *_ = settings
    bias = input_bias + hidden_bias if has_biases else None
    # The kernel runs too, for the workspace that it will need if the backward pass is in FP32.
    output, last_hidden, last_cell, workspace = kernel(*args)
    for step in _steps(tf32, tf32(inputs), tf32(input_weight), tf32(hidden_weight), bias, hidden, cell, reverse):
        output[step.time] = step.hidden
        hidden = step.hidden
        cell = step.cell
    return output, last_hidden.copy_(hidden), last_cell.copy_(cell), workspace


def backward(kernel: Callable[..., Any], tf32: Rounding, *args: Any) -> tuple[Tensor, ...]:
    """Compute the results of ``mkldnn_rnn_layer_backward`` with TF32 operands, after repeating the forward steps."""
    inputs, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell, *rest = args
    output, last_hidden, last_cell, for_output, for_hidden, for_cell, *settings = rest
    reverse, _mode, _hidden_size, _layers, has_biases, *_ = settings
    inputs, input_weight, hidden_weight = map(tf32, (inputs, input_weight, hidden_weight))
    for_output = _or_zeros(for_output, like=output)
    for_hidden = _or_zeros(for_hidden, like=last_hidden)
    for_cell = _or_zeros(for_cell, like=last_cell)
    bias = input_bias + hidden_bias if has_biases else None
    steps = list(_steps(tf32, inputs, input_weight, hidden_weight, bias, hidden, cell, reverse))

    for_gates = inputs.new_empty(*inputs.shape[:2], len(input_weight))
    hiddens = torch.empty_like(for_output, memory_format=torch.contiguous_format)
    for step in reversed(steps):
        enter, forget, candidate, emit = step.gates
        squashed = step.cell.tanh()
        for_hidden = for_hidden + for_output[step.time]
        for_cell = for_cell + for_hidden * emit * (1 - squashed * squashed)
        parts = (
            for_cell * candidate * enter * (1 - enter),
            for_cell * step.cell_before * forget * (1 - forget),
            for_cell * enter * (1 - candidate * candidate),
            for_hidden * squashed * emit * (1 - emit),
        )
        for_gates[step.time] = torch.cat(parts, -1)
        hiddens[step.time] = step.rounded_hidden_before
        for_hidden = tf32(for_gates[step.time]) @ hidden_weight
        for_cell = for_cell * forget

    rounded = tf32(for_gates)
    for_bias = for_gates.sum((0, 1))
    for_weights = (rounded.flatten(0, 1).T @ operand.flatten(0, 1) for operand in (inputs, hiddens))
    return rounded @ input_weight, *for_weights, for_bias, for_bias.clone(), for_hidden, for_cell


def _or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if gradient is None else gradient


def _steps(
    tf32: Rounding,
    inputs: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None,
    hidden: Tensor,
    cell: Tensor,
    reverse: bool,
) -> Iterator[_TimeStep]:
    """Run the layer over time, from inputs and weights that are rounded already."""
    from_inputs = torch.nn.functional.linear(inputs, input_weight, bias)
    times = range(len(inputs))
    for time in reversed(times) if reverse else times:
        rounded = tf32(hidden)
        before = cell
        enter, forget, candidate, emit = torch.addmm(from_inputs[time], rounded, hidden_weight.T).chunk(4, -1)
        enter = enter.sigmoid()
        forget = forget.sigmoid()
        candidate = candidate.tanh()
        emit = emit.sigmoid()
        cell = forget * before + enter * candidate
        hidden = emit * cell.tanh()
        yield _TimeStep(time, rounded, before, (enter, forget, candidate, emit), hidden, cell)
