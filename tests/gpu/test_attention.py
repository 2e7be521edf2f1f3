"""Attention is checked with its fused kernels, which keep no table of scores, and some of which refuse float32."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from lightning_precision_guard import PrecisionGuard
from tests import cuda_stand_in
from tests.gpu import training
from tests.gpu.training import WIDTH, assert_checked_and_silent, assert_named, fit

pytestmark = pytest.mark.gpu
BF16 = {"precision": "bf16-mixed"}
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Attention(nn.Module):
    def __init__(self, backends=None, key_heads=4, dropout=0.0):
        super().__init__()
        self.backends, self.key_heads, self.dropout, self.mix = backends, key_heads, dropout, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query = dropout(self.mix(x), self.dropout).view(1, len(x), 4, -1).transpose(1, 2)
        key = query[:, : self.key_heads]
        with sdpa_kernel(self.backends) if self.backends else nullcontext():
            output = scaled_dot_product_attention(query, key, key, None, self.dropout, enable_gqa=self.key_heads < 4)
        return output.transpose(1, 2).flatten(2)[0]


def attending(base, tokens=128, **options):
    members = {"network": lambda self: Attention(**options), "batch_shape": (tokens, WIDTH)}
    return lambda: type("Attending", (base,), members)()  # A class would get a float64 twin on the CPU.


def test_a_kernel_without_float32_stays_in_16_bits_and_is_named():
    run = fit(attending(training.Healthy, backends=[SDPBackend.FLASH_ATTENTION]), guard := PrecisionGuard(), **BF16)
    assert_checked_and_silent(run, guard.report)
    assert all(0 < check.grad_error < 0.05 for check in guard.report.checks)
    assert guard.report.unchecked == [
        "scaled_dot_product_attention refuses float32, so it stays in bf16 in the FP32 reference"
    ]


@pytest.mark.parametrize("backends", [FUSED[:1], FUSED], ids=["flash", "flash or efficient"])
def test_a_fault_beside_a_chosen_kernel_is_named(backends):
    model = attending(training.FragileModule, backends=backends, dropout=0.1)
    assert_named(fit(model, guard := PrecisionGuard(), max_steps=1, **BF16), guard.report, "variance")


@pytest.mark.parametrize("options", [{}, {"dropout": 0.1}, {"key_heads": 2}], ids=str)
def test_a_suspect_reading_needs_no_table_of_scores(options):
    # CUDA's allocator reserves 20 MB for any request of 1 to 10 MB, so a table has to be far larger than that.
    tokens = 1024 if cuda_stand_in.is_active() else 4096
    model, guard = attending(training.FragileModule, tokens, **options), PrecisionGuard(on_divergence="pin")
    fit(training.Healthy, max_steps=1, **BF16)  # cuBLAS makes its workspace.
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 0.9 * 4 * tokens**2 * 4
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    assert_named(fit(model, guard, max_steps=1, **BF16), guard.report, "variance")
    assert [check.batch_share for check in guard.report.checks] == [1]


@pytest.mark.parametrize("recomputed", [False, True])
def test_the_masks_of_fused_attention_add_no_error(recomputed):
    class Encoding(training.Healthy):
        def network(self):
            return nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, dropout=0.3, activation="gelu")

        def residual(self, x, y):
            return (checkpoint(self.net, x, use_reentrant=False) if recomputed else self.net(x)) - y

    assert_checked_and_silent(fit(Encoding, guard := PrecisionGuard(), **BF16), guard.report)
    assert all(0 < check.grad_error < 0.03 for check in guard.report.checks)
