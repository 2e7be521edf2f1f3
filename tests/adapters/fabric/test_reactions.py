"""Raise, pin, fallback, the schedule, and a resume, under Fabric."""

import numpy as np
import pytest
import torch

from lightning_precision_guard import (
    PrecisionDivergenceError,
    PrecisionDivergenceWarning,
    PrecisionGuardPlugin,
    PrecisionGuardWarning,
)
from tests.adapters.fabric.loops import (
    FragileNetwork,
    Rows,
    fragile_loss,
    healthy_loss,
    make_fabric,
    network,
    run,
    set_up,
    tf32_allowed,
    train,
)
from tests.helpers import batch, guard_warnings, tf32_plugin, variance_by_moments

FAULTS = {
    "function on TF32": (network, fragile_loss, {"emulate": True}, "variance_by_moments"),
    "module on TF32": (FragileNetwork, healthy_loss, {"emulate": True}, "variance"),
    "module on bf16": (FragileNetwork, healthy_loss, {"precision": "bf16-mixed"}, "variance"),
}


def is_cured(model, loss_of):
    return loss_of(model, *batch()) < 5


def test_raise_stops_the_run_before_the_step():
    with pytest.raises(PrecisionDivergenceError, match="at step 0"):
        run(fragile_loss, on_divergence="raise")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("reaction", ["pin", "fallback"])
def test_a_cure_is_announced_once_logged_and_undone(fault, reaction):
    make_model, loss_of, options, culprit = FAULTS[fault]
    logger, code = Rows(), variance_by_moments.__code__
    with tf32_plugin(on_divergence=reaction, **options) as guard, guard_warnings() as told:
        fabric = make_fabric(guard, loggers=logger)
        model, optimizer = set_up(fabric, make_model())
        train(fabric, model, optimizer, guard.watch(loss_of))
        assert is_cured(model, loss_of)
        assert tf32_allowed() == (reaction == "pin")
    assert [type(warning) for warning in told] == [PrecisionDivergenceWarning]
    assert [found.name for found in guard.report.culprits] == [culprit]
    assert logger.values("pinned" if reaction == "pin" else "fallback")[-1] == 1
    assert variance_by_moments.__code__ is code
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("load_first", [False, True])
@pytest.mark.parametrize(
    ("fault", "reaction"), [("function on TF32", "pin"), ("module on bf16", "pin"), ("module on bf16", "fallback")]
)
def test_a_cure_is_kept_across_save_and_load(fault, reaction, load_first):
    make_model, loss_of, options, _ = FAULTS[fault]
    with PrecisionGuardPlugin(on_divergence=reaction, **options) as first, pytest.warns(PrecisionDivergenceWarning):  # noqa: PT031
        fabric = make_fabric(first)
        model, optimizer = set_up(fabric, make_model())
        train(fabric, model, optimizer, first.watch(loss_of))
        fabric.save("state.ckpt", {"guard": first, "model": model})
    assert torch.load("state.ckpt", weights_only=True)["guard"]["step"] == 4
    with PrecisionGuardPlugin(on_divergence=reaction, **options) as guard:
        fabric = make_fabric(guard)
        if load_first:
            fabric.load("state.ckpt", {"guard": guard})
        model, optimizer = set_up(fabric, make_model())
        if not load_first:
            fabric.load("state.ckpt", {"guard": guard, "model": model})
        train(fabric, model, optimizer, guard.watch(loss_of), first=4)
        assert is_cured(model, loss_of)
    assert guard.report.diverged
    assert guard.report.culprits == first.report.culprits
    assert guard.state_dict()["step"] == 8


@pytest.mark.parametrize(
    ("fault", "fix"),
    [
        ("function on TF32", {"strict_functions": ["tests.helpers.variance_by_moments"]}),
        ("module on bf16", {"strict_modules": ["variance"]}),
    ],
)
def test_the_suggested_fix_ends_the_warning(fault, fix):
    make_model, loss_of, options, _ = FAULTS[fault]
    with guard_warnings() as told:
        run(loss_of, make_model, **options)
    ((option, (target,)),) = fix.items()
    assert f'{option}=["{target}"]' in str(told[0])
    report = run(loss_of, make_model, **options, **fix)[0].report
    assert report.checks
    assert not report.diverged


def test_the_schedule_follows_set_epoch_and_a_resume():
    logger, allowed, schedule = Rows(), [], {0: "tf32", 2: "fp32"}
    with tf32_plugin(schedule=schedule) as guard:
        fabric = make_fabric(guard, loggers=logger)
        parts = set_up(fabric, network())
        for epoch in np.arange(3):
            guard.set_epoch(epoch)
            train(fabric, *parts, steps=2)
            allowed.append(tf32_allowed())
        fabric.save("state.ckpt", {"guard": guard})
    assert allowed == [True, True, False]
    assert [(row["step"], row["precision/tf32_matmul"]) for row in logger.rows] == [(0, 1), (4, 0)]
    with tf32_plugin(schedule=schedule) as guard:
        fabric = make_fabric(guard)
        fabric.setup(network())
        fabric.load("state.ckpt", {"guard": guard})
        assert not tf32_allowed()


def test_a_schedule_without_set_epoch_is_not_silently_ignored():
    with pytest.warns(PrecisionGuardWarning, match=r"Call guard\.set_epoch") as told:
        run(schedule={1: "fp32"})
    assert len(told) == 1
