"""What each ``on_divergence`` does to the real steps, judged by a float64 loss."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_precision_guard import PrecisionDivergenceError, precision_state
from tests.gpu.training import (
    RIGHT,
    WRONG,
    FragileFunction,
    FragileModule,
    assert_cured,
    assert_named,
    assert_same_bits,
    fit,
)
from tests.helpers import tf32_guard

pytestmark = pytest.mark.gpu
each_precision = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])


def probe_at_the_end(states):
    return LambdaCallback(on_train_epoch_end=lambda *args: states.append(precision_state("cuda")))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_warn_names_the_culprit_and_changes_nothing(precision):
    guard = tf32_guard()
    run = fit(FragileFunction, guard, precision=precision)
    assert_named(run, guard.report, FragileFunction.culprit)
    assert min(run.loss_errors) > WRONG
    assert_same_bits(run.state, fit(FragileFunction, tf32_guard(shadow=False), precision=precision).state)


@each_precision
@pytest.mark.parametrize("model", [FragileFunction, FragileModule])
def test_pin_cures_the_loss_and_leaves_the_rest_reduced(model, precision):
    guard, states = tf32_guard(on_divergence="pin"), []
    run = fit(model, guard, probe_at_the_end(states), precision=precision)
    assert_named(run, guard.report, model.culprit)
    assert_cured(run, guard.report, "pin")
    assert states[0].measured["matmul"]
    assert guard.report.checks[-1].loss_error > 0
    assert not guard.report.checks[-1].suspicious


@each_precision
def test_fallback_cures_the_loss_and_ends_all_rounding(precision):
    guard, states = tf32_guard(on_divergence="fallback"), []
    run = fit(FragileFunction, guard, probe_at_the_end(states), precision=precision)
    assert_named(run, guard.report, FragileFunction.culprit)
    assert_cured(run, guard.report, "fallback")
    assert not states[0].tf32_active


def test_raise_ends_the_run_and_gives_the_flags_back():
    before = torch.backends.cuda.matmul.allow_tf32
    with pytest.raises(PrecisionDivergenceError, match=FragileFunction.culprit):
        fit(FragileFunction, tf32_guard(on_divergence="raise"))
    assert torch.backends.cuda.matmul.allow_tf32 == before


@pytest.mark.parametrize("reaction", ["pin", "fallback"])
def test_a_resumed_run_is_cured_from_its_first_step(reaction):
    save = LambdaCallback(on_train_end=lambda trainer, module: trainer.save_checkpoint("last.ckpt"))
    fit(FragileModule, tf32_guard(on_divergence=reaction), save)
    run = fit(FragileModule, tf32_guard(on_divergence=reaction), ckpt_path="last.ckpt", max_epochs=2)
    assert run.warnings == []
    assert max(run.loss_errors) < RIGHT
