"""Rounding a gradient once for two products changes no result."""

import pytest
import torch

from lightning_precision_guard import emulate_tf32
from lightning_precision_guard._emulator.rounding import Rounding

nearest = Rounding("nearest")


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, torch.Tensor.t])
def test_a_gradient_is_rounded_once_and_anew_in_each_backward_pass(monkeypatch, layout):
    x, weight, gradient = (torch.randn(128, 128, requires_grad=needed) for needed in (True, True, False))
    rounded, plain = [], Rounding.__call__
    monkeypatch.setattr(Rounding, "__call__", lambda self, tensor: rounded.append(tensor) or plain(self, tensor))
    weight = layout(weight)
    output = x @ weight
    with emulate_tf32():
        torch.autograd.grad(output, [x, weight], gradient, retain_graph=True)
        assert len(rounded) == 3
        gradient.data.mul_(3)
        results = torch.autograd.grad(output, [x, weight], gradient)
    x, weight = x.detach(), weight.detach()
    torch.testing.assert_close(results, (nearest(gradient) @ nearest(weight).T, nearest(x).T @ nearest(gradient)))


def test_a_hook_that_changes_an_operand_between_two_products_gets_the_new_values():
    x, matrix, results = torch.randn(2, 2, requires_grad=True), torch.randn(128, 128), []
    output = x @ x
    output.register_hook(lambda _: results.extend([matrix @ matrix, matrix.mul_(3).T @ matrix.T]))
    with emulate_tf32():
        output.sum().backward()
    torch.testing.assert_close(results[1], nearest(matrix).T @ nearest(matrix).T)
