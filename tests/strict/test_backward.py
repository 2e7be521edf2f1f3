import gc
import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lightning_precision_guard import emulate_tf32, strict_fp32
from tests.strict.tools import assert_strict, derivatives, layer, matrices, same

both_checkpoints = pytest.mark.parametrize("reentrant", [False, True], ids=["saved-tensor", "reentrant"])


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w.T, x.T @ gradient


class ForeignProduct(Product):
    """Like an extension's kernel, it makes its result where no torch mode sees it."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return torch.from_numpy(x.detach().numpy() @ w.detach().numpy())


class Failing(Product):
    @staticmethod
    def backward(ctx, gradient):
        raise ArithmeticError


def by_backward(result, inputs):
    """Reentrant checkpoints refuse ``autograd.grad``."""
    for tensor in inputs:
        tensor.grad = None
    result.float().square().sum().backward()
    return [result.detach(), *(tensor.grad for tensor in inputs)]


def sandwich(middle, x, before, inside, after):
    return middle(x @ before, inside) @ after


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("function", [layer, Product.apply], ids=["builtin", "custom"])
def test_every_order_of_gradient_has_the_bits_of_fp32(function, order, strictly, reduced):
    """Backward is called under autocast here, which would otherwise reach its matmuls."""
    inputs = matrices(2)
    assert_strict(lambda mark: derivatives(mark(function)(*inputs), inputs, order), strictly, reduced)


def test_the_code_around_a_region_stays_reduced(strictly, reduced):
    x, before, inside, after = matrices(4)
    with reduced():
        entering = x @ before
        leaving = strictly(layer)(entering, inside)
        result = leaving @ after
        wrt = [before, entering, inside, leaving, after]
        found = torch.autograd.grad(result, wrt, torch.ones_like(result))
        assert same(found[:1], torch.autograd.grad(x @ before, before, found[1]))
        assert same(found[3:], torch.autograd.grad(leaving @ after, [leaving, after], torch.ones_like(result)))
    exact = layer(entering.float(), inside)
    assert same([leaving, *found[1:3]], [exact, *torch.autograd.grad(exact, [entering, inside], found[3])])


def test_double_backward_around_a_region_stays_reduced(strictly):
    x, w = matrices(2)

    def second_order(middle):
        return derivatives(middle(x @ w) @ w, [x, w], order=2)

    with emulate_tf32():
        assert same(
            second_order(strictly(lambda h: h[:, :].flip(0).cumsum(1))),
            second_order(lambda h: h[:, :].flip(0).cumsum(1)),
        )


def test_forces_taken_inside_a_region_train_strictly(strictly, reduced):
    x, w = matrices(2)

    def forces():
        return torch.autograd.grad(layer(x, w).sum(), x, create_graph=True)[0]

    assert_strict(lambda mark: derivatives(mark(forces)(), [w]), strictly, reduced)


def test_a_graph_may_be_used_twice(strictly, reduced):
    inputs = matrices(2)

    def compute(mark):
        loss = mark(layer)(*inputs).sum()
        return [*torch.autograd.grad(loss, inputs, retain_graph=True), *torch.autograd.grad(loss, inputs[1:])]

    assert_strict(compute, strictly, reduced)


def test_results_that_leave_by_a_side_door_are_covered(strictly, reduced):
    x, w = inputs = matrices(2)

    def compute(mark):
        kept, buffer = [], torch.zeros(2, 16, 16)

        def region():
            kept.append(layer(x, w))
            buffer[0] = x @ w
            buffer[1].add_(w @ x)

        mark(region)()
        return derivatives(kept[0] + buffer, inputs)

    assert_strict(compute, strictly, reduced)


def test_a_result_that_no_torch_operation_made_is_covered():
    inputs = matrices(2)
    exact = derivatives(ForeignProduct.apply(*inputs), inputs)
    with emulate_tf32():
        with strict_fp32():
            result = ForeignProduct.apply(*inputs)
        assert same(derivatives(result, inputs), exact)
        assert same(derivatives(strict_fp32(ForeignProduct.apply)(*inputs), inputs), exact)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_function_in_a_block_is_covered():
    inputs, scripted = matrices(2), torch.jit.CompilationUnit("def f(x, w):\n  return (x @ w).tanh() @ w\n").f
    with torch.jit.optimized_execution(False):
        exact = derivatives(scripted(*inputs), inputs)
        with emulate_tf32():
            with strict_fp32():
                result = scripted(*inputs)
            assert same(derivatives(result, inputs), exact)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_function_transforms_are_covered(transform, strictly):
    x, w = matrices(2, size=4)
    assert_strict(
        lambda mark: derivatives(transform(lambda x: mark(layer)(x, w).square().sum())(x), [w]), strictly, emulate_tf32
    )


@both_checkpoints
@pytest.mark.parametrize("where", ["inside", "around"])
def test_a_checkpoint_recomputes_strictly(where, reentrant, strictly, reduced):
    inputs, checkpointed = matrices(2), partial(checkpoint, use_reentrant=reentrant)

    def compute(mark):
        def function(x, w):
            return layer(x, w).sin()

        run = mark(partial(checkpointed, function)) if where == "inside" else partial(checkpointed, mark(function))
        return by_backward(run(*inputs), inputs)

    assert_strict(compute, strictly, reduced)


@both_checkpoints
@pytest.mark.parametrize("last", [False, True], ids=["region-in-the-middle", "region-last"])
def test_a_checkpoint_recomputes_the_code_around_a_region_as_it_first_ran(last, reentrant, strictly, reduced):
    inputs = matrices(4)

    def model(x, before, inside, after):
        return (
            strictly(layer)(x @ after @ before, inside) if last else sandwich(strictly(layer), x, before, inside, after)
        )

    with reduced():
        plain, checkpointed = model(*inputs), checkpoint(model, *inputs, use_reentrant=reentrant)
    with emulate_tf32():
        assert same(by_backward(checkpointed, inputs), by_backward(plain, inputs))


@both_checkpoints
def test_a_checkpoint_in_a_region_recomputes_from_16_bit_input(reentrant, strictly):
    x, w = matrices(2)
    half = x.detach().bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        result = strictly(lambda: checkpoint(layer, half, w, use_reentrant=reentrant))()
    assert same(by_backward(result, [half, w]), by_backward(layer(half.float(), w), [half, w]))


def test_a_region_may_run_inside_a_backward_pass(strictly, reduced):
    x, w = matrices(2)

    def compute(mark):
        hidden = x + 0
        hidden.register_hook(lambda gradient: mark(layer)(gradient, w).float())
        return derivatives(hidden, [x])

    assert_strict(compute, strictly, reduced)


def test_an_exception_in_backward_gives_everything_back(strictly, reduced):
    inputs = matrices(2)
    with reduced():
        before = derivatives(layer(*inputs), inputs)
        with pytest.raises(ArithmeticError) as kept_alive:
            strictly(Failing.apply)(*inputs).sum().backward()
        assert same(derivatives(layer(*inputs), inputs), before)
    assert kept_alive.traceback


def test_a_region_keeps_no_tensor_alive(strictly):
    x, w = matrices(2)
    gc.disable()
    try:
        hidden = x + 0
        reference, result = weakref.ref(hidden), strictly(layer)(hidden, w)
        del hidden, result
        assert reference() is None
    finally:
        gc.enable()


def test_a_long_region_forgets_the_tensors_that_died(strictly, reduced):
    x, w = inputs = matrices(2)

    def region(kept):
        kept.append(layer(x, w))
        for _ in range(5000):
            x.detach()

    def compute(mark):
        mark(region)(kept := [])
        return derivatives(kept[0], inputs)

    assert_strict(compute, strictly, reduced)
