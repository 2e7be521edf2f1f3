"""The fused pointwise halves of LSTMCell and GRUCell. torch does their matmuls apart."""

import torch

from .host_kernels import register, widened


def install() -> None:
    register(
        _thnn_fused_lstm_cell=_lstm,
        _thnn_fused_lstm_cell_backward_impl=_lstm_backward,
        _thnn_fused_gru_cell=_gru,
        _thnn_fused_gru_cell_backward=_gru_backward,
    )


def _biased(gates, bias):
    return widened(gates) if bias is None else widened(gates) + bias


def _lstm(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return tuple(tensor.to(cell.dtype) for tensor in (o * new_cell.tanh(), new_cell, torch.cat([i, f, g, o], 1)))


def _lstm_backward(of_hidden, of_cell, cell, new_cell, workspace, has_bias):
    i, f, g, o = widened(workspace).chunk(4, 1)
    of_hidden, of_cell = (0 if gradient is None else gradient for gradient in (of_hidden, of_cell))
    squashed = widened(new_cell).tanh()
    total = of_cell + of_hidden * o * (1 - squashed**2)
    parts = total * g * i * (1 - i), total * cell * f * (1 - f), total * i * (1 - g**2)
    of_gates = torch.cat([*parts, of_hidden * squashed * o * (1 - o)], 1).to(cell.dtype)
    return of_gates, (total * f).to(cell.dtype), of_gates.sum(0) if has_bias else None


def _gru(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_r, input_z, input_n = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return (n + z * (hidden - n)).to(hidden.dtype), torch.cat([r, z, n, hidden, hidden_n], 1).to(hidden.dtype)


def _gru_backward(gradient, workspace, has_bias):
    r, z, n, hidden, hidden_n = widened(workspace).chunk(5, 1)
    of_n = gradient * (1 - z) * (1 - n**2)
    of_r, of_z = of_n * hidden_n * r * (1 - r), gradient * (hidden - n) * z * (1 - z)
    of_gates = [torch.cat([of_r, of_z, last], 1).to(workspace.dtype) for last in (of_n, of_n * r)]
    of_biases = [gates.sum(0) if has_bias else None for gates in of_gates]
    return *of_gates, (gradient * z).to(workspace.dtype), *of_biases
