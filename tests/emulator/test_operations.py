"""Which operations are rounded, in which direction, under which flag."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from lightning_precision_guard import Policy, emulate_tf32, precision_policy
from lightning_precision_guard._emulator.rounding import Rounding

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype", "ignore:.*is deprecated")

nearest = Rounding("nearest")
ONLY = {"matmul": Policy("tf32", "fp32"), "conv": Policy("fp32", "tf32")}
SQUARE, BATCH, IMAGE = (8, 8), (3, 8, 8), (2, 4, 6, 6)


def layer(kind, *args, call=lambda module, x: module(x), **kwargs):
    def run(x):
        torch.manual_seed(1)
        result = call(kind(*args, **kwargs), x)
        return result[0] if isinstance(result, tuple) else result

    return run


def packed(module, x):
    return module(pack_padded_sequence(x, [3] * 4 + [2] * 4))[0].data


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def positive(a):
    return (a + a.mT) / 2 + 8 * torch.eye(8)


MATMUL = {
    "mm": (torch.mm, SQUARE, SQUARE),
    "bmm": (torch.bmm, BATCH, BATCH),
    "addmm": (torch.addmm, SQUARE, SQUARE, SQUARE),
    "addbmm": (torch.addbmm, SQUARE, BATCH, BATCH),
    "baddbmm": (torch.baddbmm, BATCH, BATCH, BATCH),
    "addmm_": (lambda c, a, b: c.clone().addmm_(a, b), SQUARE, SQUARE, SQUARE),
    "addbmm_": (lambda c, a, b: c.clone().addbmm_(a, b), SQUARE, BATCH, BATCH),
    "baddbmm_": (lambda c, a, b: c.clone().baddbmm_(a, b), BATCH, BATCH, BATCH),
    "linear": (F.linear, BATCH, SQUARE, (8,)),
    "vector @ matrix": (torch.matmul, (8,), SQUARE),
    "einsum": (lambda a, b: torch.einsum("bij,bkj->bik", a, b), BATCH, BATCH),
    "tensordot": (torch.tensordot, BATCH, (8, 8, 2)),
    "multi_dot": (lambda *matrices: linalg.multi_dot(matrices), SQUARE, SQUARE, SQUARE),
    "complex": (lambda a, b: torch.view_as_real(torch.complex(a, b) @ torch.complex(b, a).mH), SQUARE, SQUARE),
    "cdist": (torch.cdist, (26, 4), (5, 4)),
    "affine_grid": (lambda theta: F.affine_grid(theta, IMAGE, align_corners=False), (2, 2, 3)),
    "bilinear": (F.bilinear, SQUARE, SQUARE, BATCH),
    "cov": (torch.cov, SQUARE),
    "conv_tbc": (torch.conv_tbc, BATCH, (2, 8, 4), (4,)),
    "attention": (F.scaled_dot_product_attention, IMAGE, IMAGE, IMAGE),
    "attention with dropout": (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), IMAGE),
    "RNNCell": (layer(nn.RNNCell, 8, 8), SQUARE),
    "GRUCell": (layer(nn.GRUCell, 8, 8), SQUARE),
    "LSTMCell": (layer(nn.LSTMCell, 8, 8), SQUARE),
}
CONV = {
    "conv1d": (F.conv1d, BATCH, (4, 8, 3), (4,)),
    "conv2d": (F.conv2d, IMAGE, (5, 4, 3, 3)),
    "conv3d": (F.conv3d, (1, *IMAGE), (3, 2, 2, 2, 2)),
    "same padding": (lambda x, w: F.conv2d(x, w, padding="same"), IMAGE, (5, 4, 3, 3)),
    "one channel": (F.conv2d, (2, 1, 6, 6), (1, 1, 3, 3)),
    "grouped": (lambda x, w: F.conv2d(x, w, groups=2), IMAGE, (4, 2, 3, 3)),
    "transposed": (F.conv_transpose2d, IMAGE, (4, 5, 3, 3)),
    "transposed depthwise": (lambda x, w: F.conv_transpose2d(x, w, groups=4), IMAGE, (4, 1, 3, 3)),
    "channels-last depthwise": (lambda x, w: F.conv2d(channels_last(x), w, groups=4), IMAGE, (4, 1, 3, 3)),
    "RNN": (layer(nn.RNN, 8, 8), BATCH),
    "RNN with ReLU": (layer(nn.RNN, 8, 8, nonlinearity="relu"), BATCH),
    "GRU": (layer(nn.GRU, 8, 8, 2, batch_first=True, dropout=0.5), BATCH),
    "LSTM": (layer(nn.LSTM, 8, 8, 2, bidirectional=True, dropout=0.5), BATCH),
    "packed LSTM": (layer(nn.LSTM, 8, 8, call=packed), BATCH),
}
ELIGIBLE = MATMUL | CONV
EXEMPT = {
    "mv": (torch.matmul, SQUARE, (8,)),
    "addmv": (torch.addmv, (8,), SQUARE, (8,)),
    "dot": (torch.dot, (8,), (8,)),
    "outer": (torch.outer, (8,), (8,)),
    "complex vecdot": (lambda a, b: linalg.vecdot(torch.complex(a, b), torch.complex(b, a)).imag, SQUARE, SQUARE),
    "small cdist": (torch.cdist, (25, 4), (5, 4)),
    "cdist with p=1": (lambda a, b: torch.cdist(a, b, p=1), (30, 4), (30, 4)),
    "depthwise 1d": (lambda x, w: F.conv1d(x, w, groups=8), BATCH, (8, 1, 3)),
    "depthwise 2d": (lambda x, w: F.conv2d(x, w, groups=4), IMAGE, (8, 1, 3, 3)),
    "float64": (lambda a, b: a.double() @ b.double(), SQUARE, SQUARE),
    "bfloat16": (lambda a, b: a.bfloat16() @ b.bfloat16(), SQUARE, SQUARE),
    "float16": (lambda a, b: a.half() @ b.half(), SQUARE, SQUARE),
    "matrix_exp": (linalg.matrix_exp, SQUARE),
    "pinv": (linalg.pinv, SQUARE),
    "complex pinv": (lambda a, b: linalg.pinv(torch.complex(a, b)).imag, SQUARE, SQUARE),
    "svdvals": (linalg.svdvals, SQUARE),
    "eigvalsh": (linalg.eigvalsh, SQUARE),
    "subtract": (lambda a: torch.subtract(a, 2), SQUARE),
    "solve": (linalg.solve, SQUARE, SQUARE),
    "solve_triangular": (lambda a, b: linalg.solve_triangular(a, b, upper=True), SQUARE, SQUARE),
    "triangular_solve": (lambda a, b: torch.triangular_solve(a, b)[0], SQUARE, SQUARE),
    "cholesky": (lambda a: linalg.cholesky(positive(a)), SQUARE),
    "cholesky_solve": (torch.cholesky_solve, SQUARE, SQUARE),
    "cholesky_inverse": (torch.cholesky_inverse, SQUARE),
    "det": (linalg.det, SQUARE),
    "eig": (lambda a: linalg.eig(a)[1].abs(), SQUARE),
    "eigh": (lambda a: linalg.eigh(a)[1].abs(), SQUARE),
    "svd": (lambda a: linalg.svd(a)[0].abs(), SQUARE),
    "qr": (lambda a: linalg.qr(a)[0], SQUARE),
    "lu": (lambda a: linalg.lu(a)[2], SQUARE),
    "lu_factor and lu_solve": (lambda a, b: linalg.lu_solve(*linalg.lu_factor(a), b), SQUARE, SQUARE),
    "lstsq": (lambda a, b: linalg.lstsq(a, b, driver="gels")[0], (8, 4), SQUARE),
}
BACKWARD_ONLY = {
    "inv": (lambda a: linalg.inv(positive(a)), SQUARE),
    "matrix_power": (lambda a: torch.matrix_power(a, 3), SQUARE),
    "linalg.matrix_power": (lambda a: linalg.matrix_power(a, 3), SQUARE),
}
ALL = ELIGIBLE | EXEMPT | BACKWARD_ONLY


def forward(name):
    function, *shapes = ALL[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=torch.is_grad_enabled()) for shape in shapes]
    return function(*inputs), inputs


def backward(output, inputs, **options):
    torch.manual_seed(2)
    gradients = torch.autograd.grad(output, inputs, torch.randn_like(output), **options)
    return torch.cat([gradient.flatten() for gradient in gradients])


def both(name):
    output, inputs = forward(name)
    return output, backward(output, inputs)


def inferred(name):
    with torch.inference_mode():
        return forward(name)[0]


def is_rounded(result, exact):
    """More than another order of summing explains, and less than a wrong formula would give."""
    return 1e-5 < (result - exact).norm() / exact.norm() < 1e-2


def flag_of(name):
    return "conv" if name in CONV else "matmul"


@pytest.mark.parametrize("name", ELIGIBLE)
def test_forward_is_rounded_under_its_own_flag(name):
    with emulate_tf32(ONLY[flag_of(name)]):
        trained, tested = forward(name)[0], inferred(name)
    assert is_rounded(trained, forward(name)[0])
    assert is_rounded(tested, inferred(name))
    assert trained.stride() == forward(name)[0].stride()


@pytest.mark.parametrize("name", ELIGIBLE | BACKWARD_ONLY)
def test_backward_reads_its_own_flag_when_it_runs(name):
    with emulate_tf32("fp32"):
        output, inputs = forward(name)
        with precision_policy(ONLY[flag_of(name)]):
            gradient = backward(output, inputs)
    assert is_rounded(gradient, both(name)[1])


@pytest.mark.parametrize("name", ELIGIBLE)
@pytest.mark.parametrize("other_flag", [False, True])
def test_without_its_flag_nothing_changes(name, other_flag):
    with emulate_tf32(ONLY["matmul" if name in CONV else "conv"] if other_flag else "fp32"):
        results = *both(name), inferred(name)
    assert all(map(torch.equal, results, (*both(name), inferred(name))))


@pytest.mark.parametrize("name", ["mm", "baddbmm", "conv2d", "transposed", "GRU", "LSTM"])
def test_double_backward_follows_the_same_flag(name):
    def second_derivative(policy):
        with emulate_tf32("fp32"):
            output, inputs = forward(name)
            gradient = backward(output.sin(), inputs, create_graph=True)
            with precision_policy(policy):
                return backward(gradient, inputs)

    exact = second_derivative("fp32")
    assert is_rounded(second_derivative(ONLY[flag_of(name)]), exact)
    assert torch.equal(second_derivative(ONLY["matmul" if name in CONV else "conv"]), exact)


@pytest.mark.parametrize("name", EXEMPT)
def test_exempt_operations_are_untouched(name):
    with emulate_tf32():
        results = *both(name), inferred(name)
    assert all(map(torch.equal, results, (*both(name), inferred(name))))


@pytest.mark.parametrize("name", BACKWARD_ONLY)
def test_the_forward_pass_of_inv_and_matrix_power_is_untouched(name):
    with emulate_tf32():
        results = forward(name)[0], inferred(name)
    assert all(map(torch.equal, results, (forward(name)[0], inferred(name))))


@pytest.mark.parametrize("name", ["attention with dropout", "GRU", "LSTM"])
def test_the_same_random_numbers_are_drawn(name):
    def state_after():
        forward(name)
        return torch.get_rng_state()

    with emulate_tf32():
        state = state_after()
    assert torch.equal(state, state_after())


@pytest.mark.parametrize("name", ["conv2d", "GRU", "LSTM"])
def test_without_cudnn_the_matmul_flag_rules(name, monkeypatch):
    exact = forward(name)[0]
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    with emulate_tf32(ONLY["matmul"]):
        assert is_rounded(forward(name)[0], exact)
    with emulate_tf32(ONLY["conv"]):
        assert torch.equal(forward(name)[0], exact)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("function", [torch.mm, torch.matmul, F.linear])
def test_out_variants(function, inference):
    a, b, out = torch.randn(3, 8, 8)
    with emulate_tf32(), torch.inference_mode(inference):
        function(a, b, out=out)
    assert torch.equal(out, function(nearest(a), nearest(b)))


def test_an_addend_is_not_rounded():
    a, b, c = torch.randn(3, 8, 8)
    with emulate_tf32():
        result = torch.addmm(c, a, b, beta=2, alpha=3)
    assert torch.equal(result, torch.addmm(c, nearest(a), nearest(b), beta=2, alpha=3))


def test_a_convolution_rounds_all_but_its_bias():
    def run(x, weight, gradient):
        inputs = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
        output = F.conv2d(*inputs)
        return output, *torch.autograd.grad(output, inputs, gradient)

    operands, bias = (torch.randn(IMAGE), torch.randn(5, 4, 3, 3), torch.randn(2, 5, 4, 4)), torch.randn(5)
    with emulate_tf32():
        *results, for_bias = run(*operands)
    torch.testing.assert_close(results, run(*map(nearest, operands))[:3], rtol=0, atol=1e-5)
    assert torch.equal(for_bias, operands[2].sum((0, 2, 3)))


def test_matmuls_around_an_rnn_keep_their_own_flag():
    x, weight, gru = torch.randn(BATCH), torch.randn(SQUARE, requires_grad=True), nn.GRU(8, 8)
    with emulate_tf32(ONLY["conv"]):
        hidden = x @ weight
        for_hidden, for_weight = torch.autograd.grad(gru(hidden)[0].sum(), [hidden, weight])
    assert torch.equal(for_weight, torch.autograd.grad(x @ weight, weight, for_hidden)[0])


@pytest.mark.parametrize("last", [lambda x: linalg.solve(x, x.T), layer(nn.LSTM, 8, 8)], ids=["solve", "LSTM"])
def test_recomputation_inside_a_node_with_another_flag_repeats_the_forward_pass(last):
    def block(x):
        return last((x @ x).sin()).sum()

    x = torch.randn(SQUARE, requires_grad=True)
    with emulate_tf32(ONLY["matmul"]):
        direct, recomputed = block(x), checkpoint(block, x, use_reentrant=False)
        assert torch.equal(*torch.autograd.grad(direct, x), *torch.autograd.grad(recomputed, x))
