"""torchao's float8 is checked and pinned. Transformer Engine, which needs a GPU, is imitated and never replayed."""

import copy
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin, strict_fp32
from tests.adapters.fabric.loops import make_fabric
from tests.helpers import Healthy, fit, guard_warnings, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
WIDTH = 32


def in_float8(model):
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except (ImportError, AttributeError) as error:
        pytest.skip(f"torchao does not import on this torch: {error}")
    return convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))


class Block(nn.Module):
    def __init__(self, outlier):
        super().__init__()
        self.outlier = F.one_hot(torch.tensor(0), WIDTH) * outlier
        self.qkv, self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, x):
        x = x + F.scaled_dot_product_attention(*self.qkv(F.layer_norm(x, [WIDTH])).chunk(3, -1), is_causal=True)
        hidden = self.up(F.layer_norm(x, [WIDTH]) + self.outlier)
        return x + self.down(F.gelu(hidden - self.up.weight[:, 0] * self.outlier[0]))


class Transformer(Healthy):
    def __init__(self, outlier=0.0):
        super().__init__()
        self.net = in_float8(nn.Sequential(nn.Embedding(16, WIDTH), Block(0.0), Block(outlier), nn.Linear(WIDTH, 16)))

    def training_step(self, tokens, batch_idx):
        return F.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def validation_step(self, tokens, batch_idx):
        self.log("val_loss", self.training_step(tokens, batch_idx))

    def predict_step(self, tokens, batch_idx):
        return self(tokens[:, :-1])


def sequences():
    return DataLoader((torch.arange(256)[:, None] + torch.arange(17)) % 16, 16)


def train(model, steps=4, **options):
    guard = PrecisionGuard(**options)
    with guard_warnings() as told:
        make_trainer(guard, max_steps=steps).fit(model, sequences(), sequences())
    return guard.report, [str(warning) for warning in told]


def test_a_healthy_transformer_is_checked_in_silence_and_keeps_its_bits():
    report, told = train(model := Transformer(), steps=65)
    train(plain := Transformer(), steps=65, shadow=False)
    assert (told, report.unchecked, report.skipped) == ([], [], [])
    assert {(check.stage, check.format) for check in report.checks} == {("train", "float8"), ("validate", "float8")}
    assert all(0.01 < check.grad_error < 0.2 for check in report.checks if check.stage == "train")
    assert all(map(torch.equal, model.parameters(), plain.parameters()))


@pytest.mark.parametrize("reaction", ["pin", "fallback"])
def test_the_layer_at_fault_is_named_and_kept_out_of_float8(reaction):
    report, [told] = train(model := Transformer(outlier=1e5), on_divergence=reaction)
    assert 'fix: pass strict_modules=["net.2.up"]' in told
    assert [event.kind for event in report.events] == ["start", reaction]
    assert not any(check.suspicious for check in report.checks[1:])
    assert model.training_step(next(iter(sequences())), 0) > 10  # The cure has ended with the run.


def test_the_option_in_the_warning_cures():
    assert train(Transformer(outlier=1e5), strict_modules="net.2.up")[1] == []


def test_a_mark_keeps_a_layer_out_of_float8_without_a_guard():
    plain, x = nn.Sequential(nn.Linear(16, 16)), torch.randn(16, 16)
    layer = in_float8(copy.deepcopy(plain))
    with strict_fp32():
        torch.testing.assert_close(layer(x), plain(x))
    assert not torch.allclose(layer(x), plain(x), atol=1e-3)


def test_a_recorded_loop_finds_the_layer_too():
    with guard_warnings(), PrecisionGuardPlugin() as guard:
        fabric = make_fabric(guard)
        net = Transformer(outlier=1e5).net
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
        fabric.backward(model(next(iter(sequences()))[:, 1:]).square().mean())
        optimizer.step()
    assert [culprit.name for culprit in guard.report.culprits] == ["2.up"]


def test_other_uses_of_float8_are_named():
    class Quantizes(Healthy):
        def loss(self, x, y):
            return super().loss(x.to(torch.float8_e4m3fn).float(), y)

    fit(Quantizes(), guard := PrecisionGuard(emulate=True))
    [text] = guard.report.unchecked
    assert text.startswith("test_float8.py:")
    assert text.endswith("computes in float8 in the FP32 reference")


TRANSFORMER_ENGINE = """
import contextlib, ctypes, torch

history = ctypes.c_int(0)


@contextlib.contextmanager
def fp8_autocast():
    yield
    history.value += 1


class Linear(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x)
"""


def test_transformer_engines_scales_never_advance_in_a_replay(monkeypatch):
    engine = types.ModuleType("transformer_engine")
    exec(TRANSFORMER_ENGINE, vars(engine))
    monkeypatch.setitem(sys.modules, "transformer_engine", engine)

    class Model(Healthy):
        def loss(self, x, y):
            with engine.fp8_autocast():
                return super().loss(x, y)

    model = Model()
    model.net[0] = engine.Linear(8, 32)
    fit(model, guard := PrecisionGuard())
    assert engine.history.value == 4
    assert "the FP8 of Transformer Engine" in guard.report.unchecked
