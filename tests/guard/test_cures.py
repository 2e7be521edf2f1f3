"""A cure is measured on every value, lands between steps, and breaks nothing."""

import copy
import pickle
import subprocess
import sys

import cloudpickle
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_precision_guard import Culprit, Pin, PrecisionGuard, PrecisionGuardPlugin, apply_pins, audit, strict_fp32
from tests.adapters.fabric.loops import fragile_loss, make_fabric, network, train
from tests.helpers import (
    FragileModule,
    Healthy,
    batch,
    fit,
    guard_warnings,
    make_trainer,
    nan_if_rounded,
    tf32_guard,
    variance_by_moments,
)

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
curing = pytest.mark.parametrize("reaction", ["pin", "fallback"])


def predict(model, batches, **options):
    guard = tf32_guard(emulate=True, on_divergence="pin")
    with guard_warnings():
        return make_trainer(guard, **options).predict(model, DataLoader(batches, None)), guard.report


def test_a_pin_does_not_undo_errors_that_cancelled():
    class Cancels(Healthy):
        def predict_step(self, x, batch_idx):
            average = x.new_full((8, 1), 1 / 8)
            first = (x + 300) @ average
            second = (x + 300) @ average
            return first - 300, first - second + 1

    x = batch()[0]
    [(mean, one)], report = predict(Cancels(), [x])
    assert [event.kind for event in report.events] == ["start", "pin"]
    torch.testing.assert_close(mean, x.mean(1, keepdim=True), atol=1e-3, rtol=0)
    torch.testing.assert_close(one, torch.ones_like(one))


def test_the_next_predictions_confirm_a_pin_and_each_is_computed_with_the_cure():
    class TwoPaths(Healthy):
        def predict_step(self, x, batch_idx):
            average = x.new_full((8, 1), 1 / 8)
            if batch_idx == 0:
                return (x + 2000) @ average - 2000
            return (x + 3000) @ average - 3000

    batches = [batch(seed=seed)[0] for seed in range(3)]
    predictions, report = predict(TwoPaths(), batches)
    assert [event.kind for event in report.events] == ["start", "pin", "pin"]
    assert "differs from FP32 again" in report.message
    torch.testing.assert_close(predictions, [x.mean(1, keepdim=True) for x in batches], atol=1e-3, rtol=0)


@pytest.mark.parametrize("reaction", ["auto", "pin"])
def test_a_recorded_batch_gets_the_gradient_of_fp32(reaction):
    def weights_after_one_step(guard):
        fabric = make_fabric(guard)
        model = network()
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        train(fabric, model, optimizer, fragile_loss, steps=1)
        return list(model.parameters())

    with guard_warnings() as told, PrecisionGuardPlugin("tf32", emulate=True, on_divergence=reaction) as guard:
        cured = weights_after_one_step(guard)
    assert "left out" not in str(told[0])
    torch.testing.assert_close(cured, weights_after_one_step(None))


def test_a_recorded_batch_has_its_share_of_an_accumulated_gradient():
    class Recorded(FragileModule):
        numbers = iter(range(100))

        def training_step(self, batch, batch_idx):
            next(self.numbers)
            return self.loss(*batch)

        def on_before_optimizer_step(self, optimizer):
            self.gradient = self.net[0].weight.grad.clone()

    plain, model = Recorded(), Recorded()
    fit(plain, accumulate_grad_batches=4)
    assert fit(model, PrecisionGuard(emulate=True), accumulate_grad_batches=4)
    torch.testing.assert_close(model.gradient, plain.gradient)


