"""Checks from a recording, on CUDA."""

import threading

import pytest
import torch

from tests.gpu.training import (
    WIDTH,
    FragileFunction,
    Healthy,
    Stateful,
    assert_checked_and_silent,
    assert_cured,
    assert_same_bits,
    fabric_loop,
    fit,
)
from tests.helpers import tf32_guard, tf32_plugin

pytestmark = pytest.mark.gpu


class WithAThread:
    def training_step(self, batch):
        thread = threading.Thread(target=int)
        thread.start()
        thread.join()
        return self(*batch)


class Drawing(WithAThread, Stateful):
    def residual(self, x, y):
        return super().residual(x, y) + 0.1 * torch.randn_like(y)


class Fragile(WithAThread, FragileFunction):
    pass


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed", "bf16-true"])
def test_a_recorded_step_draws_the_same_numbers_and_changes_no_bit(precision):
    guard = tf32_guard()
    on = fit(Drawing, guard, precision=precision)
    assert_checked_and_silent(on, guard.report)
    assert_same_bits(on.state, fit(Drawing, tf32_guard(shadow=False), precision=precision).state)


def test_a_recorded_step_is_cured():
    guard = tf32_guard(on_divergence="pin")
    assert_cured(fit(Fragile, guard), guard.report, "pin")


def test_a_recorded_loop_is_cured():
    guard = tf32_plugin(on_divergence="pin")
    assert_cured(fabric_loop(FragileFunction, guard, watch=False), guard.report, "pin")


class Recurrent(Healthy):
    def __init__(self):
        super().__init__()
        self.rnn = torch.nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.5)

    def residual(self, x, y):
        return self.net(self.rnn(x.view(8, -1, WIDTH))[0].flatten(0, 1)) - y


class RecordedRecurrent(WithAThread, Recurrent):
    pass


@pytest.mark.parametrize("way", ["step", "loop"])
def test_a_recording_leaves_the_dropout_of_cudnns_rnn_alone(way):
    def run(shadow):
        torch.cuda.manual_seed(0)
        if way == "step":
            return fit(RecordedRecurrent, guard := tf32_guard(shadow=shadow)), guard.report
        return fabric_loop(Recurrent, guard := tf32_plugin(shadow=shadow), watch=False), guard.report

    on, report = run(shadow=True)
    assert_checked_and_silent(on, report)
    assert_same_bits(on.state, run(shadow=False)[0].state)
