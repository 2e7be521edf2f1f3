import ast
import gc
import re
from unittest import mock

import pytest
import torch
import torchmetrics
from torch import nn

from lightning_precision_guard import _flags, in_shadow, keep_writes
from lightning_precision_guard._check.measurement import Measurement
from tests import helpers
from tests.helpers import FragileFunction, FragileModule, Healthy, Variance, fit, tf32_guard, variance_by_moments


def blame(model, validate=False, precision="32-true", **options):
    guard = tf32_guard(emulate=precision == "32-true", **options)
    (warning,) = fit(model, guard, validate=validate, precision=precision, max_steps=4 if validate else 1)
    return [culprit.name for culprit in guard.report.culprits], str(warning), guard.report


def pasted(message):
    return {name: ast.literal_eval(value) for name, value in re.findall(r"(strict_\w+)=(\[.*?\])", message)}


class Fragile(Variance):
    def forward(self, x):
        return x + 0.3 * super().forward(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), Fragile()

    def forward(self, x):
        return x + 0.3 * self.norm(self.linear(x))


class Repeated(Healthy):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(Block() for _ in range(6)))


class TwoFaults(FragileModule):
    def loss(self, x, y):
        return super().loss(x, y) + variance_by_moments(self(y) - x).square().mean()


class OnlyInValidation(Healthy):
    def validation_step(self, batch, batch_idx):
        self.log("spread", variance_by_moments(self(batch[0])).abs().mean())


def only_in_gradient(x):
    spread = variance_by_moments(x).square().mean()
    return spread - spread.detach()


class OnlyInGradient(Healthy):
    def loss(self, x, y):
        return super().loss(x, y) + only_in_gradient(self(x) - y)


class ThirdParty(Healthy):
    def loss(self, x, y):
        return torch.cdist(self(x).repeat(2, 1) + 300, y.repeat(2, 1) + 300).mean()


@pytest.mark.parametrize(
    ("model", "precision", "expected"),
    [
        (FragileFunction, "32-true", ["variance_by_moments"]),
        (FragileFunction, "bf16-mixed", ["variance_by_moments"]),
        (FragileFunction, "bf16-true", ["variance_by_moments"]),
        (FragileModule, "32-true", ["variance"]),
        (FragileModule, "bf16-mixed", ["variance"]),
        (Repeated, "32-true", ["net.*.norm"]),
        (TwoFaults, "32-true", ["variance", "variance_by_moments"]),
        (OnlyInValidation, "32-true", ["variance_by_moments"]),
        (OnlyInGradient, "32-true", ["variance_by_moments"]),
        (ThirdParty, "32-true", ["cdist"]),
    ],
)
def test_culprit_is_named_and_the_pasted_fix_ends_the_warning(model, precision, expected):
    names, message, _ = blame(model(), model is OnlyInValidation, precision)
    assert sorted(names) == expected
    guard = tf32_guard(emulate=precision == "32-true", **pasted(message))
    fit(model(), guard, validate=True, precision=precision)
    assert not guard.report.diverged
    assert guard.report.checks


def test_warning_gives_place_remaining_error_fast_share_and_fix():
    _, message, report = blame(FragileFunction())
    (culprit,), line = report.culprits, variance_by_moments.__code__.co_firstlineno
    assert (culprit.file, culprit.line) == (helpers.__file__, line)
    assert culprit.source.startswith("def variance_by_moments")
    assert f"cause: helpers.py:{line + 4}, in variance_by_moments" in message
    assert "97% of matmul work stays on TF32" in message  # 2 * 8 * 32 against 2 * 8 a sample.
    assert "@strict_fp32" in message
    assert 'strict_functions: ["tests.helpers.variance_by_moments"]' in message
    guard = tf32_guard(emulate=True, **pasted(message))
    fit(FragileFunction(), guard, max_steps=1)
    assert f"The gradient error is then {100 * guard.report.checks[0].grad_error:.2g}%" in message


def test_fix_keeps_what_the_user_already_marked():
    _, message, _ = blame(FragileModule(), strict_modules="net.0")
    assert pasted(message) == {"strict_modules": ["net.0", "variance"]}


def test_library_function_is_named_by_its_public_name():
    class Distances(Healthy):
        def loss(self, x, y):
            with torch.autocast("cpu", enabled=False):
                return torchmetrics.functional.pairwise_linear_similarity(self(x) + 300, signs).square().mean()

    signs = torch.tensor([[1.0, -1.0] * 4])
    names, message, _ = blame(Distances(), loss_tolerance=1e-3, grad_tolerance=1e-2)
    assert names == ["pairwise_linear_similarity"]
    assert "which leads to torchmetrics/" in message
    assert "@strict_fp32" not in message


def test_one_culprit_among_500_modules_takes_at_most_40_replays():
    replays = []

    class Large(Healthy):
        def __init__(self):
            super().__init__()
            self.net = nn.ModuleList(Fragile() if index == 317 else nn.Linear(8, 8) for index in range(500))

        def forward(self, x):
            with keep_writes():
                replays.append(in_shadow())
            return sum(layer(x) * (1 if isinstance(layer, Fragile) else 0.01) for layer in self.net)

    assert blame(Large())[0] == ["net.317"]
    assert sum(replays) <= 40


def doubled(x):
    return 2 * x


def test_scope_that_cannot_be_pinned_does_not_hide_the_culprit():
    class Picky(FragileFunction):
        def forward(self, x):
            hidden = self.net(x)
            return torch.zeros_like(hidden).index_add(0, torch.arange(len(x)), doubled(hidden))

    assert blame(Picky(), precision="bf16-mixed")[0] == ["variance_by_moments"]


