"""Results that any change of the last bits would alter are no fault, and a fault among them is still found."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_precision_guard import PrecisionGuard
from tests.helpers import Healthy, fit, guard_warnings, make_trainer, tf32_guard

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
WORDS = 4096


def from_all(logits):
    return torch.multinomial(logits.softmax(-1), 500, replacement=True)


def from_nucleus(logits):
    probabilities, words = logits.softmax(-1).sort(descending=True)
    is_kept = probabilities.float().cumsum(-1) - probabilities < 0.9
    return words.gather(-1, torch.multinomial(probabilities * is_kept, 500, replacement=True))


class Samples(Healthy):
    def __init__(self, sample, offset):
        super().__init__()
        self.sample, self.offset = sample, offset
        self.embed, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)

    def predict_step(self, words, batch_idx):
        for _ in range(3):
            drawn = self.sample(2 * self.head(self.embed(words)) + self.offset)
            words = drawn[:, 0]
        return drawn


@pytest.mark.parametrize("sample", [from_all, from_nucleus])
@pytest.mark.parametrize(("offset", "is_fault"), [(4, False), (1000, True)])
def test_sampled_tokens_are_judged_by_their_probabilities(sample, offset, is_fault):
    guard = PrecisionGuard()
    with guard_warnings():
        make_trainer(guard, precision="bf16-mixed").predict(Samples(sample, offset), DataLoader(range(16), 4))
    assert guard.report.checks[0].metric_errors["output"] > 0.05
    assert guard.report.diverged == is_fault


class LowRank(torch.optim.Optimizer):
    """It normalises each gradient in a basis with more directions than the gradient has."""

    def step(self, closure):
        closure()
        for weight in self.param_groups[0]["params"]:
            gradient = weight.grad.mean(0, keepdim=True).expand_as(weight)
            basis = torch.svd_lowrank(gradient, q=4)[2]
            weight.data -= 1e-3 * (gradient @ basis).sign() @ basis.T


def test_an_update_that_is_arbitrary_in_fp32_too_is_no_fault():
    class Model(Healthy):
        def configure_optimizers(self):
            return LowRank([self.net[0].weight], {})

    guard = tf32_guard(emulate=True)
    assert fit(Model(), guard, max_steps=12) == []
    errors = [check.grad_error for check in guard.report.checks if check.stage == "optimizer"]
    assert min(errors) > 0.3


def test_harm_is_not_claimed_where_fp32_is_as_far_from_float64():
    class Hopeless(Healthy):
        def loss(self, x, y):
            target = x.sigmoid()
            for _ in range(60):
                target = (target * (1 - target)) @ (3.9 * torch.eye(8))
            return (self(x) * (target - 0.6)).mean()

    [told] = fit(Hopeless(), tf32_guard(emulate=True, grad_tolerance=0.1, loss_tolerance=100), max_steps=6)
    assert "effect: unknown, as FP32 is about as far from the exact result." in str(told)


class Iterates(torch.optim.Optimizer):
    """It inverts a matrix by Newton's iteration, which under TF32 reaches its tolerance only on most steps."""

    def __init__(self, weight, hard_steps, keeps_failures):
        super().__init__([weight], {})
        self.hard_steps, self.keeps_failures, self.count = hard_steps, keeps_failures, 0

    def step(self, closure):
        closure()
        [weight] = self.param_groups[0]["params"]
        matrix = 3 * torch.eye(8) + torch.rand(8, 8, generator=torch.Generator().manual_seed(0)) / 8
        tolerance = 1e-5 if self.count in self.hard_steps else 1e-2
        inverse = torch.eye(8) / 4
        for _ in range(12):
            inverse = inverse @ (2 * torch.eye(8) - matrix @ inverse)
            if (matrix @ inverse - torch.eye(8)).abs().max() < tolerance:
                break
        else:
            inverse = inverse if self.keeps_failures else torch.eye(8)
        weight.data -= 1e-3 * weight.grad @ inverse
        self.count += 1


@pytest.mark.parametrize("keeps_failures", [False, True])
def test_an_iteration_that_fails_on_some_steps_does_not_pass_in_silence(keeps_failures):
    class Model(Healthy):
        def configure_optimizers(self):
            return Iterates(self.net[0].weight, {12}, keeps_failures)

    guard = tf32_guard(emulate=True)
    fit(Model(), guard, max_steps=20)
    assert guard.report.diverged != keeps_failures
    assert any("the update of Iterates between its checks" in text for text in guard.report.unchecked) == keeps_failures