class Shared(nn.Module):
    """Under bf16 its helper is at fault only for a large ``offset``."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset
        self.weight = nn.Parameter(torch.full((16,), 0.1))

    def distances(self, x):
        a, b = x + self.offset + self.weight, x + self.offset
        products = a @ b.T
        return x + (a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * products).min() * min(self.offset, 1)

    def forward(self, x):
        return checkpoint(self.distances, x, use_reentrant=False)


@curing
def test_a_cure_does_not_reach_a_graph_that_awaits_its_recomputation(reaction):
    torch.manual_seed(0)
    with guard_warnings(), PrecisionGuardPlugin(precision="bf16-mixed", on_divergence=reaction) as guard:
        fabric = make_fabric(guard)
        healthy, faulty = fabric.setup(Shared(0)), fabric.setup(Shared(100))
        first = guard.watch(lambda x: checkpoint(healthy, x, use_reentrant=False).square().mean())
        x = torch.randn(8, 16)
        loss = first(x)
        loss = loss + guard.watch(faulty.forward)(x).square().mean()
        assert guard.report.events[-1].kind == reaction
        fabric.backward(loss)
    assert healthy.weight.grad.isfinite().all()


def test_a_pin_for_a_nan_does_not_break_the_recomputation_of_its_step():
    class Checkpointed(Healthy):
        def training_step(self, batch, batch_idx):
            def loss(x, y):
                return self.loss(x, y) + nan_if_rounded(self(x), batch_idx == 3).sum()

            return checkpoint(loss, *batch, use_reentrant=False)

    model, guard = Checkpointed(), PrecisionGuard(on_divergence="pin")
    fit(model, guard, precision="bf16-mixed", max_steps=6)
    assert (guard.report.events[1].kind, guard.report.events[1].step) == ("pin", 3)
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_code_after_a_pin_gets_the_type_that_it_got_before():
    class Typed(Healthy):
        def loss(self, x, y):
            variance = variance_by_moments(self(x) - y)
            self.dtype_seen = variance.dtype
            return variance.float().square().mean()

    model, guard = Typed(), PrecisionGuard(on_divergence="pin")
    fit(model, guard, precision="bf16-mixed")
    assert [event.kind for event in guard.report.events] == ["start", "pin"]
    assert model.dtype_seen == torch.bfloat16


def products(a, b):
    return a @ b.T


ROWS = torch.arange(16)
WRITES = {
    "setitem": lambda bank, values: bank.__setitem__(ROWS, values),
    "index_copy_": lambda bank, values: bank.index_copy_(0, ROWS, values),
    "index_add_": lambda bank, values: bank.index_add_(0, ROWS, values),
    "scatter": lambda bank, values: bank.copy_(torch.scatter(bank, 0, ROWS[:, None].expand(16, 16), values)),
    "lerp_": lambda bank, values: bank.lerp_(values, 1.0),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_wider_result_can_be_written_to_a_16_bit_buffer_in_a_hook(write):
    class Bank(Healthy):
        def loss(self, x, y):
            a, b = 100 + self(x).float(), 100 + y
            return (a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * products(a, b)).min(1).values.mean()

        def on_train_epoch_end(self):
            self.bank = torch.zeros(16, 16, dtype=torch.bfloat16)
            with torch.autocast("cpu", torch.bfloat16):
                self.values = products(*batch())
            write(self.bank, self.values)

    model = Bank()
    fit(model, PrecisionGuard(on_divergence="pin"), precision="bf16-mixed")
    assert model.values.dtype == torch.float32
    assert torch.equal(model.bank, model.values.bfloat16())
    with pytest.raises(RuntimeError):  # It ends with the run.
        write(model.bank, model.values)


def test_a_pin_works_on_weights_that_were_cast_in_inference_mode():
    class Predicts(FragileModule):
        def predict_step(self, x, batch_idx):
            return self.variance(self(x))

    model = Predicts()
    model.variance = nn.Sequential(nn.Linear(8, 8), model.variance)
    pin = Pin(Culprit("variance", "", 0, "module", "variance"), overrides_casts=True)
    with guard_warnings(), apply_pins(model, [pin]):
        [variance] = make_trainer(precision="bf16-true").predict(model, DataLoader([batch()[0]], None))
    assert (variance > 0).all()


def module_pin(name):
    return Pin(Culprit(name, "", 0, "module", name))


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy], ids=["itself", "deepcopy"])
def test_the_pickle_of_a_pinned_model_has_nothing_of_this_package(duplicate):
    model = nn.ModuleDict({"layer": nn.Linear(4, 4), "metric": torchmetrics.SumMetric()})
    with apply_pins(model, [module_pin("layer"), module_pin("metric")]):
        stored = pickle.dumps(duplicate(model))
        with torch.autocast("cpu"):
            assert model["layer"](torch.ones(4)).dtype == torch.float32
    assert b"precision_guard" not in stored
    loaded = pickle.loads(stored)
    assert (loaded["metric"](2.0), loaded["layer"](torch.ones(4)).shape) == (2, (4,))


def test_a_copy_keeps_a_mark_that_lies_under_a_pin():
    model = nn.ModuleDict({"layer": strict_fp32(nn.Linear(4, 4))})
    with apply_pins(model, [module_pin("layer")]):
        duplicate = copy.deepcopy(model)
    with torch.autocast("cpu"):
        assert duplicate["layer"](torch.ones(4)).dtype == torch.float32


LOADS_WITHOUT_THE_PACKAGE = """
import pickle, sys
sys.modules["lightning_precision_guard"] = None
for function in pickle.load(sys.stdin.buffer):
    print(function(pickle.loads(bytes.fromhex(sys.argv[1]))).shape)
"""


def test_cloudpickle_copies_a_pinned_function_so_that_it_runs_without_this_package():
    offset = 300

    def by_line(x):
        return (x + offset) @ x.new_full((8, 1), 1 / 8) - offset

    def whole(x, *, scale=1):
        return scale * torch.relu(x + offset)

    x = batch()[0]
    model = nn.Module()
    model.functions = by_line, whole
    code = whole.__code__
    with apply_pins(model, [*audit(by_line, x).pins, Pin(Culprit("whole", code.co_filename, code.co_firstlineno))]):
        assert whole.__code__ is not code
        stored = cloudpickle.dumps(model.functions)
    assert b"lightning_precision_guard" not in stored
    assert [tuple(function(x).shape) for function in pickle.loads(stored)] == [(16, 1), (16, 8)]
    command = [sys.executable, "-c", LOADS_WITHOUT_THE_PACKAGE, pickle.dumps(x).hex()]
    printed = subprocess.run(command, input=stored, capture_output=True, check=True).stdout
    assert printed.decode().splitlines() == ["torch.Size([16, 1])", "torch.Size([16, 8])"]
