"""The device's kernels against the CPU's. On a real GPU these tests show that the stand-in mimics the right things."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_precision_guard import Policy, precision_policy

pytestmark = pytest.mark.gpu
CLOSE = {"rtol": 1e-3, "atol": 1e-3, "check_device": False}


@pytest.fixture(autouse=True)
def _fp32():
    with precision_policy("fp32"):
        yield


def with_gradients(function, inputs, device, dtype=None):
    inputs = [tensor.detach().to(device, dtype).requires_grad_() for tensor in inputs]
    result = function(*inputs)
    weights = torch.arange(result.numel()).sin().view(result.shape).to(result)
    return [result, *torch.autograd.grad(result, inputs, weights)]


def positive(matrix):
    return matrix @ matrix.mT + torch.eye(len(matrix), device=matrix.device)


OPERATIONS = {
    "eigh": (lambda a: torch.linalg.eigh(positive(a))[0], [(5, 5)]),
    "solve": (lambda a, b: torch.linalg.solve(positive(a), b), [(5, 5), (5, 2)]),
    "cholesky": (lambda a: torch.linalg.cholesky(positive(a)), [(5, 5)]),
    "svd": (lambda a: torch.linalg.svdvals(a), [(5, 3)]),
    "cdist": (torch.cdist, [(30, 3), (40, 3)]),
    "fft": (lambda a: torch.fft.rfft(a).conj().imag, [(3, 8)]),
    "grid_sample": (lambda a, grid: F.grid_sample(a, grid, align_corners=True), [(1, 2, 4, 4), (1, 3, 3, 2)]),
    "instance_norm": (F.instance_norm, [(2, 3, 5)]),
    "batch_norm": (lambda a, weight: F.batch_norm(a, None, None, weight, training=True), [(6, 3), (3,)]),
    "layer_norm": (lambda a, weight: F.layer_norm(a, [3], weight), [(6, 3), (3,)]),
    "rms_norm": (lambda a, weight: F.rms_norm(a, [3], weight), [(6, 3), (3,)]),
    "group_norm": (lambda a: F.group_norm(a, 2), [(2, 4, 5)]),
    "transposed convolution": (F.conv_transpose3d, [(1, 2, 3, 3, 3), (2, 2, 2, 2, 2), (2,)]),
    "indexing": (lambda a: a[a > 0].sum() + a[torch.tensor([2, 0])].sort()[0], [(3, 4)]),
    "a view in place": (lambda a: a.clone().T[1:].mul_(a.T[:1]).unfold(1, 2, 1), [(3, 4)]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_agree_with_the_cpu(name):
    function, shapes = OPERATIONS[name]
    inputs = [torch.randn(shape) for shape in shapes]
    found = with_gradients(function, inputs, "cuda")
    assert all(tensor.is_cuda for tensor in found)
    torch.testing.assert_close(found, with_gradients(function, inputs, "cpu"), **CLOSE)


def test_tensors_of_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    assert (torch.tensor(2.0) * torch.ones(2, device="cuda")).tolist() == [2, 2]


def test_writes_reach_views_and_count_once():
    base = torch.zeros(4, device="cuda")
    base[1:3].add_(1)
    torch.mul(base, 2, out=base)
    assert (base.tolist(), base._version) == ([0, 2, 2, 0], 2)
    assert torch.cat([base, base], out=base.new_empty(0)).tolist() == [0, 2, 2, 0] * 2


def test_tensors_can_be_saved_and_copied():
    file = io.BytesIO()
    torch.save(torch.arange(3, device="cuda"), file)
    loaded = copy.deepcopy(torch.load(io.BytesIO(file.getvalue())))
    assert (loaded.is_cuda, loaded.tolist()) == (True, [0, 1, 2])


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=["foreach", "fused"])
def test_a_scaled_adam_steps_and_skips_an_overflow(options):
    layer = nn.Linear(4, 4, device="cuda")
    optimizer, scaler = torch.optim.Adam(layer.parameters(), **options), torch.amp.GradScaler("cuda", init_scale=8)
    for factor, steps in [(1, True), (torch.inf, False)]:
        before = layer.weight.clone()
        with torch.autocast("cuda"):
            loss = layer(torch.ones(4, device="cuda")).sum() * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(layer.weight, before) != steps
    assert scaler.get_scale() == 4


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_runs(backend):
    def function(a, b):
        return F.scaled_dot_product_attention(a @ b, a, a).tanh()

    inputs = [torch.randn(1, 2, 8, 8), torch.randn(8, 8)]
    found = with_gradients(torch.compile(function, backend=backend, fullgraph=True), inputs, "cuda")
    torch.testing.assert_close(found, with_gradients(function, inputs, "cpu"), **CLOSE)


def lstm(inputs, *weights):
    rnn = nn.LSTM(64, 64, bias=False, device="cuda")
    flat = [own.detach().copy_(weight) for own, weight in zip(rnn.parameters(), weights, strict=True)]
    state = inputs.new_zeros(1, 64, 64)
    return torch.lstm(inputs, (state, state), flat, False, 1, 0.0, True, False, False)[0]


@pytest.mark.stand_in_only  # The flags only give permission, which a real library need not use.
@pytest.mark.parametrize(
    ("function", "shapes", "flag"),
    [
        (torch.matmul, [(2, 8, 8), (8, 8)], "matmul"),
        (F.linear, [(8, 8), (8, 8)], "matmul"),
        (F.conv2d, [(2, 4, 8, 8), (4, 4, 3, 3)], "conv"),
        (lambda x, weight: F.conv2d(x, weight, groups=4), [(2, 4, 8, 8), (4, 1, 3, 3)], None),
        (lstm, [(2, 64, 64), (256, 64), (256, 64)], "conv"),
    ],
    ids=["matmul", "linear", "convolution", "depthwise", "lstm"],
)
def test_forward_and_backward_round_by_their_own_flag(function, shapes, flag):
    inputs = [torch.randn(shape) / 8 for shape in shapes]
    exact = with_gradients(function, inputs, "cuda")
    for allowed, policy in [("matmul", Policy("tf32", "fp32")), ("conv", Policy("fp32", "tf32"))]:
        with precision_policy(policy):
            found = with_gradients(function, inputs, "cuda")
        assert {torch.equal(a, b) for a, b in zip(found, exact, strict=True)} == {allowed != flag}
        assert all((a - b).norm() < 2e-3 * b.norm() for a, b in zip(found, exact, strict=True))


def recur(module, device, packed=False):
    module = copy.deepcopy(module).to(device)
    inputs = torch.linspace(-2, 2, 3 * 4 * 8, device=device).sin().view(3, 4, 8).requires_grad_()
    if isinstance(module, nn.RNNCellBase):
        outputs = module(inputs[1], module(inputs[0]))
    elif packed:
        outputs = module(nn.utils.rnn.pack_padded_sequence(inputs, [3, 3, 2, 1]))
    else:
        outputs = module(inputs)
    outputs = [tensor for tensor in torch.utils._pytree.tree_leaves(outputs) if tensor is not None]
    outputs = [tensor for tensor in outputs if tensor.is_floating_point()]
    loss = sum(tensor.sin().sum() for tensor in outputs)
    return [*outputs, *torch.autograd.grad(loss, [inputs, *module.parameters()])]


@pytest.mark.filterwarnings("error:RNN module weights", "ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options", "packed"),
    [
        (nn.RNN, {"nonlinearity": "relu", "bias": False}, False),
        (nn.RNN, {"num_layers": 2, "batch_first": True}, False),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}, True),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 4}, False),
        (nn.LSTM, {"bidirectional": True}, True),
        (nn.RNNCell, {}, False),
        (nn.GRUCell, {}, False),
        (nn.LSTMCell, {}, False),
        (nn.LSTMCell, {"bias": False}, False),
    ],
)
def test_rnns_agree_with_the_cpu(kind, options, packed):
    module = kind(8, 8, **options)
    exact = recur(module, "cpu", packed)
    torch.testing.assert_close(recur(module, "cuda", packed), exact, **CLOSE)
    with torch.autocast("cuda"):
        mixed = recur(module, "cuda", packed)
    assert mixed[0].dtype == torch.float16
    torch.testing.assert_close(mixed, exact, rtol=0.05, atol=0.05, check_device=False, check_dtype=False)


@pytest.mark.filterwarnings("error:RNN module weights")
def test_rnn_weights_have_to_be_flat_with_room_for_two_biases():
    def run(buffer):
        inputs = torch.ones(1, 1, 8, device="cuda")
        torch.rnn_relu(inputs, inputs, buffer[:128].view(2, 8, 8).unbind(), False, 1, 0.0, False, False, False)

    run(torch.zeros(128 + 16, device="cuda"))
    with pytest.warns(UserWarning, match="single contiguous chunk"):
        run(torch.zeros(128 + 15, device="cuda"))
    module, inputs = copy.deepcopy(nn.GRU(8, 8, device="cuda")), torch.ones(1, 8, device="cuda")
    module.weight_hh_l0.data = module.weight_hh_l0.data.clone()
    with pytest.warns(UserWarning, match="single contiguous chunk"):
        module(inputs)
    module.flatten_parameters()
    module(inputs)


@pytest.mark.parametrize(
    ("backend", "dtype", "key_heads", "options"),
    [
        ("FLASH_ATTENTION", torch.float16, 4, {"is_causal": True}),
        ("FLASH_ATTENTION", torch.float16, 2, {"enable_gqa": True, "scale": 0.2}),
        ("EFFICIENT_ATTENTION", torch.float32, 4, {"is_causal": True}),
        ("EFFICIENT_ATTENTION", torch.float32, 4, {}),
    ],
)
def test_fused_attention_agrees_with_the_cpu(backend, dtype, key_heads, options):
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, **options)

    inputs = [torch.randn(1, heads, 1040, 8) for heads in (4, key_heads, key_heads)]
    inputs += [] if options else [torch.randn(1040, 1040)]
    with sdpa_kernel(getattr(SDPBackend, backend)):
        found = with_gradients(attend, inputs, "cuda", dtype)
    exact = with_gradients(attend, inputs, "cpu")
    torch.testing.assert_close(found, exact, rtol=0.02, atol=0.02, check_device=False, check_dtype=False)


@pytest.mark.stand_in_only  # A newer GPU may prefer cuDNN's kernel.
@pytest.mark.parametrize(
    ("dtype", "options", "kernel"),
    [
        (torch.bfloat16, {}, "Flash"),
        (torch.float32, {}, "Efficient"),
        (torch.bfloat16, {"attn_mask": True}, "Efficient"),
        (torch.float64, {}, None),
    ],
)
def test_attention_picks_its_kernel_as_cuda_does(dtype, options, kernel):
    x = torch.randn(1, 2, 8, 8, device="cuda", dtype=dtype, requires_grad=True)
    options = {name: torch.ones(8, 8, dtype=torch.bool, device="cuda") for name in options}
    node = F.scaled_dot_product_attention(x, x, x, **options).grad_fn.name()
    assert node.startswith(f"ScaledDotProduct{kernel}") if kernel else "ScaledDotProduct" not in node


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_flash_attention_refuses_float32():
    x = torch.randn(1, 2, 8, 8, device="cuda")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available kernel"):
        F.scaled_dot_product_attention(x, x, x)
