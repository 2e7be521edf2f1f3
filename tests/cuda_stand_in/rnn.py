"""cuDNN's RNN kernels, which round their matmuls by the RNN flag. ``native/rnn.cpp`` leads to them."""

import _thread
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from .activation import native
from .host_kernels import dropout_factors, register, widened

RELU, TANH, LSTM, GRU = range(4)


def install() -> None:
    register(_cudnn_rnn=_forward, _cudnn_rnn_backward=_backward)
    modes = SimpleNamespace(rnn_relu=RELU, rnn_tanh=TANH, lstm=LSTM, gru=GRU)
    torch.backends.cudnn.rnn.m._cudnn = SimpleNamespace(RNNMode=modes)
    torch.backends.cudnn.m.is_acceptable = _is_acceptable


def _is_acceptable(tensor: Tensor) -> bool:
    cudnn = torch.backends.cudnn
    return cudnn.enabled and tensor.is_cuda and tensor.dtype in cudnn.CUDNN_TENSOR_DTYPES


def _tf32(tensor: Tensor) -> Tensor:
    rounded = ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(tensor.isfinite(), rounded, tensor)


class _RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.operands = x, weight = _tf32(x), _tf32(weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        (x, weight), gradient = ctx.operands, _tf32(gradient)
        return gradient @ weight, gradient.T @ x


@dataclass
class _Network:
    """Its first fields are the arguments of ``_cudnn_rnn``, in their order."""

    mode: int
    hidden_size: int
    projection_size: int
    layers: int
    batch_first: bool
    dropout: float
    train: bool
    bidirectional: bool
    batch_sizes: list[int]
    seed: int

    def __call__(self, inputs: Tensor, hx: Tensor, cx: Tensor | None, *weights: Tensor) -> list[Tensor]:
        """The output and the last states. Padded input is handled as packed input whose batches are all full."""
        dtype, directions = inputs.dtype, 2 if self.bidirectional else 1
        self.rounds = dtype == torch.float32 and native().rnn_allows_tf32()
        inputs = inputs.transpose(0, 1) if self.batch_first else inputs
        sizes = self.batch_sizes or [inputs.shape[1]] * inputs.shape[0]
        rows, last_states = widened(inputs).flatten(0, -2), []
        count = len(weights) // len(hx)
        for layer in range(self.layers):
            if layer and self.train and self.dropout:
                rows = rows * dropout_factors(rows.shape, self.dropout, self.seed + layer)
            outputs = []
            for index in range(layer * directions, (layer + 1) * directions):
                states = [widened(state[index]) for state in (hx, cx) if state is not None]
                own = [widened(weight) for weight in weights[index * count : (index + 1) * count]]
                output, states = self.sweep(rows, sizes, states, own, reverse=index % directions == 1)
                outputs.append(output)
                last_states.append(states)
            rows = torch.cat(outputs, 1)
        output = rows.view(*inputs.shape[:-1], -1)
        output = output.transpose(0, 1) if self.batch_first else output
        return [tensor.to(dtype) for tensor in (output, *map(torch.stack, zip(*last_states, strict=True)))]

    def sweep(self, rows, sizes, states, weights, reverse):
        """Runs one layer in one direction."""
        input_bias, hidden_bias = weights[2:4] if len(weights) >= 4 else (0, 0)
        steps, outputs = (self.linear(rows, weights[0]) + input_bias).split(sizes), []
        for from_input in steps[::-1] if reverse else steps:
            active = [state[: len(from_input)] for state in states]
            new = self.cell(from_input, self.linear(active[0], weights[1]) + hidden_bias, *active)
            if self.projection_size:
                new[0] = self.linear(new[0], weights[-1])
            outputs.append(new[0])
            states = [torch.cat([part, state[len(part) :]]) for part, state in zip(new, states, strict=True)]
        return torch.cat(outputs[::-1] if reverse else outputs), states

    def cell(self, from_input, from_hidden, hidden, cell=None):
        if self.mode == LSTM:
            i, f, g, o = (from_input + from_hidden).chunk(4, 1)
            cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
            return [o.sigmoid() * cell.tanh(), cell]
        if self.mode == GRU:
            r, z, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
            n = (from_input.chunk(3, 1)[2] + r * from_hidden.chunk(3, 1)[2]).tanh()
            return [n + z * (hidden - n)]
        return [(torch.relu if self.mode == RELU else torch.tanh)(from_input + from_hidden)]

    def linear(self, x, weight):
        return _RoundedLinear.apply(x, weight) if self.rounds else x @ weight.T


def _forward(inputs, weights, per_layer, buffer, hx, cx, *settings):
    *settings, dropout_state = settings
    if any(tensor.dtype != inputs.dtype for tensor in (hx, *weights)):
        raise RuntimeError("Input, hidden and parameter tensors are not the same dtype")
    network = _Network(*settings, seed=0)
    if network.train and network.dropout:
        network.seed = dropout_state.add_(network.layers).item()
    output, hy, *cy = _on_a_fresh_thread(network, inputs, hx, cx, *weights)
    if buffer is None:
        buffer = torch.cat([weight.flatten() for weight in weights])
    reserve = torch.tensor([network.seed]).view(torch.uint8)
    return output, hy, cy[0] if cy else inputs.new_empty(0), reserve, buffer


def _backward(inputs, weights, per_layer, buffer, hx, cx, output, of_output, of_hy, of_cy, *settings):
    *settings, _, reserve, _ = settings
    network = _Network(*settings, seed=reserve.view(torch.int64).item())
    if not network.train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def differentiate():
        leaves = [None if t is None else t.detach().clone().requires_grad_() for t in (inputs, hx, cx, *weights)]
        results = zip(network(*leaves), (of_output, of_hy, of_cy), strict=False)
        results, gradients = zip(*(pair for pair in results if pair[1] is not None), strict=True)
        wanted = [leaf for leaf in leaves if leaf is not None]
        found = iter(torch.autograd.grad(results, wanted, gradients, materialize_grads=True))
        return [None if leaf is None else next(found) for leaf in leaves]

    of_inputs, of_hx, of_cx, *of_weights = _on_a_fresh_thread(differentiate)
    return of_inputs, of_hx, of_cx, of_weights


def _on_a_fresh_thread(function, *args):
    """Autograd is off inside a kernel, and the caller's hooks and modes are on. A new thread has neither problem.

    It is started below ``threading``, and from C, since the guard cannot see the threads of a real kernel either.
    """
    results = []
    errors = []
    running = _thread.allocate_lock()

    def run():
        try:
            results.append(function(*args))
        except BaseException as error:
            errors.append(error)
        running.release()

    running.acquire()
    partial(_thread.start_new_thread, run, ())()
    running.acquire()
    if errors:
        raise errors[0]
    return results[0]
