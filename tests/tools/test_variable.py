"""PRECISION_GUARD, through the entry points of the installed package."""

import copy
import gc
import io
import subprocess
import sys

import lightning as L
import lightning_fabric
import pytest
import pytorch_lightning
import torch

from lightning_precision_guard import PrecisionDivergenceWarning, PrecisionGuard, PrecisionGuardPlugin, apply_pins
from lightning_precision_guard._adapters.fabric import added_adapter
from lightning_precision_guard.cli import PrecisionGuardCLI
from tests.adapters.fabric.loops import (
    FragileNetwork,
    Rows,
    fingerprint,
    make_fabric,
    network,
    set_up,
    tf32_allowed,
    train,
)
from tests.helpers import FragileFunction, Healthy, fit, guard_warnings, loader, make_trainer
from tests.test_cli import QUIET, Model, StandaloneModel

pytestmark = [
    pytest.mark.filterwarnings("ignore:You defined a `validation_step`"),
    pytest.mark.filterwarnings("ignore::lightning_precision_guard.PrecisionDivergenceWarning"),
]
EMULATED = "policy=tf32,emulate=true"


@pytest.fixture
def variable(monkeypatch, nothing_leaks):
    """Sets it. At the test's end, the runs of Fabrics end as they would with the process."""
    yield lambda value: monkeypatch.setenv("PRECISION_GUARD", value)
    end_fabric_runs()


def end_fabric_runs():
    for finalizer in reversed(list(added_adapter._finalizers.values())):
        finalizer()


def guards(trainer):
    return [callback for callback in trainer.callbacks if isinstance(callback, PrecisionGuard)]


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_unset_it_adds_nothing_prints_nothing_and_imports_next_to_nothing():
    code = (
        "import sys, lightning as L\n"
        "print(len(L.Trainer(barebones=True).callbacks), L.Fabric()._callbacks)\n"
        "print(*sorted(name.partition('.')[2] for name in sys.modules if 'precision_guard.' in name))"
    )
    done = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True, check=True)
    assert done.stdout.splitlines() == ["0 []", "_legacy _patches _records _tools _tools.entry_points"]
    assert "guard" not in done.stderr.lower()


@pytest.mark.parametrize("value", ["", "0", "False", " off ", "enabled=false"])
def test_it_can_be_off(variable, value):
    variable(value)
    assert not make_trainer().callbacks


def test_the_policy_is_inherit_and_the_numbers_stay(variable):
    plain, guarded = Healthy(), Healthy()
    fit(plain, precision="bf16-mixed")
    variable("1")
    trainer = make_trainer(precision="bf16-mixed")
    trainer.fit(guarded, loader())
    [guard] = guards(trainer)
    assert len(guard.report.checks) == 3
    assert not guard.report.state.tf32_matmul
    torch.testing.assert_close(guarded.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_flag_that_the_program_sets_in_a_hook_is_its_own(variable, free_flags):
    class Fast(FragileFunction):
        def on_train_epoch_start(self):
            torch.set_float32_matmul_precision("high")

    variable("emulate=1")
    assert [type(warning) for warning in fit(Fast())] == [PrecisionDivergenceWarning]
    assert torch.get_float32_matmul_precision() == "high"


@pytest.mark.parametrize(
    ("value", "name", "expected"),
    [
        ("policy=tf32-train, on_divergence=pin,", "on_divergence", "pin"),
        ("on-divergence=raise", "on_divergence", "raise"),
        ("strict_stages=validate,test,shadow=0", "strict_stages", ("validate", "test")),
        ("strict_modules=[a, b],shadow=false", "strict_modules", ("a", "b")),
        ("strict_modules=*.head,layers.[01]", "strict_modules", ("*.head", "layers.[01]")),
        ("strict_modules=[*.head,body]", "strict_modules", ("*.head", "body")),
        ("metric_tolerance={val_ece: off, 'val_*': 2%}", "metric_tolerance", {"val_ece": float("inf"), "val_*": 0.02}),
        ("check_every_n_steps=5", "check_every_n_steps", 5),
    ],
)
def test_it_takes_options(variable, value, name, expected):
    variable(value)
    [guard] = guards(make_trainer())
    assert getattr(guard._guard.options, name) == expected


@pytest.mark.parametrize("build", [make_trainer, make_fabric])
@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ("tf32", "policy=tf32-train"),
        ("polcy=tf32", "Did you mean 'policy'"),
        ("policy=tf31", "Choose from"),
        ("policy=tf32,policy=fp32", "twice"),
        ("policy=tf32,emulate", "Choose from"),
        ("schedule={0: ", "flow"),
        ("pins=absent.json", "absent.json"),
    ],
)
def test_a_bad_value_fails_at_once_and_names_the_variable(variable, build, value, advice):
    variable(value)
    with pytest.raises(ValueError, match="PRECISION_GUARD") as raised:
        build()
    assert repr(value) in str(raised.value)
    assert advice in str(raised.value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_standalone_trainer_gets_one(variable):
    variable(EMULATED)
    trainer = pytorch_lightning.Trainer(**QUIET)
    trainer.fit(StandaloneModel())
    assert guards(trainer)[0].report.checks


class Configures(Healthy):
    def configure_callbacks(self):
        self.guard = PrecisionGuard("fp32")
        return [self.guard]


@pytest.mark.parametrize("way", ["passed", "disabled", "configured", "appended"])
def test_the_programs_own_guard_wins(variable, way):
    variable(EMULATED)
    own, model = PrecisionGuard("fp32", enabled=way != "disabled"), Configures() if way == "configured" else Healthy()
    trainer = make_trainer(*[own] * (way in ("passed", "disabled")))
    trainer.callbacks += [own] * (way == "appended")
    trainer.fit(model, loader())
    [guard] = guards(trainer)
    assert guard is getattr(model, "guard", own)
    assert not guard.report.checks


def test_it_stays_out_of_what_a_library_saves(variable):
    variable(EMULATED)
    given = [L.pytorch.callbacks.LambdaCallback()]
    trainer = L.Trainer(callbacks=given, **QUIET)
    trainer.fit(Healthy(), loader())
    trainer.save_checkpoint("model.ckpt")
    assert guards(trainer)[0].report.checks
    assert len(given) == 1
    assert b"guard" not in saved(trainer).lower().replace(b"test_variable", b"")
    assert not torch.load("model.ckpt")["callbacks"]
    assert guards(copy.deepcopy(trainer))


def test_it_stays_out_of_a_saved_config(variable):
    variable(EMULATED)
    defaults = {
        **QUIET,
        "logger": {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "."}},
    }
    cli = L.pytorch.cli.LightningCLI(Model, args=["fit"], trainer_defaults=defaults, seed_everything_default=False)
    assert guards(cli.trainer)[0].report.checks
    with open(f"{cli.trainer.log_dir}/config.yaml") as file:
        assert "guard" not in file.read().lower()


