"""The Fabric plugin."""

import lightning as L
import pytest
import torch

from lightning_precision_guard import precision_state
from tests.gpu.training import (
    RIGHT,
    WRONG,
    FragileFunction,
    FragileModule,
    Stateful,
    assert_checked_and_silent,
    assert_cured,
    assert_named,
    assert_same_bits,
    fabric_loop,
)
from tests.helpers import tf32_plugin

pytestmark = pytest.mark.gpu
either_format = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])


@pytest.mark.parametrize("watch", [True, False], ids=["watched", "module alone"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed", "bf16-true"])
def test_checks_are_silent_and_change_no_bit(precision, watch):
    guard = tf32_plugin(precision=precision)
    on = fabric_loop(Stateful, guard, watch=watch)
    off = fabric_loop(Stateful, tf32_plugin(precision=precision, shadow=False), watch=watch)
    assert_checked_and_silent(on, guard.report)
    assert_same_bits(on.state, off.state)


@either_format
def test_a_fault_is_named(precision):
    guard = tf32_plugin(precision=precision)
    run = fabric_loop(FragileFunction, guard)
    assert_named(run, guard.report, FragileFunction.culprit)
    assert min(run.loss_errors) > WRONG


@either_format
def test_a_marked_module_is_silent_and_right(precision):
    guard = tf32_plugin(precision=precision, strict_modules=[FragileModule.culprit])
    run = fabric_loop(FragileModule, guard)
    assert_checked_and_silent(run, guard.report)
    assert max(run.loss_errors) < RIGHT


@either_format
@pytest.mark.parametrize("reaction", ["pin", "fallback"])
@pytest.mark.parametrize("model", [FragileFunction, FragileModule])
def test_a_fault_is_cured(model, reaction, precision):
    guard = tf32_plugin(precision=precision, on_divergence=reaction)
    assert_cured(fabric_loop(model, guard), guard.report, reaction)


def test_the_device_rounds_inside_the_block_and_not_after_it():
    with tf32_plugin() as guard:
        L.Fabric(accelerator="cuda", devices=1, plugins=[guard]).setup(torch.nn.Linear(8, 8))
        assert guard.report.state.device == "cuda:0"
        assert precision_state("cuda").measured["matmul"]
    assert precision_state("cuda").measured["matmul"] is False
