"""What users stored with an earlier release opens whole, and what they wrote against it still runs."""

import inspect
import io
import json
import operator
import sys
from importlib import import_module
from pathlib import Path

import lightning as L
import pytest
import torch

import lightning_precision_guard as package
from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin, Report, emulate_tf32, replay_failure
from tests.helpers import FragileModule, fit, guard_warnings, make_trainer

STORED = Path(__file__).parent / "released" / "0.1"
SIGNATURES = json.loads((STORED / "signatures.json").read_text())


@pytest.fixture
def model(monkeypatch):
    monkeypatch.syspath_prepend(STORED.parent)
    monkeypatch.delitem(sys.modules, "model", raising=False)
    yield import_module("model").Align()
    del sys.modules["model"]


def is_exact(model):
    points = 100 + torch.rand(32, 3)
    with emulate_tf32(), package.precision_policy("tf32"):
        return torch.equal(model.nearest(points + 0.1, points), fp32_distance(points))


@package.strict_fp32
def fp32_distance(points):
    return torch.cdist(points + 0.1, points).min(1).values.mean()


def assert_stays_pinned(guard, model, **options):
    class Observer(L.Callback):
        def on_train_batch_start(self, *_):
            seen.append(is_exact(model))

    seen = []
    assert not is_exact(model)
    with guard_warnings() as told:
        make_trainer(guard, Observer(), max_epochs=2).fit(model, **options)
    assert seen
    assert all(seen)
    assert not told


def test_report_keeps_every_value(tmp_path):
    Report.load(STORED / "report.json").save(tmp_path / "again.json")
    stored, again = (json.loads(path.read_text()) for path in (STORED / "report.json", tmp_path / "again.json"))
    checks = [check | {"limits": {}} for check in stored["checks"]]
    assert {key: again[key] for key in stored} == stored | {"version": 2, "checks": checks}


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_checkpoint_resumes_with_its_pin(model):
    guard = PrecisionGuard(emulate=True, on_divergence="pin")
    assert_stays_pinned(guard, model, ckpt_path=STORED / "pinned.ckpt")
    assert guard.report.checks[:4] == Report.load(STORED / "report.json").checks


def test_fabric_checkpoint_brings_its_report_and_pin(model):
    with PrecisionGuardPlugin(emulate=True, on_divergence="pin") as guard:
        fabric = L.Fabric(accelerator="cpu", plugins=[guard])
        fabric.load(STORED / "fabric.ckpt", {"model": fabric.setup(model), "guard": guard})
        assert [culprit.target for culprit in guard.report.culprits] == ["nearest"]
        assert guard.report.checks
        assert is_exact(model)


def test_failure_file_replays(model):
    with emulate_tf32():
        report = replay_failure(STORED / "precision_failure.pt", model)
    assert [culprit.target for culprit in report.culprits] == ["nearest"]


def test_pickled_guard_keeps_its_report_and_runs(model):
    guard = torch.load(STORED / "guard.pickle", weights_only=False)
    assert guard.report.checks == Report.load(STORED / "report.json").checks
    assert [pin["scope"]["target"] for pin in guard.state_dict()["pins"]] == ["nearest"]
    with pytest.warns(package.PrecisionDivergenceWarning, match="pinned nearest"):
        make_trainer(guard).fit(model)


@pytest.mark.parametrize(("name", "checks", "step"), [("plugin", 4, 7), ("plugin_unused", 0, 0)])
def test_pickled_plugin_keeps_its_state_and_runs(model, name, checks, step):
    with torch.load(STORED / f"{name}.pickle", weights_only=False) as guard:
        assert (len(guard.report.checks), guard.state_dict()["step"]) == (checks, step)
        L.Fabric(accelerator="cpu", plugins=[guard]).setup(model)
        assert guard.precision == "bf16-mixed"


def test_pickled_module_keeps_its_mark(model):
    assert is_exact(torch.load(STORED / "marked_module.pickle", weights_only=False))


def test_dumped_config_builds_the_guard(model, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    yaml = pytest.importorskip("yaml")
    monkeypatch.setattr(sys, "argv", ["train"])
    callbacks = yaml.safe_load((STORED / "cli_config.yaml").read_text())["trainer"]["callbacks"]
    cli = LightningCLI(type(model), args={"trainer": {"callbacks": callbacks, "logger": False}}, run=False)
    [guard] = [callback for callback in cli.trainer.callbacks if isinstance(callback, PrecisionGuard)]
    with emulate_tf32():
        assert_stays_pinned(guard, model)


@pytest.mark.parametrize("name", SIGNATURES)
def test_public_signatures_only_grow(name):
    import_module("lightning_precision_guard.cli")
    value, released = operator.attrgetter(name)(package), SIGNATURES[name]
    if name == "cli.PrecisionGuardCLI":  # Its parameters are LightningCLI's, which vary with Lightning's release.
        assert inspect.signature(value) == inspect.signature(value.__base__)
        return
    now = inspect.signature(value).parameters if released else {}
    for place, (parameter, kind, default) in enumerate(released or ()):
        assert now[parameter].kind.name == kind
        assert kind != "POSITIONAL_OR_KEYWORD" or list(now).index(parameter) == place
        assert default in (None, repr(now[parameter].default))


@pytest.mark.parametrize("cls", [PrecisionGuard, PrecisionGuardPlugin])
def test_a_guard_pickles_as_its_public_class_and_plain_data(cls):
    guard = cls(emulate=True, on_divergence="pin", schedule={3: "fp32"})
    if cls is PrecisionGuard:
        assert fit(FragileModule(), guard)
    torch.save(guard, file := io.BytesIO())
    assert b"lightning_precision_guard._" not in file.getvalue()
    with torch.serialization.safe_globals([cls]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded.state_dict() == guard.state_dict()