def test_the_guard_of_a_config_wins(variable):
    variable(EMULATED)
    cli = PrecisionGuardCLI(Model, args=[], run=False, trainer_defaults=QUIET, seed_everything_default=False)
    assert [type(guard) for guard in guards(cli.trainer)] == [PrecisionGuard]


def test_its_pins_go_into_the_checkpoint(variable):
    variable(f"{EMULATED},on_divergence=pin")
    trainer = make_trainer()
    trainer.fit(FragileFunction(), loader())
    trainer.save_checkpoint("model.ckpt")
    with apply_pins(FragileFunction(), "model.ckpt") as handle:
        assert {pin.scope.name for pin in handle.pins} == {"variance_by_moments"}


@pytest.mark.parametrize("package", [L, lightning_fabric])
def test_a_fabric_gets_one(variable, package):
    variable(EMULATED)
    fabric = package.Fabric(accelerator="cpu")
    assert not tf32_allowed()
    with guard_warnings() as told:
        train(fabric, *set_up(fabric, FragileNetwork()))
    assert [type(warning) for warning in told] == [PrecisionDivergenceWarning]
    assert "helpers.py" in str(told[0])


def test_a_fabrics_numbers_and_saved_model_stay(variable):
    def run():
        fabric = make_fabric(precision="bf16-mixed", loggers=Rows())
        model, optimizer = set_up(fabric, network())
        train(fabric, model, optimizer)
        return fingerprint(model, optimizer), fabric.logger, model

    plain = run()[0]
    variable("1")
    bits, logger, model = run()
    assert bits == plain
    assert len(logger.values("loss_fp32")) == 3
    assert b"precision_guard" not in saved(model)


@pytest.mark.parametrize("way", ["plugin", "attach", "late attach"])
def test_a_fabrics_own_guard_wins(variable, way):
    variable(EMULATED)
    own = PrecisionGuardPlugin("fp32")
    fabric = make_fabric(own if way == "plugin" else None)
    if way == "attach":
        own.attach(fabric)
    parts = set_up(fabric, FragileNetwork())
    if way == "late attach":
        own.attach(fabric)
    with guard_warnings() as told, own:
        train(fabric, *parts)
        assert not tf32_allowed()
    assert not told
    assert not added_adapter._finalizers


def test_the_run_of_a_fabric_ends_once_its_model_is_gone(variable):
    def fold():
        fabric = make_fabric()
        train(fabric, *set_up(fabric, network()))

    variable(EMULATED)
    for _ in range(3):
        fold()
        gc.collect()
    assert len(added_adapter._finalizers) == 1
    end_fabric_runs()
    assert not tf32_allowed()
