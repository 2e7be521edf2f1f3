"""The pins of a run, in plain PyTorch, in another guard and in another process."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.tuner import Tuner

from lightning_precision_guard import (
    Culprit,
    Pin,
    PrecisionGuard,
    PrecisionGuardPlugin,
    Report,
    apply_pins,
    audit,
    emulate_tf32,
)
from tests.adapters.fabric.loops import set_up, train
from tests.helpers import FragileFunction, FragileModule, Healthy, batch, fit, guard_warnings, loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
RELEASED = Path(__file__).parents[1] / "released"


def error_of(model):
    exact = model.loss(*batch())
    with emulate_tf32():
        return abs(model.loss(*batch()) / exact - 1).item()


def found_in(cls, **options):
    guard = PrecisionGuard(emulate=True, **options)
    assert fit(cls(), guard)
    return guard.report


@pytest.mark.parametrize("on_divergence", ["warn", "pin", "fallback"])
@pytest.mark.parametrize("cls", [FragileFunction, FragileModule])
def test_a_report_cures_a_fresh_model_for_the_length_of_a_block(cls, on_divergence):
    report, model = found_in(cls, on_divergence=on_divergence), cls()
    with apply_pins(model, report) as handle:
        assert error_of(model) < 0.05
    assert error_of(model) > 1
    assert [pin.scope.file for pin in handle.pins] == ["helpers.py"]


def test_handles_end_in_any_order():
    model = FragileModule()
    report = audit(model.loss, *batch())
    first, second = apply_pins(model, report), apply_pins(model, report)
    first.remove()
    first.remove()
    assert error_of(model) < 0.05
    second.remove()
    assert error_of(model) > 1


def test_handles_of_a_submodule_end_in_any_order():
    model, pins = FragileModule(), [Pin(Culprit("variance", "", 0, "module"))]
    first, second = apply_pins(model, pins), apply_pins(model, pins)
    first.remove()
    assert error_of(model) < 0.05
    second.remove()
    assert error_of(model) > 1


class Explosive:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


def test_a_checkpoint_gives_its_pins_and_runs_none_of_its_code():
    class Configured(FragileFunction):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["extra"] = [Explosive(), argparse.Namespace(a={1}), {Path("a"): torch.nn.Linear(1, 1)}]

    trainer = make_trainer(PrecisionGuard(emulate=True, on_divergence="pin"))
    with guard_warnings():
        trainer.fit(Configured(), loader())
    trainer.save_checkpoint("last.ckpt")
    with apply_pins(model := FragileFunction(), Path("last.ckpt")):
        assert error_of(model) < 0.05
    assert not os.path.exists("exploded")


def test_a_fabric_checkpoint_cures_a_set_up_module():
    with PrecisionGuardPlugin(emulate=True, pins=[Pin(Culprit("variance", "", 0, "module"))]) as guard:
        fabric = L.Fabric(accelerator="cpu", plugins=[guard])
        model, optimizer = set_up(fabric, FragileModule())
        train(fabric, model, optimizer, guard.watch(lambda model, x, y: model.loss(x, y)))
        fabric.save("fabric.ckpt", {"model": model, "my guard": guard})
    assert (bool(guard.report.checks), guard.report.diverged) == (True, False)
    inner = FragileModule()
    with apply_pins(L.Fabric(accelerator="cpu").setup(inner), "fabric.ckpt"):
        assert error_of(inner) < 0.05


@pytest.mark.parametrize("name", ["report.json", "pinned.ckpt", "fabric.ckpt"])
def test_released_files_give_their_culprits(name):
    model = torch.nn.ModuleDict({"nearest": torch.nn.Identity()})
    with apply_pins(model, RELEASED / "format_1" / name) as handle:
        assert [pin.name for pin in handle.pins] == ["nearest"]


def test_a_pin_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("open('imported', 'w')\ndef f(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    Report(pins=[Pin(Culprit("f", "planted.py", 2, target="planted.f"))]).save("pins.json")
    with pytest.raises(ValueError, match=r"function f is gone or has changed, or planted\.py is not imported"):
        apply_pins(Healthy(), "pins.json")
    assert not os.path.exists("imported")


def test_a_pin_that_matches_nothing_is_named_and_none_is_applied():
    [pin], model = found_in(FragileFunction).pins, FragileFunction()
    lost = [replace(pin, statement="y = a @ b"), Pin(Culprit("head", "", 0, "module"))]
    with pytest.raises(ValueError, match=r"`y = a @ b` of variance_by_moments \(helpers.py:\d+\).*submodule 'head'"):
        apply_pins(model, [pin, *lost])
    assert error_of(model) > 1
    with pytest.raises(ValueError, match="pins: The model has no submodule 'head'"):
        fit(model, PrecisionGuard(pins=Report(pins=[pin, lost[1]])))


def test_bad_sources_are_named():
    torch.save({"state_dict": {}}, "plain.ckpt")
    Path("notes.txt").write_text("pins")
    for source, message in [
        ("plain.ckpt", "plain.ckpt holds no guard's state"),
        ("notes.txt", "notes.txt: damaged, or not a report"),
        (3, "3 has no pins. Pass a Report"),
        (Report(diverged=True, message="spread"), "no pin cures. It says:\nspread"),
    ]:
        with pytest.raises(ValueError, match=message):
            apply_pins(Healthy(), source)
    with pytest.raises(FileNotFoundError, match=r"absent\.json"):
        PrecisionGuard(pins="absent.json")
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        apply_pins("model", Report())


def test_a_guard_that_starts_with_pins_is_silent_and_hands_them_on():
    found_in(FragileFunction).save("pins.json")
    guard, pinned, marked = PrecisionGuard(emulate=True, pins="pins.json"), FragileFunction(), FragileFunction()
    assert not fit(pinned, guard)
    assert guard.report.checks
    assert guard.report.pins == Report.load("pins.json").pins
    fit(marked, PrecisionGuard(emulate=True, on_divergence="pin"))
    assert all(map(torch.equal, pinned.parameters(), marked.parameters()))


@pytest.mark.parametrize("option", ["pins", "strict_modules", "strict_functions"])
def test_the_options_hold_in_the_first_hooks_and_under_the_tuner(option):
    class Early(FragileModule):
        lr = 1e-9

        def measure(self, *args, **kwargs):
            errors.append(abs(self.loss(*batch()).item() / exact - 1))

        setup = on_fit_start = on_before_backward = measure

    errors, exact = [], FragileModule().loss(*batch()).item()
    values = {"strict_modules": "variance", "strict_functions": "tests.helpers.Variance.forward"}
    guard = PrecisionGuard(emulate=True, **{option: values.get(option) or found_in(FragileModule)})
    Tuner(make_trainer(guard)).lr_find(Early(), loader(), num_training=3, max_lr=1e-7, update_attr=False)
    assert len(errors) > 2
    assert max(errors) < 0.05


def test_a_fallback_that_no_pin_replaces_keeps_the_whole_model_in_fp32():
    model = Healthy()
    report = found_in(Healthy, on_divergence="pin", grad_tolerance=1e-7, loss_tolerance=1e-9)
    assert error_of(model) > 0
    with apply_pins(model, report):
        assert error_of(model) == 0


TRAIN = """
import lightning as L, torch
from lightning_precision_guard import PrecisionGuard

