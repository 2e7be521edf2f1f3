"""The blame goes to the call or the line that does the harm, and the advice fits that line."""

import re
import sys

import pytest
import torch
from torch import nn

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin, apply_pins, audit
from tests.adapters.fabric.loops import make_fabric, set_up, train
from tests.helpers import Healthy, batch, fit, guard_warnings, loader, make_trainer, variance_by_moments

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
AVERAGE = torch.full((8, 1), 1 / 8)


def large_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 8))


class OneLine(Healthy):
    def __init__(self):
        super().__init__()
        self.net = large_network()

    def training_step(self, batch, batch_idx):
        return ((self.net(batch[0]).float() + 3000) @ AVERAGE - 3000).square().mean()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_network_on_the_line_at_fault_stays_fast(precision):
    guard = PrecisionGuard(emulate=precision == "32-true", on_divergence="pin")
    [told] = fit(OneLine(), guard, precision=precision)
    assert "compute `self.net(batch[0]).float()` beforehand, and put the rest of the line under" in str(told)
    assert [event.kind for event in guard.report.events] == ["start", "pin"]
    assert guard.report.fast_share > 0.99
    assert guard.report.checks[-1].grad_error < 0.02


def test_a_saved_pin_spares_the_same_call(tmp_path):
    guard = PrecisionGuard(emulate=True, on_divergence="warn")
    fit(model := OneLine(), guard)
    guard.report.save(tmp_path / "report.json")
    outputs = []
    model.net.register_forward_hook(lambda module, args, output: outputs.append(output))
    with torch.autocast("cpu"), apply_pins(model, tmp_path / "report.json"):
        loss = model.training_step(batch(), 0)
    assert (outputs[0].dtype, loss.dtype) == (torch.bfloat16, torch.float32)


def loss_of(model, x, y):
    return ((model(x) + 3000) @ AVERAGE - 3000).square().mean()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 does not tell the calls on one line apart")
def test_a_recording_spares_the_network_too():
    with guard_warnings() as told, PrecisionGuardPlugin("tf32", emulate=True, on_divergence="pin") as guard:
        fabric = make_fabric(guard)
        train(fabric, *set_up(fabric, large_network()), loss_of)
    assert "compute `model(x)` beforehand" in str(told[0])
    assert guard.report.fast_share > 0.99
    assert not guard.report.checks[-1].suspicious


class LocalVariance(nn.Module):
    def forward(self, image):
        box = torch.full((1, 1, 3), 1 / 3)
        mean = torch.conv1d(image + 50, box)
        return (torch.conv1d((image + 50).square(), box) - mean.square()).square().mean()


def test_a_loss_beside_convolutions_with_a_bias_is_named_alone():
    class Registers(Healthy):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Conv1d(1, 64, 1), nn.ReLU(), nn.Conv1d(64, 64, 1), nn.ReLU(), nn.Conv1d(64, 1, 1)
            )
            self.variance = LocalVariance()

        def training_step(self, batch, batch_idx):
            return self.variance(self.net(batch[0][:, None]) + batch[1][:, None])

    guard = PrecisionGuard(on_divergence="pin")
    fit(Registers(), guard, precision="bf16-mixed")
    assert [culprit.name for culprit in guard.report.culprits] == ["variance"]
    assert guard.report.fast_share > 0.99


def pooled(values):
    rows = torch.zeros(len(values), dtype=torch.long)
    total = values.new_zeros(1).index_add_(0, rows, values[:, 0])
    return total / len(values)


def test_a_layer_that_only_hands_on_its_type_is_not_blamed():
    class Pools(Healthy):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 8), nn.ReLU())

        def loss(self, x, y):
            return pooled(self.net(x.repeat(256, 1))).float().sum()

    guard = PrecisionGuard(on_divergence="pin")
    fit(Pools(), guard, precision="bf16-mixed")
    assert [culprit.name for culprit in guard.report.culprits] == ["pooled"]
    assert ["index_add_" in site.source for site in guard.report.sites] == [True]


def test_no_cast_is_blamed_where_none_loses_anything():
    class Harmonics(Healthy):
        def predict_step(self, batch, batch_idx):
            steps = torch.arange(1, 9).to(batch[0]) / 7
            phase = steps.cumsum(-1) * 1000
            return phase.sin()

    guard = PrecisionGuard()
    with guard_warnings():
        make_trainer(guard, precision="bf16-true").predict(Harmonics(), loader())
    assert any("cumsum" in site.source for site in guard.report.sites)
    assert "remove the cast" not in guard.report.message


def nearly_equal_probabilities(logits):
    probabilities = (logits / 300).softmax(-1)
    return probabilities @ probabilities.T - 1 / 8


@pytest.mark.parametrize(
    ("function", "may_centre"),
    [(variance_by_moments, True), (nearly_equal_probabilities, False)],
    ids=["data", "softmax"],
)
def test_only_values_that_can_be_centred_get_that_advice(function, may_centre):
    message = audit(function, batch()[0]).message
    assert "A cancellation" in message
    assert ("try centring" in message) == may_centre


def test_a_warning_has_one_figure_for_the_fast_share():
    class SharesItsFunction(Healthy):
        def __init__(self):
            super().__init__()
            self.net, self.head = large_network(), nn.Linear(8, 8)

        def loss(self, x, y):
            return self.finish(self.net(x))

        def finish(self, hidden):
            hidden = hidden @ torch.eye(8, 64) @ torch.eye(64, 8)
            return ((hidden + 3000) @ AVERAGE - 3000).square().mean()

    guard = PrecisionGuard(emulate=True)
    [told] = fit(SharesItsFunction(), guard)
    assert re.findall(r"(?:over )?\d+% of matmul work", str(told)) == ["over 99% of matmul work"]
    assert "which keeps less of the work fast" in str(told)
