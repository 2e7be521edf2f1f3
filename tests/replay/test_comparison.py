"""The figures that replays give agree with those worked out directly."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lightning_precision_guard import emulate_tf32
from lightning_precision_guard._check.distance import compare
from lightning_precision_guard._replay.replay_values import GRADIENT, LOSS
from lightning_precision_guard._replay.variants import AS_TRAINED, STRICT
from tests.replay.harness import Subject, replayer, run
from tests.replay.subjects import ManualWithSchedulers


def in_replay(function):
    """What the function returns in the replay of a 16-bit step."""
    return list(replayer(function, compares="outputs", half=torch.bfloat16).run(AS_TRAINED).values.values())


def bfloat16():
    return torch.autocast("cpu", torch.bfloat16)


@pytest.mark.parametrize("width", [8, 600], ids=["at once", "streamed"])
@pytest.mark.parametrize("kind", ["plain", "sparse", "checkpointed"])
def test_loss_and_gradient_distance(width, kind):
    torch.manual_seed(0)
    table, layer = nn.Embedding(9, width, sparse=kind == "sparse"), nn.Linear(width, width)
    module, words = nn.Sequential(table, layer), torch.tensor([1, 1, 4])

    def step():
        hidden = table(words)
        output = checkpoint(layer, hidden, use_reentrant=True) if kind == "checkpointed" else layer(hidden)
        return output.float().square().mean()

    def directly(loss):
        module.zero_grad()
        loss.backward()
        return loss.item(), torch.cat([weight.grad.to_dense().flatten() for weight in module.parameters()])

    with bfloat16():
        loss = step()
    (loss, gradient), (exact_loss, exact) = directly(loss), directly(step())
    replay = replayer(step, modules=[module], context=bfloat16)
    reference = replay.run(STRICT)
    found = compare(replay.run(AS_TRAINED, reference), reference)
    assert found[LOSS][2:] == (loss, exact_loss)
    assert found[GRADIENT][:2] == pytest.approx(((gradient - exact).norm().item(), exact.norm().item()), rel=1e-3)


def test_a_gradient_that_the_step_clears_is_still_compared():
    report = run(ManualWithSchedulers, shadow=True, precision="bf16-mixed").report
    assert len(report.checks) > 1
    assert all(1e-4 < check.grad_error < 0.1 for check in report.checks[:-1])


def linear_algebra():
    generator = torch.Generator().manual_seed(0)
    real, square = torch.randn(30, 30, generator=generator), torch.randn(4, 4, dtype=torch.cfloat, generator=generator)
    with bfloat16():
        mixed = [real @ real, torch.cdist(real, real), functional.bilinear(real, real, real[None])]
    return [*mixed, torch.linalg.pinv(square), torch.linalg.solve(square.mH, square), square.conj() @ square.mH]


@pytest.mark.parametrize("emulated", [False, True])
def test_matching_the_draws_changes_no_other_result(emulated):
    with emulate_tf32("tf32" if emulated else "fp32"):
        expected = linear_algebra()
        torch.testing.assert_close(in_replay(linear_algebra), expected, rtol=0, atol=0)


DRAWS = {
    "rand_like": torch.rand_like,
    "randn": lambda x: torch.randn(x.shape, dtype=x.dtype),
    "out": lambda x: torch.rand(x.shape, out=x.new_empty(0)),
    "in place": lambda x: x.clone().exponential_(),
    "dropout": functional.dropout,
    "rrelu's gradient": lambda x: torch.autograd.grad(functional.rrelu(-x.requires_grad_(), training=True).sum(), x)[0],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", DRAWS)
def test_one_seed_draws_the_same_in_every_type(name, dtype):
    def draw(dtype):
        torch.manual_seed(0)
        return in_replay(lambda: (DRAWS[name](torch.ones(100, dtype=dtype)), torch.rand(())))

    (exact, exact_next), (other, other_next) = draw(torch.float32), draw(dtype)
    torch.testing.assert_close(other, exact.to(dtype))
    assert other_next == exact_next


@pytest.mark.parametrize("private", [False, True])
def test_noise_drawn_in_bfloat16_raises_no_alarm(private):
    class Noisy(Subject):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator() if private else None

        def forward(self, x):
            output = self.net(x)
            return output + 3 * torch.rand(output.shape, dtype=output.dtype, generator=self.generator).sub(0.5).sign()

    report = run(Noisy, shadow=True, precision="bf16-mixed").report
    assert len(report.checks) == 4
    assert not any(check.suspicious for check in report.checks)
