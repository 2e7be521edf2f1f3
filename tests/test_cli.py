import inspect
import sys
from dataclasses import fields
from pathlib import Path

import lightning.pytorch.cli
import pytest
import pytorch_lightning.cli
import yaml

from lightning_precision_guard import Policy, PrecisionDivergenceWarning, PrecisionGuard, Report, _flags
from lightning_precision_guard._options import Options
from lightning_precision_guard._report.records import WHOLE_MODEL
from lightning_precision_guard.cli import PrecisionGuardCLI, add_precision_guard_arguments
from tests.helpers import FragileModule, loader

EVERY_OPTION = """
policy: {matmul: tf32, conv: fp32}
strict_stages: [validate, test]
strict_modules: ["net.*"]
strict_functions: [torch.cdist]
schedule: {0: tf32, 3: {matmul: medium}, 90: fp32}
shadow: false
check_every_n_steps: 50
loss_tolerance: 1e-3
grad_tolerance: 0.2
metric_tolerance: {val_ece: off, "val/map.small": 5%, "val_*": 1, "*": 1e-3}
on_divergence: pin
emulate: true
enabled: false
save_failure: true
pins: pins.json
"""
QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
FORMS = ["key", "callbacks"]
pytestmark = [
    pytest.mark.filterwarnings("ignore:You defined a `validation_step`"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:(pytorch_)?lightning"),
]


@pytest.fixture
def pins_file():
    Report(pins=[WHOLE_MODEL]).save("pins.json")


class Model(FragileModule):
    def train_dataloader(self):
        return loader()


class StandaloneModel(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        inner = FragileModule()
        self.net, self.variance = inner.net, inner.variance

    forward, loss, training_step = FragileModule.forward, FragileModule.loss, FragileModule.training_step
    configure_optimizers, train_dataloader = FragileModule.configure_optimizers, Model.train_dataloader


class OwnCLI(lightning.pytorch.cli.LightningCLI):
    def add_arguments_to_parser(self, parser):
        add_precision_guard_arguments(parser)


class StandaloneCLI(pytorch_lightning.cli.LightningCLI):
    def add_arguments_to_parser(self, parser):
        add_precision_guard_arguments(parser)


@pytest.fixture(autouse=True)
def _no_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])


def write_config(form, options):
    """Returns the argument that loads ``options``, which is YAML as typed."""
    head = "precision_guard:"
    if form == "callbacks":
        head = "trainer:\n  callbacks:\n  - class_path: lightning_precision_guard.PrecisionGuard\n    init_args:"
    Path("typed.yaml").write_text("\n      ".join([head, *options.splitlines()]))
    return "--config=typed.yaml"


def launch(form, *args, cli=None, model=Model, run=False):
    cli = cli or (PrecisionGuardCLI if form == "key" else lightning.pytorch.cli.LightningCLI)
    trainer = cli(model, args=list(args), run=run, trainer_defaults=QUIET, seed_everything_default=False).trainer
    return next(callback for callback in trainer.callbacks if isinstance(callback, PrecisionGuard))


def options_of(guard):
    return guard._guard.options


def reprinted(form, capsys, *args):
    with pytest.raises(SystemExit, match="0"):
        launch(form, *args, "--print_config")
    Path("printed.yaml").write_text(capsys.readouterr().out)
    return options_of(launch(form, "--config=printed.yaml"))


@pytest.mark.parametrize(
    ("form", "cli", "model"),
    [
        ("callbacks", lightning.pytorch.cli.LightningCLI, Model),
        ("callbacks", pytorch_lightning.cli.LightningCLI, StandaloneModel),
        ("key", PrecisionGuardCLI, Model),
        ("key", OwnCLI, Model),
        ("key", StandaloneCLI, StandaloneModel),
    ],
)
def test_a_fit_from_yaml_warns_and_its_saved_config_repeats_it(form, cli, model):
    config = write_config(form, "emulate: true\nschedule: {0: {matmul: tf32}}")
    with pytest.warns(PrecisionDivergenceWarning, match="variance"):
        guard = launch(form, "fit", config, cli=cli, model=model, run=True)
    saved = Path("config.yaml")
    saved.write_text(saved.read_text().replace("ckpt_path: null", "").replace("weights_only: null", ""))  # Fit's own.
    assert options_of(launch(form, "--config=config.yaml", cli=cli, model=model)) == options_of(guard)


def test_the_standalone_trainer_takes_a_bare_guard_and_its_marks():
    guard, before = PrecisionGuard(emulate=True, strict_modules="variance"), _flags.read()
    pytorch_lightning.Trainer(callbacks=guard, **QUIET).fit(StandaloneModel())
    assert guard.report.checks
    assert not guard.report.diverged
    assert _flags.read() == before


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.usefixtures("pins_file")
def test_every_option_can_be_written_in_yaml_and_survives_print_config(form, capsys):
    expected, config = Options.parse(yaml.safe_load(EVERY_OPTION)), write_config(form, EVERY_OPTION)
    assert all(getattr(expected, option.name) != getattr(Options(), option.name) for option in fields(Options))
    assert options_of(launch(form, config)) == expected
    again = reprinted(form, capsys, config)
    assert again == expected
    assert list(again.metric_tolerance) == list(expected.metric_tolerance)


def test_the_defaults_survive_print_config(capsys):
    assert reprinted("key", capsys) == Options()


