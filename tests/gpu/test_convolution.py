"""cuDNN's convolutions, which have a flag of their own and a cache of plans."""

import copy

import pytest
import torch
from torch import nn

from lightning_precision_guard import Policy, precision_policy, strict_fp32
from tests.gpu.training import (
    RIGHT,
    WIDTH,
    WRONG,
    Convolutional,
    FragileConvolution,
    assert_checked_and_silent,
    assert_cured,
    assert_named,
    assert_same_bits,
    fit,
)
from tests.helpers import tf32_guard

pytestmark = pytest.mark.gpu

# TF32 gives about 3e-4, and FP32 up to about 1e-5 with Winograd's algorithm.
BETWEEN_FP32_AND_TF32 = 1e-4
SHAPES = {nn.Conv1d: [256], nn.Conv2d: [16, 16], nn.Conv3d: [6, 6, 6], nn.ConvTranspose2d: [16, 16]}


@pytest.fixture(params=[False, True], ids=["heuristics", "benchmark"])
def cudnn_benchmark(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", request.param)


def errors(kind, mark=lambda function: function):
    """Returns the relative errors, against float64, of a layer's output, input gradient and weight gradient."""
    torch.manual_seed(0)
    layer, (x, gradient) = kind(WIDTH, WIDTH, 3, padding=1, bias=False), torch.randn(2, 8, WIDTH, *SHAPES[kind])

    def results(**where):
        own, inputs = copy.deepcopy(layer).to(**where), x.to(**where).requires_grad_()
        output = mark(own.forward)(inputs)
        output.backward(gradient.to(**where))
        return [tensor.detach().cpu().double() for tensor in (output, inputs.grad, own.weight.grad)]

    pairs = zip(results(device="cuda"), results(dtype=torch.float64), strict=True)
    return [((found - exact).norm() / exact.norm()).item() for found, exact in pairs]


@pytest.mark.parametrize("conv", ["tf32", "fp32"])
def test_a_convolution_follows_its_own_flag(conv):
    with precision_policy(Policy(matmul="fp32" if conv == "tf32" else "tf32", conv=conv)):
        assert (max(errors(nn.Conv2d)) > BETWEEN_FP32_AND_TF32) == (conv == "tf32")


@pytest.mark.parametrize("kind", SHAPES)
def test_a_strict_convolution_does_not_reuse_the_tf32_plan(kind, cudnn_benchmark):
    with precision_policy("tf32"):
        errors(kind)
        assert max(errors(kind, strict_fp32)) < BETWEEN_FP32_AND_TF32


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_checks_are_silent_and_change_no_bit(layout, precision, cudnn_benchmark, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    guard = tf32_guard()
    off, on = (
        fit(Convolutional, one, prepare=lambda model: model.to(memory_format=layout), precision=precision)
        for one in (tf32_guard(shadow=False), guard)
    )
    assert_checked_and_silent(on, guard.report)
    assert_same_bits(on.state, off.state)


def test_a_fault_under_torchs_default_flags_is_named():
    guard = tf32_guard("inherit")
    run = fit(FragileConvolution, guard)
    assert_named(run, guard.report, FragileConvolution.culprit)
    assert min(run.loss_errors) > WRONG


@pytest.mark.parametrize("reaction", ["pin", "fallback"])
def test_a_fault_is_cured(reaction):
    guard = tf32_guard(on_divergence=reaction)
    assert_cured(fit(FragileConvolution, guard), guard.report, reaction)


def test_a_policy_can_keep_only_convolutions_in_fp32():
    guard = tf32_guard(Policy(matmul="tf32", conv="fp32"))
    run = fit(FragileConvolution, guard)
    assert_checked_and_silent(run, guard.report)
    assert max(run.loss_errors) < RIGHT
