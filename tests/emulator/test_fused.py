"""Fused CPU kernels agree with the same work done by separate matmuls."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_precision_guard import emulate_tf32, precision_policy


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def distance(results, references):
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(results, references, strict=True))


def with_gradients(outputs, inputs, backward_policy="inherit"):
    with precision_policy(backward_policy):
        return *outputs, *torch.autograd.grad(sum(output.sin().sum() for output in outputs), inputs)


def attend(backend, key_heads=4, backward_policy="inherit", **options):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 7, heads, 8, requires_grad=True).transpose(1, 2) for heads in (4, key_heads, key_heads)]
    with sdpa_kernel(backend):
        return with_gradients([F.scaled_dot_product_attention(*inputs, **options)], inputs, backward_policy)


ATTENTION = {
    "plain": {},
    "causal": {"is_causal": True},
    "scaled": {"scale": 0.7},
    "bias": {"attn_mask": torch.linspace(-1, 1, 49).view(7, 7)},
    "a row with no key": {"attn_mask": torch.ones(7, 7, dtype=torch.bool).tril(-1)},
    "grouped": {"key_heads": 2, "enable_gqa": True},
}


@pytest.mark.filterwarnings("ignore:.*(fused|Flash|flash).*")
@pytest.mark.parametrize("name", ATTENTION)
def test_flash_attention_rounds_like_the_math_back_end(name):
    try:
        exact = attend(SDPBackend.FLASH_ATTENTION, **ATTENTION[name])
    except RuntimeError:
        pytest.skip("this torch's fused kernel does not take these options")
    with emulate_tf32():
        fused, separate = (attend(kind, **ATTENTION[name]) for kind in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH))
        mixed = attend(SDPBackend.FLASH_ATTENTION, backward_policy="fp32", **ATTENTION[name])
    assert distance(fused, separate) < 5e-5 < distance(fused, exact)
    assert distance(mixed, exact) < 5e-3
    assert [result.stride() for result in fused] == [result.stride() for result in exact]


def test_long_sequences_are_attended_a_part_of_the_batch_at_a_time(monkeypatch):
    mask = torch.randn(2, 1, 1, 7)
    with emulate_tf32():
        whole = attend(SDPBackend.FLASH_ATTENTION, attn_mask=mask)
        monkeypatch.setattr("lightning_precision_guard._emulator.fused_attention._SCORES_AT_ONCE", 1)
        assert distance(attend(SDPBackend.FLASH_ATTENTION, attn_mask=mask), whole) < 5e-5


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"batch_first": True}, {"bidirectional": True}], ids=str)
def test_the_fused_lstm_rounds_like_the_plain_one(options, monkeypatch):
    lstm = nn.LSTM(6, 5, 2, **options)
    x, (hidden, cell) = torch.randn(3, 3, 6), torch.randn(2, 2 + 2 * lstm.bidirectional, 3, 5)
    inputs = [tensor.requires_grad_() for tensor in (x, hidden, cell, *lstm.parameters())]

    def run(backward_policy="inherit"):
        output, state = lstm(x, (hidden, cell))
        return with_gradients([output, *state], inputs, backward_policy)

    exact = run()
    with emulate_tf32():
        fused, mixed = run(), run("fp32")
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        separate = run()
    assert distance(fused, separate) < 5e-5 < distance(fused, exact)
    assert distance(mixed, exact) < 5e-3


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)


FAST_PATHS = {
    "attention": (lambda: nn.MultiheadAttention(16, 2, batch_first=True), lambda net, x: net(x, x, x)[0]),
    "encoder": (encoder, lambda net, x: net(x)),
    "padded": (encoder, lambda net, x: net(x, src_key_padding_mask=torch.arange(5) >= torch.tensor([[5], [3]]))),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
@pytest.mark.parametrize("no_grad", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", FAST_PATHS)
def test_the_fast_paths_of_evaluation_follow_the_matmul_flag(name, no_grad):
    build, call = FAST_PATHS[name]
    net, x = build().eval(), torch.randn(2, 5, 16)
    with no_grad():
        exact = call(net, x)
        with emulate_tf32():
            assert 1e-5 < distance([call(net, x)], [exact]) < 5e-3
        with emulate_tf32("fp32"):
            assert torch.equal(call(net, x), exact)
