"""Checks leave alone the order in which autograd sums the gradients of a step that differentiates twice."""

import pytest
import torch

from lightning_precision_guard import PrecisionGuard, in_shadow
from tests.gpu import training
from tests.gpu.training import assert_same_bits, fit

pytestmark = pytest.mark.gpu


def lead_of_this_thread():
    """Returns how many more autograd nodes this thread has made than the device's thread."""
    x = torch.ones(1, device="cuda", requires_grad=True)
    y = x.exp()
    (slope,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
    return y.grad_fn._sequence_nr() - slope.grad_fn._sequence_nr()


def level_the_threads():
    """Puts the two counts where they are in a new process, so that the threads' nodes interleave."""

    def make_nodes(count):
        with torch.enable_grad():
            for _ in range(count):
                torch.ones(1, requires_grad=True).neg()

    lead = lead_of_this_thread()
    x = torch.ones(1, device="cuda", requires_grad=True)
    x.register_hook(lambda gradient: make_nodes(lead))
    x.sum().backward()
    make_nodes(-lead_of_this_thread())


class Forces(training.Healthy):
    def forward(self, x, y):
        energy = self.net(x.requires_grad_())
        (forces,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
        return (forces - y).square().mean() + energy.square().mean()


class Searched(Forces):
    def forward(self, x, y):
        return super().forward(x, y) + training.variance_by_matmuls(self.net(x)).square().mean()


class Recorded(Forces):
    def forward(self, x, y):
        loss = super().forward(x, y)
        if in_shadow():
            raise KeyError("not in a replay")
        return loss


@pytest.mark.parametrize("make", [Forces, Searched, Recorded])
def test_the_bits_and_the_counts_are_those_of_a_run_without_checks(make):
    def run(guard):
        level_the_threads()
        before = lead_of_this_thread()
        state = fit(make, guard).state
        return state, lead_of_this_thread() - before

    guard = PrecisionGuard("tf32", on_divergence="warn")
    state, lead = run(guard)
    expected_state, expected_lead = run(PrecisionGuard("tf32", shadow=False))
    assert guard.report.checks
    assert lead == expected_lead
    assert_same_bits(state, expected_state)
