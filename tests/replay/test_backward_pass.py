"""A replay's backward pass runs unwatched if it has only torch's own nodes. Anything else in it is still undone."""

import pytest
import torch
from torch import nn

from lightning_precision_guard import audit


class Counts(torch.autograd.Function):
    @staticmethod
    def forward(context, x, total):
        context.total = total
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.total.add_(gradient)
        return gradient, None


def by_a_function(y, total):
    return Counts.apply(y, total)


def by_a_hook_written_in_c(y, total):
    y.register_hook(total.add_)
    return y


def by_a_hook_on_a_node(y, total):
    y.grad_fn.register_prehook(lambda gradients: total.add_(1) is None or None)
    return y


def by_unpacking(y, total):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved + 0 * total.add_(1)):
        return y.sin()


@pytest.mark.parametrize("write", [by_a_function, by_a_hook_written_in_c, by_a_hook_on_a_node, by_unpacking])
def test_what_the_step_writes_in_backward_is_undone(write):
    layer = nn.Linear(8, 8)
    total = torch.zeros(4, 8)
    report = audit(lambda x: write(layer(x), total).square().mean(), torch.ones(4, 8))
    assert report.checks[0].grad_error is not None
    assert not total.any()


def test_so_is_what_an_older_hook_on_a_weight_writes():
    layer = nn.Linear(8, 8)
    total = torch.zeros(8)
    layer.bias.register_hook(total.add_)
    audit(lambda x: layer(x).square().mean(), torch.ones(4, 8))
    assert not total.any()
