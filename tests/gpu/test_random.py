"""Random draws on the device: replays leave the streams alone, and do not take other draws for errors."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.gpu.replays import Subject, assert_quiet, run, run_without_trace

pytestmark = pytest.mark.gpu
either_format = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])


class Noisy(Subject):
    def on_fit_start(self):
        self.generator = torch.Generator(self.device).manual_seed(1)

    def forward(self, x):
        return self.net(x + torch.randn_like(x) + torch.randn(x.shape, device=x.device, generator=self.generator))


class Dropping(Subject):
    def __init__(self, p):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 256), nn.Dropout(p), nn.Tanh(), nn.Linear(256, 8))


class Attending(Subject):
    def __init__(self, p):
        super().__init__()
        encoder = nn.TransformerEncoderLayer(256, 4, 256, p, activation="gelu")
        self.net = nn.Sequential(nn.Linear(8, 256), encoder, nn.Linear(256, 8))


@either_format
def test_cuda_random_streams_are_put_back(precision):
    assert_quiet(run_without_trace(Noisy, precision=precision))


@either_format
def test_cuda_random_streams_are_put_back_after_a_search(precision):
    assert run_without_trace(Noisy, fragile=True, precision=precision).report.diverged


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
@pytest.mark.parametrize("p", [0.02, 0.5], ids=["noise under the tolerance", "noise over it"])
@pytest.mark.parametrize("model", [Dropping, Attending])
def test_with_dropout_the_logged_errors_are_as_small_as_without(model, p, precision):
    plain, dropping = (run(partial(model, rate), shadow=True, precision=precision) for rate in (0.0, p))
    assert_quiet(dropping)
    without, given = (max(check.grad_error or 0 for check in one.report.checks) for one in (plain, dropping))
    assert 0 < given < 3 * without