def nearest(x):
    return torch.cdist(x[:64], x[64:]).min(1).values

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
    def forward(self, x):
        return self.weight * nearest(x)
    def training_step(self, x):
        return self(x).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)

x = 100 + torch.rand(128, 3, generator=torch.Generator().manual_seed(0))
if __name__ == "__main__":
    guard = PrecisionGuard(emulate=True, on_divergence="pin")
    loader = torch.utils.data.DataLoader([x] * 4, None)
    L.Trainer(max_epochs=1, accelerator="cpu", callbacks=[guard]).fit(Model(), loader)
    guard.report.save("pins.json")
"""
SERVE = """
from lightning_precision_guard import apply_pins, emulate_tf32
from train import Model, x

def nearest(x):
    "Its dotted path is that which the pin has."

model = Model()
exact = model(x)
with emulate_tf32():
    assert not model(x).allclose(exact)
    apply_pins(model, "pins.json")
    assert model(x).equal(exact)
"""


def test_a_report_travels_with_the_code_to_another_folder_and_process(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "train.py").write_text(TRAIN)
    subprocess.run([sys.executable, "train.py"], cwd=first, check=True, capture_output=True)
    assert "first" not in json.dumps(json.loads((first / "pins.json").read_text())["pins"])
    second = Path(shutil.move(first, tmp_path / "second"))
    (second / "train.py").write_text(f"# Every line has moved.\n\n{TRAIN}")
    subprocess.run([sys.executable, "-c", SERVE], cwd=second, check=True)
