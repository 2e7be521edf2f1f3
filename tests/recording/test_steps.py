"""A Trainer's step that is not safe to run again is checked from a recording."""

import threading

import pytest
import torch
import torchmetrics
from torch import nn

from lightning_precision_guard import in_shadow, keep_writes
from tests.adapters.fabric.loops import fingerprint
from tests.helpers import Healthy, fit, nan_if_rounded, needs_torchscript, tf32_guard, variance_by_moments


class Recorded(Healthy):
    """Its steps start a thread. ``attempts`` counts the replays that have run its code."""

    def __init__(self, is_fragile=False):
        super().__init__()
        self.is_fragile = is_fragile
        self.attempts = 0
        self.threads = 0

    def finish(self, error):
        return (variance_by_moments(error) if self.is_fragile else error).square().mean()

    def loss(self, x, y):
        if in_shadow():
            with keep_writes():
                self.attempts += 1
        thread = threading.Thread(target=self.count)
        thread.start()
        thread.join()
        return self.finish(nn.functional.dropout(self(x), 0.1, self.training) - y)

    def count(self):
        self.threads += 1


class Manual(Recorded):
    def __init__(self, is_fragile=False):
        super().__init__(is_fragile)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        for data in (batch, batch[::-1]):
            optimizer.zero_grad()
            self.manual_backward(self.loss(*data))
            optimizer.step()


class Iterating(Recorded):
    def training_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        return self.finish(self(batch[0]) - batch[1])


class Attending(Recorded):
    """In validation its layer takes a fused path, which a function mode would turn off."""

    def __init__(self, is_fragile=False):
        super().__init__(is_fragile)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.layer(self.net(x)[None])[0]


class Compiled(Recorded):
    def __init__(self, is_fragile=False):
        super().__init__(is_fragile)
        self.net = torch.compile(self.net, backend="aot_eager")


class Scripted(Recorded):
    def __init__(self, is_fragile=False):
        super().__init__(is_fragile)
        self.activation = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.Softsign()))

    def forward(self, x):
        return self.activation(self.net(x))


class WithAQueue(Recorded):
    def __init__(self, is_fragile=False):
        super().__init__(is_fragile)
        self.register_buffer("queue", torch.zeros(16, 8))
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        result = self.norm(self.net(x)) + self.queue.clone()
        self.queue[:8] = result[:8].detach()
        return result


class WithTwoModes(Recorded):
    """Its second pass uses the statistics that its first has updated."""

    def __init__(self, is_fragile=False):
        super().__init__(is_fragile)
        self.norm = nn.BatchNorm1d(8, momentum=0.5)

    def forward(self, x):
        first = self.norm.train(self.training)(self.net(x))
        return first + self.norm.eval()(self.net(x))


MODULES = [
    Recorded,
    Manual,
    Iterating,
    Attending,
    Compiled,
    pytest.param(Scripted, marks=needs_torchscript),
    WithAQueue,
    WithTwoModes,
]


def train(module, **options):
    guard = tf32_guard(emulate=True, **{name: value for name, value in options.items() if name != "precision"})
    told = fit(module, guard, validate=True, precision=options.get("precision"))
    return guard.report, told


@pytest.mark.filterwarnings("ignore:You are using the `dataloader_iter`")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("cls", MODULES)
def test_a_healthy_step_is_checked_in_silence_and_keeps_its_bits(cls, precision):
    report, told = train(checked := cls(), precision=precision)
    bits = fingerprint(checked)
    assert (told, report.skipped, report.unchecked) == ([], [], [])
    assert {(check.stage, check.step) for check in report.checks} >= {("train", 0), ("train", 2), ("validate", 3)}
    assert all(check.grad_error > 0 for check in report.checks if check.stage == "train")
    assert checked.attempts <= 2  # One for training and one for validation, each ended before the thread.
    train(unchecked := cls(), precision=precision, shadow=False)
    assert (bits, checked.threads) == (fingerprint(unchecked), unchecked.threads)


@pytest.mark.filterwarnings("ignore:You are using the `dataloader_iter`")
@pytest.mark.parametrize("cls", MODULES)
def test_a_fault_has_its_line_named_and_pinned(cls):
    report, [warning] = train(cls(is_fragile=True), on_divergence="pin")
    assert "pinned variance_by_moments" in str(warning)
    assert "@ average" in report.sites[0].source
    assert not report.checks[-1].suspicious


def test_the_default_reaction_withdraws_tf32_before_the_weights_change():
    class Watching(Recorded):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 0:
                self.first_gradient = self.net[0].weight.grad.clone()

    _, [warning] = train(module := Watching(is_fragile=True), policy="auto", on_divergence="auto")
    assert "is off from here on. Nothing was trained with the fault." in str(warning)
    train(in_fp32 := Watching(is_fragile=True), policy="fp32")
    torch.testing.assert_close(module.first_gradient, in_fp32.first_gradient)


@pytest.mark.parametrize("on_divergence", ["auto", "pin"])
def test_a_loss_that_tf32_makes_nan_is_named_and_left_out(on_divergence):
    class Failing(Recorded):
        def finish(self, error):
            return error.square().mean() + nan_if_rounded(error).sum()

    report, _ = train(module := Failing(), on_divergence=on_divergence)
    assert [culprit.name for culprit in report.culprits] == ["nan_if_rounded"]
    assert all(weight.isfinite().all() for weight in module.parameters())


@pytest.mark.parametrize("way", ["forward", "update"])
def test_the_metrics_of_a_recorded_validation_are_compared_and_count_each_batch_once(way):
    class Scoring(Recorded):
        def __init__(self):
            super().__init__()
            self.spread = torchmetrics.MeanMetric()

        def validation_step(self, batch, batch_idx):
            self.loss(*batch)
            method = self.spread if way == "forward" else self.spread.update
            method(variance_by_moments(self(batch[0])))
            self.log("spread", self.spread)
            self.samples = float(self.spread.weight)

    report, _ = train(module := Scoring())
    assert report.diverged
    assert "spread" in report.checks[-1].metric_errors
    assert module.samples == 32


def test_a_recorded_validation_that_logs_only_python_numbers_does_not_count_as_compared():
    class LogsANumber(Recorded):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(*batch).item())

    report, _ = train(LogsANumber())
    assert {check.stage for check in report.checks} == {"train"}
    assert report.unchecked == ["the validate step, whose checks were skipped"]


def test_a_backward_pass_of_an_inner_problem_does_not_stand_for_the_loss():
    class WithAnInnerLoop(Recorded):
        def training_step(self, batch, batch_idx):
            inner = torch.ones((), requires_grad=True)
            optimizer = torch.optim.SGD([inner], 0.25)
            while (inner_loss := inner**2) > 0.1:
                inner_loss.backward()
                optimizer.step()
            return self.loss(*batch)

    assert train(WithAnInnerLoop())[1] == []
    assert train(WithAnInnerLoop(is_fragile=True))[0].culprits[0].name == "variance_by_moments"
