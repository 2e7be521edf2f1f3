"""Healthy models whose readings are over tolerance. The second opinions excuse them, and no more."""

import pytest
import torch
from torch import nn

from lightning_precision_guard import audit
from tests.helpers import Healthy, batch, fit, tf32_guard


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64))

    def forward(self, x):
        return (x + nn.functional.batch_norm(self.body(x), None, None, training=True)).relu()


class Prompted(Healthy):
    """All that trains starts at zero, before a deep frozen network."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 64), *(Block() for _ in range(24)), nn.Linear(64, 8))
        self.net.requires_grad_(False)
        self.prompt = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return self.net(x * (1 + self.prompt))


def test_a_frozen_backbone_counts_in_the_control():
    guard = tf32_guard()
    assert fit(Prompted(), guard, precision="bf16-mixed") == []
    assert max(check.grad_error for check in guard.report.checks) > 0.3


@pytest.mark.parametrize("seed", range(3))
def test_a_value_that_is_zero_by_construction(seed):
    torch.manual_seed(seed)
    layer = nn.Linear(8, 8)

    def mean_advantage(x):
        values = layer(x)
        return ((values - values.mean()) / values.std()).mean()

    with torch.no_grad():
        report = audit(mean_advantage, batch(seed=seed)[0], autocast=torch.bfloat16)
    assert not report.diverged


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 16), nn.Linear(8, 16 * 8)

    def forward(self, x):
        return self.experts(x).view(-1, 16, 8)[torch.arange(len(x)), self.gate(x).argmax(-1)]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, 32), nn.Linear(32, 1000)

    def forward(self, x):
        tokens = [(x[:4, 0].abs() * 200).long()]
        for _ in range(20):
            tokens.append(self.head(self.embedding(tokens[-1])).argmax(-1))
        return torch.stack(tokens, 1)


@pytest.mark.parametrize("make", [Experts, Decoder])
def test_a_near_tie_that_falls_the_other_way(make):
    reports = []
    for seed in range(20):
        torch.manual_seed(seed)
        with torch.no_grad():
            reports.append(audit(make(), batch(128, seed)[0], autocast=torch.bfloat16))
    assert max(report.checks[0].metric_errors["output"] for report in reports) > 0.05
    assert not any(report.diverged for report in reports)


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(torch.rand(1, 8), requires_grad=False)

    def forward(self, positions):
        return (positions @ self.frequencies).cos()


def test_the_rounding_of_a_frozen_constant_is_not_excused():
    torch.manual_seed(0)
    assert audit(Rotation(), torch.arange(2000.0)[:, None]).diverged


def test_wrong_indices_are_not_excused():
    torch.manual_seed(0)
    codebook = nn.Embedding.from_pretrained(100 + torch.randn(64, 8), freeze=False)

    def nearest(points):
        return (codebook.weight.square().sum(1) - 2 * points @ codebook.weight.T).argmin(1)

    assert audit(nearest, 100 + torch.randn(256, 8)).diverged


class Pose(Healthy):
    """The large constant that rounding ruins is itself a weight, so weight noise moves the step just as far."""

    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8))
        self.origin = nn.Parameter(torch.linspace(3001, 3003, 8)[None])

    def loss(self, x, y):
        place = torch.ones(len(x), 1) @ self.origin
        target = (y + place - torch.linspace(3001, 3003, 8)).detach()
        errors = (self(x) - target).square().mean() + 0 * self.origin.sum()
        return errors - errors.detach() + 1


def test_an_error_that_a_cheap_line_removes_is_not_excused_as_noise():
    guard = tf32_guard(emulate=True)
    (warning,) = fit(Pose(32), guard)
    assert 0.1 < guard.report.checks[0].grad_error < 2
    assert "place = " in str(warning)


def test_a_tolerance_of_the_users_is_the_limit():
    excused, held = tf32_guard(), tf32_guard(grad_tolerance=0.3)
    assert [len(fit(Prompted(), guard, precision="bf16-mixed")) for guard in (excused, held)] == [0, 1]
    worst = max(excused.report.checks, key=lambda check: check.grad_error)
    assert worst.limits["gradient"].value > worst.grad_error > worst.grad_tolerance
    assert worst.limits["gradient"].reason in str(excused.report)
    assert {check.limits["gradient"].value for check in held.report.checks} == {0.3}


class Jittery(Healthy):
    """Its loss has a term that any change of the outputs draws anew, however small the change is."""

    def loss(self, x, y):
        jitter = torch.sin(1e12 * self(x).detach().double().sum()).float()
        return super().loss(x, y) + jitter


@pytest.mark.parametrize(("tolerance", "warnings"), [(None, 0), (0.1, 1)])
def test_a_loss_that_is_as_noisy_in_fp32_is_excused(tolerance, warnings):
    guard = tf32_guard(emulate=True, check_every_n_steps=1, loss_tolerance=tolerance)
    assert len(fit(Jittery(), guard, max_epochs=3)) == warnings
    assert ("FP32's own rounding moves it" in str(guard.report)) == (tolerance is None)
