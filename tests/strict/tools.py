import torch

from lightning_precision_guard import precision_policy


def matrices(count, size=16, device="cpu"):
    generator = torch.Generator().manual_seed(count)
    return [torch.randn(size, size, generator=generator).div(3).to(device).requires_grad_() for _ in range(count)]


def layer(x, weight):
    return (x @ weight).tanh() @ weight.T


def derivatives(result, inputs, order=1):
    """The result and its gradients up to an order, joined by operations that are exact under any precision."""
    found, loss = [result], result.float().square().sum()
    for remaining in reversed(range(order)):
        gradients = torch.autograd.grad(loss, inputs, create_graph=remaining > 0)
        found += gradients
        loss = sum(gradient.square().sum() for gradient in gradients)
    return [tensor.detach() for tensor in found]


def same(first, second):
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(first, second, strict=True))


def assert_strict(compute, strictly, reduced):
    """``compute(mark)`` has to give FP32's bits when ``mark`` is strict, and other bits when it is not."""
    with precision_policy("fp32"):
        exact = compute(lambda function: function)
    with reduced():
        assert not same(compute(lambda function: function), exact), "the test cannot tell the precisions apart"
    with reduced():
        assert same(compute(strictly), exact)
