"""The terms of the verdict that no case of the zoo needs. Each decides a real run, which goes wrong without it."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_precision_guard import audit
from lightning_precision_guard._check import verdict
from tests.helpers import Healthy, guard_warnings, make_trainer, tf32_guard


def validation_differs(score, batches):
    """Validates after each step, on the next of ``batches``."""

    class Scored(Healthy):
        def validation_step(self, _):
            self.log("score", score(batches[self.global_step - 1]), batch_size=1)

    guard, once = tf32_guard(emulate=True), DataLoader([(torch.ones(2, 8),) * 2], None)
    with guard_warnings():
        make_trainer(guard, max_epochs=len(batches)).fit(Scored(), once, once)
    return guard.report.diverged


def rounded(x):
    return (x[:, None] @ torch.ones(1, 1))[:, 0]


def critic_gap(gaps):
    """The difference of two means near 1, of which rounding lowers the first by 0.0003."""
    return validation_differs(
        lambda gap: rounded(torch.full((4,), 1.0003)).mean() - (1.0003 - gap), [torch.tensor(gap) for gap in gaps]
    )


def crosses_zero():
    return critic_gap([0.2, -0.1, 0.002, -0.002, 0.002, -0.002, 0.002])


def has_easy_batches():
    return critic_gap([0.2, 0.2, 0.0002, 0.2])


def one_flip_in_eight():
    scores = torch.tensor([1.0002, 2, 2, 2, 0, 0, 0, 0])
    return validation_differs(lambda scores: (rounded(scores) > 1).float().mean(), [scores] * 6)


def flips_one_way():
    scores = torch.tensor([1.0002] * 8 + [2.0] * 92 + [0.0] * 100)
    return validation_differs(lambda scores: (rounded(scores) > 1).float().mean(), [scores] * 6)


def flips_that_multiply():
    cells = torch.tensor([4095.9, 100.5, 200.5, 300.5])
    return validation_differs(lambda cells: 0.01 + (rounded(cells).floor() - cells.floor()).abs().mean(), [cells] * 6)


class Offset(nn.Module):
    """Its weight is the large constant at fault, and its one matmul is all of its work."""

    def __init__(self, is_loss):
        super().__init__()
        self.origin, self.is_loss = nn.Parameter(torch.full((8,), 30007.0)), is_loss

    def forward(self):
        residual = rounded(self.origin) - 30006
        return 1 + (loss := residual.square().sum()) - loss.detach() if self.is_loss else residual


def trainable_constant(is_loss):
    return audit(Offset(is_loss)).diverged


@pytest.mark.parametrize(
    ("run", "diverges", "without"),
    [
        (crosses_zero, False, {"RECENT_SIZES": 3}),
        (has_easy_batches, False, {"MEDIAN_OF": 1}),
        (one_flip_in_eight, False, {"FEW_FLIPS": 0}),
        (flips_one_way, True, {"FEW_FLIPS": 100}),
        (flips_that_multiply, True, {"MOST_FROM_FLIPS": math.inf}),
        (lambda: trainable_constant(True), True, {"MOST_NOISE": {**verdict.MOST_NOISE, "gradient": math.inf}}),
        (lambda: trainable_constant(False), True, {"MOST_NOISE": {**verdict.MOST_NOISE, "array": math.inf}}),
    ],
)
def test_the_term_decides_the_run(run, diverges, without, monkeypatch):
    assert run() == diverges
    for name, value in without.items():
        monkeypatch.setattr(verdict, name, value)
    monkeypatch.setattr("lightning_precision_guard._check.noise_tests.MOST_NOISE", verdict.MOST_NOISE)
    assert run() != diverges
