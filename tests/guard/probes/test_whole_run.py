"""Checks of what lies outside the training, validation and test steps, and the closing line."""

import re
import sys
from collections import Counter

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics.clustering import DaviesBouldinScore

from lightning_precision_guard import PrecisionGuard, in_shadow
from lightning_precision_guard._flags import device_state
from tests.adapters.fabric import loops
from tests.helpers import (
    Healthy,
    batch,
    fit,
    guard_warnings,
    loader,
    make_trainer,
    tf32_guard,
    tf32_plugin,
    variance_by_moments,
)


def guarded(**options):
    return tf32_guard(emulate=True, **options)


def same_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


class Predicting(Healthy):
    def predict_step(self, batch, batch_idx):
        return {"spread": variance_by_moments(self(batch[0])), "class": self(batch[0]).argmax(1)}


def test_a_wrong_prediction_is_pinned_before_it_is_made():
    guard, model = guarded(on_divergence="pin"), Predicting()
    with guard_warnings() as told:
        found = make_trainer(guard).predict(model, loader())
    assert ["prediction under TF32" in str(warning) for warning in told] == [True]
    assert {check.stage for check in guard.report.checks} == {"predict"}
    torch.testing.assert_close(
        found[0]["spread"], model.predict_step(next(iter(loader())), 0)["spread"], atol=0.1, rtol=0
    )


def test_a_healthy_prediction_is_checked_on_its_first_batch():
    with guard_warnings() as told:
        make_trainer(guard := guarded()).predict(Healthy(), loader())
    assert (told, [0 < check.metric_errors["output"] < 0.01 for check in guard.report.checks]) == ([], [True])


def test_a_marked_forward_method_under_fabric():
    class Generating(Healthy):
        @torch.no_grad()
        def generate(self, x):
            return variance_by_moments(self(x))

    with tf32_plugin(emulate=True) as guard, guard_warnings() as told:
        model = loops.make_fabric(guard).setup(Generating())
        model.mark_forward_method("generate")
        model.generate(batch()[0])
    assert ["variance_by_moments" in str(warning) for warning in told] == [True]
    assert {check.stage for check in guard.report.checks} == {"validate"}
    assert ("generate" in vars(model), "noting" in type(model).mark_forward_method.__qualname__) == (False, False)


def moved_in_place(self, batch, dataloader_idx):
    batch[1] = (batch[1] + 30007) @ torch.eye(8) - 30007
    return batch


class Data(L.LightningDataModule):
    on_after_batch_transfer = moved_in_place

    def train_dataloader(self):
        return loader()


class Moving(Healthy):
    on_after_batch_transfer = moved_in_place


@pytest.mark.parametrize("owner", ["module", "datamodule"])
def test_the_transfer_hook_is_a_part_of_the_step(owner):
    def train(**options):
        model, guard = Moving() if owner == "module" else Healthy(), guarded(**options)
        with guard_warnings() as told:
            make_trainer(guard).fit(model, loader() if owner == "module" else Data())
        return model, guard.report, told

    (on, report, told), (off, *_), (_, pinned, _) = train(), train(shadow=False), train(on_divergence="pin")
    assert (len(told), same_weights(on, off)) == (1, True)
    assert [site.source[:10] for site in report.sites] == ["batch[1] ="]
    assert (pinned.events[-1].kind, pinned.checks[-1].suspicious) == ("pin", False)
    assert not train(strict_stages="transfer")[1].diverged


