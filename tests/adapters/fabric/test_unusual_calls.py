"""Calls that a loop makes besides its plain steps."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin, PrecisionGuardWarning
from tests.adapters.fabric.loops import (
    fingerprint,
    fragile_loss,
    healthy_loss,
    make_fabric,
    network,
    run,
    set_up,
    train,
)
from tests.helpers import Healthy, batch, guard_warnings, needs_torchscript, tf32_plugin


@pytest.mark.parametrize("watch", [False, True])
def test_a_set_up_module_may_be_checkpointed(watch):
    def loss(model, x, y):
        return (checkpoint(model, x, use_reentrant=False) - y).square().mean()

    unchecked = fingerprint(run(loss, watch=watch, shadow=False)[1])
    guard, model = run(loss, watch=watch)
    assert fingerprint(model) == unchecked
    assert ([check.step for check in guard.report.checks], guard.report.skipped) == ([0, 1, 2], [])


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracing_and_counting_see_no_replay():
    with PrecisionGuardPlugin(precision="bf16-mixed") as guard:
        model, x = make_fabric(guard).setup(nn.Linear(8, 8)), batch()[0]
        with FlopCounterMode(display=False) as counter:
            model(x)
        torch.jit.trace(model, x, check_trace=False)
        assert (counter.get_total_flops(), guard.report.checks) == (2 * 16 * 8 * 8, [])
        model(x)
    assert len(guard.report.checks) == 1


def test_a_run_that_is_counted_throughout_is_told_that_it_went_unchecked():
    with guard_warnings() as told, FlopCounterMode(display=False):
        run(emulate=False, precision="bf16-mixed")
    assert ["never compared with FP32: torch traces, counts" in str(warning) for warning in told] == [True]


def test_a_loader_that_a_watched_function_reads_keeps_its_order():
    def order_after_an_evaluation(shadow):
        with tf32_plugin(emulate=True, shadow=shadow) as guard, torch.no_grad():
            fabric = make_fabric(guard)
            shuffled = DataLoader(TensorDataset(*batch()), 4, shuffle=True, generator=torch.Generator().manual_seed(0))
            model, loader = fabric.setup(network()), fabric.setup_dataloaders(shuffled)
            guard.watch(lambda loader: sum(healthy_loss(model, x, y) for x, y in loader))(loader)
        assert len(guard.report.checks) == shadow
        return next(iter(loader))[0].tolist()

    assert order_after_an_evaluation(True) == order_after_an_evaluation(False)


def test_two_lambdas_are_checked_apart_and_may_be_watched_anew_at_each_step():
    with guard_warnings() as told, PrecisionGuardPlugin(emulate=True) as guard:
        fabric = make_fabric(guard)
        model, optimizer = set_up(fabric, network())
        for _ in range(3):
            first = guard.watch(lambda x, y: healthy_loss(model, x, y))(*batch())
            second = guard.watch(lambda x, y: fragile_loss(model, x, y))(*batch())
            fabric.backward(first + second)
            optimizer.step()
    assert ["variance_by_moments" in str(warning) for warning in told] == [True]
    assert len(guard._adapter.watched_functions) == 2


def test_a_watched_function_may_use_the_clipped_norm():
    with PrecisionGuardPlugin(emulate=True) as guard:
        fabric = make_fabric(guard)
        model, optimizer = set_up(fabric, network())

        @guard.watch
        def step(x, y):
            fabric.backward(healthy_loss(model, x, y))
            return fabric.clip_gradients(model, optimizer, max_norm=1.0).item()

        assert step(*batch()) > 0
    assert (len(guard.report.checks), guard.report.skipped) == (1, [])


@pytest.mark.parametrize("watch", [False, True])
def test_a_lightning_modules_step_is_checked_once_a_step(watch):
    with guard_warnings() as told, PrecisionGuardPlugin(emulate=True) as guard:
        fabric = make_fabric(guard)
        model, optimizer = set_up(fabric, Healthy())
        step = guard.watch(model.training_step) if watch else model.training_step
        train(fabric, model, optimizer, lambda model, *batch: step(batch, 0))
    assert (told, len(guard.report.checks)) == ([], 3)


def test_a_loop_that_calls_only_submodules_is_told_to_watch():
    with guard_warnings() as told:
        run(lambda model, x, y: model.module[0](x).sum(), watch=False)
    assert "guard.watch(loss_of)" in str(*told)


def test_the_callback_points_to_the_plugin():
    with pytest.warns(PrecisionGuardWarning, match="PrecisionGuardPlugin"):
        make_fabric(callbacks=[PrecisionGuard()]).setup(network())