def test_capped_search_gives_its_best_answer():
    with mock.patch("lightning_precision_guard._locate.bisection.MOST_REPLAYS", 5):
        names, message, _ = blame(Repeated())
    assert names
    assert "best answer so far" in message


class Everywhere(Healthy):
    """More lines share the blame than a warning could list."""

    def training_step(self, batch, batch_idx):
        x, average = self(batch[0]) - batch[1], torch.full((8, 1), 1 / 8)
        total = ((x + 30001) @ average - 30001).square().mean()
        total = total + ((x + 30004) @ average - 30004).square().mean()
        total = total + ((x + 30005) @ average - 30005).square().mean()
        total = total + ((x + 30006) @ average - 30006).square().mean()
        total = total + ((x + 30007) @ average - 30007).square().mean()
        total = total + ((x + 30009) @ average - 30009).square().mean()
        total = total + ((x + 30010) @ average - 30010).square().mean()
        total = total + ((x + 30011) @ average - 30011).square().mean()
        total = total + ((x + 30012) @ average - 30012).square().mean()
        return total + ((x + 30021) @ average - 30021).square().mean()


def test_no_small_set_is_said_so():
    names, message, report = blame(Everywhere())
    assert (names, report.sites) == ([], [])
    assert "no small set" in message


def test_fp32_that_is_far_from_float64_is_no_cure():
    class Hopeless(Healthy):
        def loss(self, x, y):
            return variance_by_moments(0.01 * (self(x) - y)).square().mean()

    assert "FP32 is no cure" in blame(Hopeless())[1]
    assert "no cure" not in blame(FragileFunction())[1]


def test_step_without_float64_is_still_located():
    class OnlyFloat32(FragileFunction):
        def forward(self, x):
            return self.net(x.float())

    assert blame(OnlyFloat32())[0] == ["variance_by_moments"]


def train(model, reaction, **options):
    losses, policies, guard = [], [], tf32_guard(emulate=True, on_divergence=reaction, check_every_n_steps=1)
    model.on_before_backward = lambda loss: (losses.append(loss.item()), policies.append(str(_flags.read().policy)))
    return fit(model, guard, max_epochs=2, **options), losses, policies, guard.report


@pytest.mark.parametrize(("reaction", "policy"), [("pin", "tf32"), ("fallback", "fp32")])
@pytest.mark.parametrize("model", [FragileFunction, FragileModule])
def test_cure_is_announced_once_and_undone_at_the_end(reaction, policy, model):
    model, code = model(), variance_by_moments.__code__
    (warning,), losses, policies, report = train(model, reaction)
    assert "trained with the fault" in str(warning)
    assert max(losses) < 3
    assert set(policies) == {policy}
    assert report.events[-1].kind == reaction
    assert variance_by_moments.__code__ is code
    assert not any("forward" in vars(module) for module in model.modules())


def test_fallback_turns_autocast_off_too():
    _, losses, _, _ = train(FragileFunction(), "fallback", precision="bf16-mixed")
    assert max(losses) < 3


@pytest.mark.parametrize(("seconds", "speaks"), [(-1, True), (600, False)])
def test_only_a_long_search_tells_of_its_progress(seconds, speaks, monkeypatch, caplog):
    monkeypatch.setattr("lightning_precision_guard._locate.trials._SECONDS_BETWEEN_PROGRESS", seconds)
    with caplog.at_level("INFO"):
        blame(FragileModule())
    assert ("searching for the cause, replay 1" in caplog.text) == speaks


def test_pin_reaches_a_local_function():
    def spread(x):
        shifted, average = x + 300, torch.full((8, 1), 1 / 8)
        return (shifted * shifted) @ average - (shifted @ average) ** 2

    class Local(Healthy):
        def loss(self, x, y):
            return spread(self(x) - y).square().mean()

    (warning,), losses, policies, _ = train(Local(), "pin")
    assert "decorate spread with @strict_fp32" in str(warning)
    assert (max(losses) < 3, set(policies)) == (True, {"tf32"})


def test_pin_keeps_checking_and_pins_more():
    class Later(FragileModule):
        def loss(self, x, y):
            return super().loss(x, y) + (
                variance_by_moments(self(y) - x).square().mean() if self.global_step > 3 else 0
            )

    told, losses, policies, report = train(Later(), "pin")
    assert [culprit.name for culprit in report.culprits] == ["variance", "variance_by_moments"]
    assert (len(told), max(losses) < 6, set(policies)) == (1, True, {"tf32"})


def test_pin_falls_back_when_it_cannot_help():
    (warning,), losses, policies, _ = train(Everywhere(), "pin")
    assert "falling back" in str(warning)
    assert (max(losses) < 3, set(policies)) == (True, {"fp32"})


@pytest.mark.parametrize("trial", range(1, 6))
def test_a_passing_failure_does_not_mislead_the_search(trial, monkeypatch):
    trials, errors_of = [], Measurement.errors_of

    def failing_once(measurement, variant, *hooks):
        if hooks and hooks[0].selector and len(trials.append(1) or trials) == trial:
            raise torch.OutOfMemoryError("out of memory")
        return errors_of(measurement, variant, *hooks)

    monkeypatch.setattr(Measurement, "errors_of", failing_once)
    assert sorted(blame(TwoFaults())[0]) == ["variance", "variance_by_moments"]
    assert len(trials) > trial


def test_the_search_needs_no_scan_of_the_heap():
    gc.freeze()
    try:
        assert blame(FragileFunction())[0] == ["variance_by_moments"]
    finally:
        gc.unfreeze()