def test_a_step_that_needs_a_callbacks_change_is_checked_without_the_hook():
    class Adding(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            batch.pop()

    class Hooked(Healthy):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [*batch, None]

    assert fit(Hooked(), guard := guarded(), Adding()) == []
    assert [check.step for check in guard.report.checks] == [0, 1, 2]
    assert guard.report.unchecked == ["the hooks and casts before the train step"]


class Centring(torch.optim.Optimizer):
    """Every ``period`` steps it centres the gradient by a matmul, which ``offset`` ruins."""

    def __init__(self, weights, period=1, offset=30.0):
        super().__init__(weights, {})
        self.period, self.offset, self.count = period, offset, 0

    @torch.no_grad()
    def step(self, closure=None):
        loss, self.count = torch.enable_grad()(closure)() if closure else None, self.count + 1
        for weight in self.param_groups[0]["params"]:
            gradient = weight.grad
            if gradient.dim() == 2 and self.count % self.period == 0:
                size = gradient.size(1)
                gradient = gradient - ((gradient + self.offset) @ torch.full((size, 1), 1 / size) - self.offset)
            weight -= 0.01 * gradient
        return loss


def optimized(*arguments):
    model = Healthy()
    model.configure_optimizers = lambda: Centring(model.parameters(), *arguments)
    return model


@pytest.mark.parametrize("period", [1, 7])
def test_an_optimizers_matmul_is_checked_on_the_steps_that_have_it(period):
    on, off, guard = optimized(period, 3001.0), optimized(period, 3001.0), guarded()
    (warning,) = fit(on, guard, max_epochs=6)
    fit(off, guarded(shadow=False), max_epochs=6)
    assert "the optimizer's update under TF32" in str(warning)
    assert 'fix: pass strict_stages=["optimizer"]' in str(warning)
    assert (same_weights(on, off), "self.offset) @" in guard.report.sites[0].source) == (True, True)
    assert fit(optimized(period, 3001.0), guarded(strict_stages="optimizer"), max_epochs=6) == []


def test_a_healthy_optimizer_is_silent_and_adam_is_not_replayed():
    own, adam = guarded(), guarded()
    assert fit(optimized(1, 0.0), own) == fit(Healthy(), adam) == []
    assert [{check.stage for check in guard.report.checks} for guard in (own, adam)] == [
        {"train", "optimizer"},
        {"train"},
    ]


def test_an_optimizer_that_cannot_be_replayed_is_named_as_unchecked():
    class Shy(Centring):
        def step(self, closure=None):
            assert not in_shadow()
            return super().step(closure)

    model = Healthy()
    model.configure_optimizers = lambda: Shy(model.parameters())
    assert (fit(model, guard := guarded()), guard.report.unchecked) == ([], ["the update of Shy"])


def test_an_optimizer_under_fabric():
    with tf32_plugin(emulate=True, on_divergence="pin") as guard, guard_warnings() as told:
        fabric, network = loops.make_fabric(guard), loops.network()
        loops.train(fabric, *fabric.setup(network, Centring(network.parameters(), 1, 3001.0)), steps=6)
    assert ["the optimizer's update" in str(warning) for warning in told] == [True]
    assert not [check for check in guard.report.checks if check.stage == "optimizer"][-1].suspicious


class Clustering(Healthy):
    """No single batch has two clusters, so only the whole epoch gives a score."""

    def __init__(self):
        super().__init__()
        self.score = DaviesBouldinScore()

    def validation_step(self, batch, batch_idx):
        self.score.update(batch[0] + 300 + 0.1 * batch_idx, torch.full((len(batch[0]),), batch_idx))
        self.log("val_score", self.score)


@pytest.mark.filterwarnings("ignore:Metric `DaviesBouldinScore`")
def test_a_metric_is_computed_on_the_whole_epoch():
    def validate(**options):
        with guard_warnings() as told:
            (result,) = make_trainer(guarded(**options)).validate(Clustering(), loader(32, 4), verbose=False)
        return result["val_score"], [str(warning) for warning in told]

    exact, (pinned, (message,)) = validate(policy="fp32")[0], validate(on_divergence="pin")
    assert "torchmetrics/functional/clustering" in message
    assert pinned == pytest.approx(exact, rel=0.01)
    assert validate()[0] == validate(shadow=False)[0] != pytest.approx(exact, rel=0.05)


@pytest.mark.filterwarnings("ignore:Metric `DaviesBouldinScore`")
def test_a_metric_of_a_training_epoch_is_computed_too():
    class Training(Clustering):
        def training_step(self, batch, batch_idx):
            self.score.update(batch[0] + 300 + 0.1 * batch_idx, torch.full((len(batch[0]),), batch_idx))
            self.log("score", self.score, on_step=False, on_epoch=True)
            return self.loss(*batch)

    with guard_warnings() as told:
        make_trainer(guarded()).fit(Training(), loader(32, 4))
    assert ["logged values are wrong" in str(warning) for warning in told] == [True]


@pytest.mark.parametrize(("every", "checked"), [("auto", [*range(9), 16, 32, 39]), (10, [0, 10, 20, 30, 39])])
def test_validation_checks_thin_out_and_include_the_last(every, checked):
    trainer = make_trainer(guard := guarded(check_every_n_steps=every), max_epochs=40)
    trainer.fit(Healthy(), loader(1), loader(1))
    assert [check.step for check in guard.report.checks if check.stage == "validate"] == checked


def test_the_closing_line_says_what_was_covered(caplog):
    class Partly(Healthy):
        def validation_step(self, batch, batch_idx):
            pass

    with caplog.at_level("INFO"):
        fit(Partly(), guard := guarded(), validate=True)
    assert guard.report.unchecked == ["the validate step, which gives nothing to compare"]
    assert re.search(
        r"done, no divergence; 3 checks \(3 train\) took [\d.]+% of the time; unchecked: the val", caplog.text
    )
    fit(Partly(), guard := guarded(policy="tf32-train"))
    assert guard.report.unchecked == []


@pytest.mark.parametrize(("options", "most"), [({"policy": "tf32", "on_divergence": "warn"}, 1.025), ({}, 1.04)])
def test_a_step_between_checks_makes_few_python_calls(options, most, monkeypatch):
    monkeypatch.setattr(device_state, "has_tf32", lambda device: True)  # As on a GPU, where the guard is ready to cure.

    def calls(callback):
        counts = Counter()

        class Counting(L.Callback):
            def on_train_batch_start(self, trainer, *args):
                sys.setprofile(
                    (lambda frame, event, _: counts.update([event])) if 41 <= trainer.global_step < 46 else None
                )

        make_trainer(Counting(), callback).fit(Healthy(), DataLoader([batch()] * 48, None))
        return counts["call"]

    assert calls(PrecisionGuard(**options)) <= most * calls(L.Callback())
