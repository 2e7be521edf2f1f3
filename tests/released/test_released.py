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

RELEASED = Path(__file__).parent
SIGNATURES = [
    pytest.param(name, parameters, id=f"{path.parent.name}-{name}")
    for path in sorted(RELEASED.glob("*/signatures.json"))
    for name, parameters in json.loads(path.read_text()).items()
]
CHANGED_DEFAULTS = {("policy", "'tf32'"): "'auto'", ("on_divergence", "'warn'"): "'auto'"}  # See CHANGELOG.md.


@pytest.fixture(params=["format_1", "format_2"])
def stored(request):
    return RELEASED / request.param


@pytest.fixture
def model(monkeypatch):
    monkeypatch.syspath_prepend(RELEASED)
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


def test_report_keeps_every_value(stored, tmp_path):
    Report.load(stored / "report.json").save(tmp_path / "again.json")
    before, again = (json.loads(path.read_text()) for path in (stored / "report.json", tmp_path / "again.json"))
    checks = [{"limits": {}} | check for check in before["checks"]]
    assert {key: again[key] for key in before} == before | {"version": 2, "checks": checks}


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_checkpoint_resumes_with_its_pin(stored, model):
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="pin")
    assert_stays_pinned(guard, model, ckpt_path=stored / "pinned.ckpt")
    assert guard.report.checks[:4] == Report.load(stored / "report.json").checks


def test_fabric_checkpoint_brings_its_report_and_pin(stored, model):
    with PrecisionGuardPlugin("tf32", emulate=True, on_divergence="pin") as guard:
        fabric = L.Fabric(accelerator="cpu", plugins=[guard])
        fabric.load(stored / "fabric.ckpt", {"model": fabric.setup(model), "guard": guard})
        assert [culprit.target for culprit in guard.report.culprits] == ["nearest"]
        assert guard.report.checks
        assert is_exact(model)


def test_failure_file_replays(stored, model):
    with emulate_tf32():
        report = replay_failure(stored / "precision_failure.pt", model)
    assert [culprit.target for culprit in report.culprits] == ["nearest"]


def test_pickled_guard_keeps_its_report_and_runs(stored, model):
    guard = torch.load(stored / "guard.pickle", weights_only=False)
    assert guard.report.checks == Report.load(stored / "report.json").checks
    [pin] = guard.state_dict()["pins"]
    assert pin["scope"]["target"] == {"format_1": "nearest", "format_2": "model.Nearest.forward"}[stored.name]
    with pytest.warns(package.PrecisionDivergenceWarning, match="pinned nearest"):
        make_trainer(guard).fit(model)


@pytest.mark.parametrize(("name", "checks", "step"), [("plugin", 4, 7), ("plugin_unused", 0, 0)])
def test_pickled_plugin_keeps_its_state_and_runs(model, name, checks, step):
    with torch.load(RELEASED / "format_1" / f"{name}.pickle", weights_only=False) as guard:
        assert (len(guard.report.checks), guard.state_dict()["step"]) == (checks, step)
        L.Fabric(accelerator="cpu", plugins=[guard]).setup(model)
        assert guard.precision == "bf16-mixed"


def test_pickled_plugin_brings_its_pin(model):
    with torch.load(RELEASED / "format_2" / "plugin.pickle", weights_only=False) as guard:
        assert (len(guard.report.checks), guard.state_dict()["step"]) == (4, 8)
        L.Fabric(accelerator="cpu", plugins=[guard]).setup(model)
        assert is_exact(model)
    assert not is_exact(model)


def test_pickled_module_keeps_its_mark(stored, model):
    assert is_exact(torch.load(stored / "marked_module.pickle", weights_only=False))


def test_dumped_config_builds_the_guard(stored, model, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    yaml = pytest.importorskip("yaml")
    monkeypatch.setattr(sys, "argv", ["train"])
    callbacks = yaml.safe_load((stored / "cli_config.yaml").read_text())["trainer"]["callbacks"]
    cli = LightningCLI(type(model), args={"trainer": {"callbacks": callbacks, "logger": False}}, run=False)
    [guard] = [callback for callback in cli.trainer.callbacks if isinstance(callback, PrecisionGuard)]
    with emulate_tf32():
        assert_stays_pinned(guard, model)


@pytest.mark.parametrize(("name", "released"), SIGNATURES)
def test_public_signatures_only_grow(name, released):
    import_module("lightning_precision_guard.cli")
    value = operator.attrgetter(name)(package)
    if name == "cli.PrecisionGuardCLI":  # Its parameters are LightningCLI's, which vary with Lightning's release.
        assert inspect.signature(value) == inspect.signature(value.__base__)
        return
    now = inspect.signature(value).parameters if released else {}
    for place, (parameter, kind, default) in enumerate(released or ()):
        assert now[parameter].kind.name == kind
        assert kind != "POSITIONAL_OR_KEYWORD" or list(now).index(parameter) == place
        if isinstance(default, bool):  # The later file says only whether the parameter is required.
            assert default or now[parameter].default is not inspect.Parameter.empty or "VAR" in kind
            continue
        if name.startswith("PrecisionGuard"):
            default = CHANGED_DEFAULTS.get((parameter, default), default)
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
