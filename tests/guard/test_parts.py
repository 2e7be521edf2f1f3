"""The flags in each part of a run, under "tf32-train" and the strict stages around the steps."""

import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from lightning_precision_guard import PrecisionGuard, _flags, in_shadow, precision_policy
from tests.adapters.fabric import loops
from tests.helpers import (
    FragileFunction,
    Healthy,
    fit,
    guard_warnings,
    loader,
    make_trainer,
    tf32_guard,
    tf32_plugin,
    variance_by_moments,
)
from tests.zoo.running import load, train

PARTS = {"transfer", "step", "backward", "optimizer", "validate", "epoch_end", "predict"}


class Noting(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        self.note("optimizer")
        return loss


class Witness(Healthy):
    """Notes the parts in which a matmul is rounded."""

    def __init__(self, automatic=True):
        super().__init__()
        self.automatic_optimization, self.rounded, self.seen = automatic, set(), set()

    def note(self, part):
        if not in_shadow():
            self.seen.add(part)
            self.rounded |= {part} if torch.full((1, 1), 2049.0) @ torch.ones(1, 1) != 2049 else set()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.note("transfer")
        return batch

    def training_step(self, batch, batch_idx):
        self.note("step")
        loss = self.loss(*batch)
        loss.register_hook(lambda gradient: self.note("backward"))
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, batch_idx):
        self.note("validate")
        super().validation_step(batch, batch_idx)

    def predict_step(self, batch, batch_idx):
        self.note("predict")
        return self(batch[0])

    def on_validation_epoch_end(self):
        self.note("epoch_end")

    on_train_epoch_end = on_validation_epoch_end

    def configure_optimizers(self):
        optimizer = Noting(self.parameters(), 0.01)
        optimizer.note = self.note
        return optimizer


@pytest.mark.parametrize("automatic", [True, False])
@pytest.mark.parametrize(
    ("options", "rounded"),
    [
        ({}, PARTS),
        ({"policy": "tf32-train"}, {"step", "backward"}),
        ({"schedule": {0: "tf32-train"}}, {"step", "backward"}),
        ({"policy": "tf32-train", "strict_stages": "train"}, set()),
        *(({"strict_stages": part}, PARTS - {part}) for part in ("transfer", "optimizer", "epoch_end")),
    ],
)
def test_which_parts_round(options, rounded, automatic):
    model, before = Witness(automatic), _flags.read()
    trainer = make_trainer(tf32_guard(emulate=True, **options))
    with guard_warnings() as told:
        trainer.fit(model, loader(), loader(1))
        trainer.predict(model, loader(1))
    assert (model.seen, model.rounded, told, _flags.read()) == (PARTS, rounded, [], before)


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize(
    ("options", "rounded"),
    [
        ({"policy": "tf32-train"}, {"step", "backward"}),
        ({"strict_stages": "optimizer"}, {"step", "backward", "validate", "epoch_end"}),
    ],
)
def test_which_parts_round_under_fabric(options, rounded, watch):
    class Called(Witness):
        def forward(self, x):
            self.note("step" if torch.is_grad_enabled() else "validate")
            output = self.net(x)
            if output.requires_grad:
                output.register_hook(lambda gradient: self.note("backward"))
            return output

    witness = Called()
    with tf32_plugin(emulate=True, **options) as guard:
        fabric = loops.make_fabric(guard)
        model, optimizer = fabric.setup(witness, witness.configure_optimizers())
        loops.train(fabric, model, optimizer, guard.watch(loops.healthy_loss) if watch else loops.healthy_loss)
        with torch.no_grad():
            model(torch.ones(2, 8))
        witness.note("epoch_end")
    assert (witness.rounded, "optimizer" in witness.seen) == (rounded, True)
    assert guard.report.checks


def test_a_fault_in_the_training_step_is_still_found_and_pinned():
    guard = PrecisionGuard("tf32-train", emulate=True, on_divergence="pin")
    (warning,) = fit(FragileFunction(), guard, validate=True)
    assert "pinned variance_by_moments" in str(warning)
    assert {check.stage for check in guard.report.checks} == {"train"}


def test_scoring_code_that_tf32_would_harm_is_no_gap():
    class Scored(Healthy):
        def validation_step(self, batch, batch_idx):
            self.log("spread", variance_by_moments(self(batch[0])).abs().mean())

    assert fit(Scored(), PrecisionGuard("tf32-train", emulate=True), validate=True, max_epochs=3) == []


def test_weights_that_fit_their_rounded_form_are_a_gap():
    run = train(load("rollout_validated"), "tf32", policy="tf32-train", on_divergence="pin")
    assert ["trained under TF32 (emulated) and scored in FP32" in str(warning) for warning in run.warnings] == [True]
    assert (run.report.diverged, run.report.events[-1].kind) == (True, "fallback")


def test_switching_compiles_nothing_again():
    def frames(policy):
        torch.compiler.reset()
        model, counter = Healthy(), CompileCounter()
        model.net.compile(backend=counter)
        model.forward = torch.compile(model.forward, backend=counter)
        fit(model, PrecisionGuard(policy), validate=True, max_epochs=3)
        return counter.frame_count

    assert frames("tf32-train") == frames("tf32") > 0


def test_the_logged_state_is_that_of_the_main_stage():
    trainer = make_trainer(PrecisionGuard("tf32-train", emulate=True))
    trainer.fit(Healthy(), loader())
    assert trainer.callback_metrics["precision/tf32_active"] == 1
    trainer.test(Healthy(), loader(), verbose=False)
    assert trainer.callback_metrics["precision/tf32_active"] == 0


def test_a_block_cannot_have_the_policy():
    with pytest.raises(ValueError, match="'tf32-train' needs a PrecisionGuard"):
        precision_policy("tf32-train")


def test_the_policy_survives_a_pickle():
    model = Witness()
    fit(model, pickle.loads(pickle.dumps(PrecisionGuard("tf32-train", emulate=True))))
    assert model.rounded == {"step", "backward"}