def test_every_option_has_help_text():
    cli = PrecisionGuardCLI(Model, args=[], run=False, trainer_defaults=QUIET, seed_everything_default=False)
    helps = {action.dest: action.help for action in cli.parser._actions}
    for name in inspect.signature(PrecisionGuard).parameters:
        assert len(helps[f"precision_guard.{name}"].split()) > 4


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("policy: FP32", {"policy": "fp32"}),
        ("policy: {conv: fp32}", {"policy": Policy(conv="fp32")}),
        ("strict_stages: Validate", {"strict_stages": ["validate"]}),
        ("strict_stages: validate, test", {"strict_stages": ["validate", "test"]}),
        ("strict_stages:", {}),
        ("schedule: {'0': tf32, '9': FP32}", {"schedule": {0: "tf32", 9: "fp32"}}),
        ("check_every_n_steps: 1e3", {"check_every_n_steps": 1000}),
        ("shadow: off", {"shadow": False}),
        ("strict_modules: [0, 1]", {"strict_modules": ["0", "1"]}),
        ("loss_tolerance: 5%", {"loss_tolerance": 0.05}),
        ("metric_tolerance: 1", {"metric_tolerance": 1.0}),
        ("metric_tolerance: off", {"metric_tolerance": "off"}),
        ("metric_tolerance: {a: 'off', 1: 0.1}", {"metric_tolerance": {"a": "off", "1": 0.1}}),
    ],
)
def test_yaml_as_people_type_it(form, typed, meant):
    assert options_of(launch(form, write_config(form, typed))) == Options.parse(meant)


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("policy=fp32", {"policy": "fp32"}),
        ("policy.conv=fp32", {"policy": Policy(conv="fp32")}),
        ("policy.conv=fp32 policy.matmul=tf32", {"policy": Policy("tf32", "fp32")}),
        ("strict_stages=[validate,test]", {"strict_stages": ["validate", "test"]}),
        ("strict_modules=*.head", {"strict_modules": ["*.head"]}),
        ("strict_modules=[*.attention,head]", {"strict_modules": ["*.attention", "head"]}),
        ("strict_modules+=a strict_modules+=b", {"strict_modules": ["a", "b"]}),
        ("strict_modules=1.10", {"strict_modules": ["1.10"]}),
        ("metric_tolerance=off", {"metric_tolerance": "off"}),
        ("metric_tolerance.ece=off metric_tolerance.val_*=2%", {"metric_tolerance": {"ece": "off", "val_*": 0.02}}),
        ("metric_tolerance.val/map.small=0.1", {"metric_tolerance": {"val/map.small": 0.1}}),
        ('metric_tolerance={"ece":"off","*":0.02}', {"metric_tolerance": {"ece": "off", "*": 0.02}}),
        ("schedule.90=fp32", {"schedule": {90: "fp32"}}),
        ('schedule={"0":"tf32","90":"fp32"}', {"schedule": {0: "tf32", 90: "fp32"}}),
    ],
)
def test_flags_on_the_command_line(flags, meant):
    assert options_of(launch("key", *(f"--precision_guard.{flag}" for flag in flags.split()))) == Options.parse(meant)


@pytest.mark.parametrize("cli", [PrecisionGuardCLI, OwnCLI])
@pytest.mark.parametrize(("typed", "enabled"), [("# all commented out", True), ("true", True), ("false", False)])
def test_the_key_may_have_no_options(cli, typed, enabled):
    guard = launch("key", "fit", write_config("key", typed), cli=cli, run=True)
    assert options_of(guard) == Options(enabled=enabled)


def test_a_list_under_the_key_is_named():
    with pytest.raises(ValueError, match=r"precision_guard: .*options by name"):
        launch("key", write_config("key", "- policy: fp32"))


def test_the_stock_cli_takes_the_short_form():
    guard = launch("callbacks", "--trainer.callbacks+=PrecisionGuard", "--trainer.callbacks.policy=fp32")
    assert options_of(guard) == Options.parse({"policy": "fp32"})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("policy: tf23", "Did you mean 'tf32'"),
        ("policy: {matmul: tf23}", "Did you mean 'tf32'"),
        ("strict_stages: [val]", "'validate'"),
        ("strict_module: [net]", "strict_module"),
        ("loss_tolerance: 0,1", "loss_tolerance"),
        ("metric_tolerance: {val_ece: of}", "or 'off'"),
        ("metric_tolerance: {val_ece: on}", "or 'off'"),
        ("metric_tolerance: {val_ece:off}", "val_ece:off"),
    ],
)
def test_a_mistake_in_yaml_is_named(form, typed, message, capsys):
    with pytest.raises((SystemExit, ValueError)) as failure:
        launch(form, write_config(form, typed))
    assert message in f"{failure.value}{capsys.readouterr().err.partition('error')[2]}"


def test_the_key_and_the_list_together_are_refused_unless_the_key_is_off():
    config = write_config("callbacks", "policy: fp32")
    with pytest.raises((ValueError, RuntimeError), match=r"PrecisionGuard.*Keep one"):
        launch("key", "fit", config, run=True)
    assert launch("key", "fit", config, "--precision_guard.enabled=false", run=True).report.state.policy == "fp32"


@pytest.mark.usefixtures("pins_file")
def test_hydra_instantiates_it_from_its_own_containers():
    utils, omegaconf = pytest.importorskip("hydra.utils"), pytest.importorskip("omegaconf")
    config = omegaconf.OmegaConf.create(f"_target_: lightning_precision_guard.PrecisionGuard{EVERY_OPTION}")
    assert options_of(utils.instantiate(config)) == Options.parse(yaml.safe_load(EVERY_OPTION))
