"""16-bit types and pins in a comparison, and the config that it recommends."""

import io
import os
import re
import sys
from importlib import import_module
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from rich.console import Console

from lightning_precision_guard import Policy, PrecisionGuard, Report, compare_policies
from lightning_precision_guard._tools.compare import results, training
from lightning_precision_guard._tools.compare.advice import conclude
from lightning_precision_guard._tools.compare.candidates import read_candidates
from lightning_precision_guard._tools.compare.recipe import Recipe
from lightning_precision_guard._tools.compare.results import Run
from lightning_precision_guard._tools.main import main
from lightning_precision_guard.cli import PrecisionGuardCLI

PROJECT = """
import lightning as L
import torch

shadowed = []


class Net(L.LightningModule):
    def __init__(self, offset: float = 0.0):
        super().__init__()
        self.linear, self.extra, self.offset = torch.nn.Linear(4, 1), torch.nn.Identity(), offset

    def error(self, batch):
        x, y = batch[:, :4], batch[:, 4:]
        offset = torch.ones_like(y) @ y.new_full((1, 1), self.offset)
        return self.linear(x) + (offset.float() - self.offset) - y

    def training_step(self, batch):
        return self.error(batch).square().mean()

    def on_train_start(self):
        [guard] = [callback for callback in self.trainer.callbacks if hasattr(callback, "report")]
        shadowed.append(guard._guard.options.shadow)

    def validation_step(self, batch):
        self.log("val_loss", self.error(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


class Data(L.LightningDataModule):
    def train_dataloader(self):
        generator = torch.Generator().manual_seed(0)
        x, noise = torch.randn(128, 5, generator=generator).split(4, 1)
        return torch.utils.data.DataLoader(torch.cat([x, x.sum(1, keepdim=True) + 0.3 * noise], 1), 32)

    val_dataloader = train_dataloader
"""
FRAGILE = 1000.25
"""Both TF32 and bfloat16 round it to 1000."""
CONFIG = f"""
model: {{class_path: choice.Net, init_args: {{offset: {FRAGILE}}}}}
data: {{class_path: choice.Data}}
trainer: {{max_steps: 12, accelerator: cpu, logger: false, enable_checkpointing: false, num_sanity_val_steps: 0}}
"""
FAST = {"max_steps": 4, "accelerator": "cpu", "progress": False, "num_sanity_val_steps": 0}


@pytest.fixture
def choice(monkeypatch):
    Path("choice.py").write_text(PROJECT)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "argv", ["train"])
    yield import_module("choice")
    del sys.modules["choice"]


@pytest.fixture
def each_row_is_faster(monkeypatch):
    """What a GPU might measure. On a CPU nothing beats FP32 for so small a model."""
    seconds = (0.5**count for count in range(100))
    monkeypatch.setattr(training._StepTimer, "seconds_per_step", lambda self: next(seconds))


def compare(cls, choice, policies, seeds=1, offset=0.0, **options):
    comparison = compare_policies(lambda: (cls(offset), choice.Data()), policies, seeds, **{**FAST, **options})
    assert not [run.error for run in comparison.runs if run.error]
    return comparison


def under_cli(*configs, cls=LightningCLI):
    for number, text in enumerate(configs):
        Path(f"{number}.yaml").write_text(text, encoding="utf-8")
    words = [f"--config={number}.yaml" for number in range(len(configs))]
    return cls(args=[*words, "--seed_everything=0"], run=False, save_config_callback=None)


def from_python(code, **options):
    """The Trainer that the code builds in an empty namespace, with ``options`` added as a user would add them."""
    exec(code.replace("Trainer(", "Trainer(**options, "), names := {"options": options})
    return names["trainer"]


def score(trainer, model, data):
    trainer.fit(model, data)
    return trainer.validate(model, data, verbose=False)[0]["val_loss"]


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["tf32", "medium", Policy("tf32", "tf32", train_only=True)], "tf32 medium tf32-train"),
        (["tf32-train", " BF16-Mixed"], "tf32-train tf32-train+pins bf16-mixed bf16-mixed+pins"),
        (["high + Pins", "16-mixed+nopins", "tf32+pins", "fp32"], "tf32+pins 16-mixed"),
    ],
)
def test_names_give_rows(names, rows):
    assert [str(candidate) for candidate in read_candidates(names)] == ["fp32", *rows.split()]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fp16-mixed", "'fp16-mixed' is not valid.*'tf32-train'.*Did you mean '(bf)?16-mixed'"),
        ("bf16-true", "'bf16-true' is not valid.*'bf16-mixed', '16-mixed'"),
        ("tf32+pin", r"'tf32\+pin'.*Did you mean 'tf32\+pins'"),
        ("fp32+pins", "takes no pins"),
    ],
)
def test_a_bad_name_is_refused_with_the_choices(name, message):
    with pytest.raises(ValueError, match=message):
        compare_policies(L.LightningModule, name)


@pytest.mark.usefixtures("each_row_is_faster")
def test_the_pinned_row_wins_and_its_config_repeats_the_run(choice):
    Path("config.yaml").write_text(CONFIG)
    comparison = compare_policies("config.yaml", "bf16-mixed", 3, progress=False)
    verdicts = {name: summary.scores["val_loss"].verdict for name, summary in comparison.summaries.items()}
    assert verdicts == {"fp32": "baseline", "bf16-mixed": "worse", "bf16-mixed+pins": "same"}
    assert (comparison.recommended, comparison.emulated) == ("bf16-mixed+pins", False)
    assert choice.shadowed == [True] + [False] * 9
    assert "bf16-mixed+pins keeps choice.py:15 in FP32." in str(comparison)
    assert "this CPU's" in str(comparison)
    assert "save_pins" in comparison.config
    assert "save_pins" in comparison.python
    assert re.search(r"x as fast on this .*CPU\.", comparison.advice)

    Path("precision_pins.json").write_text("mine")
    assert comparison.save_pins() == comparison.save_pins(Path()) == "precision_pins_2.json"
    assert set(os.listdir()) - {"__pycache__"} == {"choice.py", "config.yaml", *map(str, Path().glob("*pins*"))}
    assert Path("precision_pins.json").read_text() == "mine"
    assert "save_pins" not in comparison.config
    with pytest.raises(ValueError, match=r"'absent'.*'\.json'"):
        comparison.save_pins("absent")

    expected = comparison.runs[2].metrics["val_loss"]
    cli = under_cli(CONFIG, comparison.config)
    assert score(cli.trainer, cli.model, cli.datamodule) == expected != comparison.runs[0].metrics["val_loss"]

    trainer = from_python(comparison.python, **yaml.safe_load(CONFIG)["trainer"])
    L.seed_everything(0)
    assert score(trainer, choice.Net(FRAGILE), choice.Data()) == expected

    guard = PrecisionGuard(pins="precision_pins_2.json")
    again = compare(choice.Net, choice, "bf16-mixed", offset=FRAGILE, max_steps=12, callbacks=[guard])
    assert [run.policy for run in again.runs] == ["fp32", "bf16-mixed"]
    assert again.runs[1].metrics["val_loss"] == expected


def test_tf32_is_pinned_under_emulation_with_no_claim_of_speed(choice):
    comparison = compare(choice.Net, choice, ["tf32+pins", "tf32-train"], 2, FRAGILE, max_steps=16)
    assert list(comparison.summaries) == ["fp32", "tf32+pins", "tf32-train", "tf32-train+pins"]
    assert comparison.summaries["tf32-train"].scores["val_loss"].verdict == "worse"
    assert comparison.recommended == "tf32+pins"
    assert "yet to be measured on a GPU. As good, and perhaps faster: tf32-train+pins." in comparison.advice
    assert "emulate" not in comparison.config
    assert comparison.save_pins("new/pins.json") in comparison.python
    assert len(Report.load("new/pins.json").pins) == 1


@pytest.mark.parametrize(
    ("name", "options", "note"),
    [
        ("bf16-mixed", {}, "the guard found nothing to pin"),
        ("tf32+pins", {"emulate": False}, "the guard checked no step"),
    ],
)
def test_nothing_to_pin_costs_one_training_and_no_row(choice, name, options, note):
    comparison = compare(choice.Net, choice, name, **options)
    assert [run.policy for run in comparison.runs] == ["fp32", name.removesuffix("+pins")]
    assert choice.shadowed == [True, False, False]
    assert comparison.save_pins() is None
    for text in (str(comparison), comparison.to_markdown(), results.conclusion(comparison)):
        assert f"+pins: {note}" in text


def test_a_fault_in_validation_is_found_before_the_first_epoch_ends(choice):
    class Scored(choice.Net):
        def training_step(self, batch):
            return (self.linear(batch[:, :4]) - batch[:, 4:]).square().mean()

    comparison = compare(Scored, choice, "bf16-mixed+pins", offset=10 * FRAGILE, max_steps=2)
    assert list(comparison.summaries) == ["fp32", "bf16-mixed+pins"]


def test_a_search_that_fails_loses_no_row(choice):
    class Shy(choice.Net):
        def on_train_end(self):
            if choice.shadowed[-1]:
                raise RuntimeError("no room")

    comparison = compare(Shy, choice, "bf16-mixed")
    assert list(comparison.summaries) == ["fp32", "bf16-mixed"]
    assert comparison.notes[0] == "No row for bf16-mixed+pins: the search for pins raised RuntimeError: no room."


def test_a_fallback_is_no_pinned_row(choice, monkeypatch):
    from lightning_precision_guard._guard import decide

    class Counted(choice.Net):
        def on_train_end(self):
            lengths.append(self.global_step)

    lengths = []
    monkeypatch.setattr(decide, "MOST_PINS", 0)
    comparison = compare(Counted, choice, "bf16-mixed", offset=10 * FRAGILE, max_steps=12)
    assert list(comparison.summaries) == ["fp32", "bf16-mixed"]
    assert "the guard fell back to FP32" in comparison.notes[0]
    assert lengths[0] < lengths[1]


def with_types(choice):
    """A model that logs the bits of the mantissa with which it trained and is scored."""

    class Typed(choice.Net):
        def bits(self, batch):
            return {torch.float32: 23.0, torch.float16: 10.0, torch.bfloat16: 7.0}[self.linear(batch[:, :4]).dtype]

        def training_step(self, batch):
            self.trained = self.bits(batch)
            self.scaled = float(getattr(self.trainer.precision_plugin, "scaler", None) is not None)
            return super().training_step(batch)

        def validation_step(self, batch):
            self.log_dict({"trained": self.trained, "scored": self.bits(batch), "scaled": self.scaled})

    return Typed


@pytest.mark.parametrize(
    "own",
    [{}, {"precision": "bf16-true"}, {"plugins": MixedPrecision("bf16-mixed", "cpu")}],
    ids=["plain", "precision", "plugin"],
)
@pytest.mark.filterwarnings("error:.*AMP with fp16")
def test_each_row_trains_as_its_name_says(choice, own):
    comparison = compare(with_types(choice), choice, ["bf16-mixed+nopins", "16-mixed+nopins"], **own)
    assert [list(run.metrics.values()) for run in comparison.runs] == [[23, 23, 0], [7, 7, 0], [10, 10, 1]]
    assert [run.metrics_fp32["scored"] for run in comparison.runs] == [23] * 3
    assert ("was set aside" in str(comparison)) == bool(own)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"])
@pytest.mark.filterwarnings("ignore:.*AMP with fp16")
def test_policies_alone_keep_the_trainers_precision_and_say_so(choice, precision):
    comparison = compare(with_types(choice), choice, "fp32", precision=precision)
    [run] = comparison.runs
    assert (run.metrics["trained"], run.metrics["scored"], run.metrics_fp32["scored"]) == (7, 7, 23)
    real = "bf16-true" if precision == "bf16-true" else "bf16-mixed"
    assert f"precision, {real}, so the baseline too was not trained in FP32" in comparison.notes[0]
    assert yaml.safe_load(comparison.config)["trainer"]["precision"] == real


@pytest.mark.usefixtures("each_row_is_faster")
def test_the_config_for_fp16_on_a_cpu_gives_fp16(choice):
    text = CONFIG.replace(str(FRAGILE), "0").replace("12", "2") + "precision_guard: {strict_modules: [extra]}"
    Path("config.yaml").write_text(text)
    choice.Net.configure_optimizers = lambda self: torch.optim.SGD(self.parameters(), 1e-3)
    comparison = compare_policies("config.yaml", "16-mixed+nopins", 3, progress=False)
    assert comparison.recommended == "16-mixed"
    assert yaml.safe_load(comparison.config)["precision_guard"] == {"policy": "fp32", "strict_modules": ["extra"]}
    cli = under_cli(text, comparison.config, cls=PrecisionGuardCLI)
    assert cli.trainer.precision == from_python(comparison.python, accelerator="cpu").precision == "16-mixed"
    assert score(cli.trainer, cli.model, cli.datamodule) == comparison.runs[1].metrics["val_loss"]


def test_tf32_train_keeps_the_trainers_precision_as_other_policies_do(choice):
    comparison = compare(with_types(choice), choice, "tf32-train", precision="bf16-mixed")
    assert [(run.policy, run.metrics["trained"]) for run in comparison.runs[:2]] == [("fp32", 7), ("tf32-train", 7)]


def test_without_tf32_or_the_emulator_the_table_says_what_it_cannot_show(choice):
    comparison = compare(choice.Net, choice, "tf32", emulate=False)
    assert "say nothing about a GPU" in comparison.notes[0]
    assert "says nothing about TF32" in comparison.notes[1]


@pytest.mark.parametrize("own", ["false", "true", "{emulate: true, schedule: {1: medium}, on_divergence: raise}"])
def test_the_pasted_guard_key_undoes_what_would_make_another_run(choice, own):
    Path("config.yaml").write_text(text := f"{CONFIG}precision_guard: {own}")
    comparison = compare_policies("config.yaml", "fp32", 1, **FAST)
    options = under_cli(text, comparison.config, cls=PrecisionGuardCLI).trainer.callbacks[0]._guard.options
    assert (str(options.policy), options.enabled, options.emulate, options.schedule) == ("fp32", True, False, {})
    assert (options.on_divergence == "raise") == ("raise" in own)


@pytest.mark.parametrize(
    ("words", "file"),
    [
        ([], "precision_pins.json"),
        (["--format=csv", "--output=out/table.md"], "out/precision_pins.json"),
        (["--format=markdown", "--save-pins=out/mine.json"], "out/mine.json"),
    ],
)
def test_the_command_writes_the_pins_that_its_config_names(choice, capsys, words, file):
    Path("config.yaml").write_text(CONFIG)
    Path("out").mkdir()
    assert main(["compare", "config.yaml", "--policies=bf16-mixed+pins", "--emulate", *words]) == 0
    assert f"pins: {file}\n" in "".join(capsys.readouterr())
    assert len(Report.load(file).pins) == 1
    assert Path.cwd().name not in Path(file).read_text()


@pytest.mark.parametrize(("file", "message"), [("pins.yaml", "'.json'"), ("absent/pins.json", "no folder 'absent'")])
def test_a_bad_pins_file_is_refused_before_training(capsys, file, message):
    assert main(["compare", "absent.py:build", f"--save-pins={file}"]) == 2
    assert message in capsys.readouterr().err


def test_the_fastest_good_row_is_recommended_with_the_scoring_that_judged_it(choice):
    rows = {"fp32": (1.0, 1), "tf32": (0.8, 1), "bf16-mixed": (0.3, 9), "other": (0.5, 1), "last": (0.6, 1)}
    runs = [
        Run(name, seed, seconds, {"val_loss": 2.0 if name == "other" else value}, {"val_loss": value})
        for name, (seconds, loss) in rows.items()
        for seed, value in enumerate([loss, loss + 0.01, loss - 0.01])
    ]
    names = ["*.attention", "off", "1", *(f"a_long_name_{number}" for number in range(12))]
    recipe = Recipe(Policy("tf32", "fp32"), "32-true", {"strict_stages": ["optimizer"], "strict_modules": names})
    comparison = conclude(
        runs, device="test", emulated=False, tolerance=0.01, higher_is_better={}, recipes={"other": recipe}
    )
    assert comparison.recommended == "other"

    Console(file=(narrow := io.StringIO()), width=40).print(results.as_rich(comparison), crop=False)
    for text in (narrow.getvalue(), str(comparison), comparison.to_markdown(), results.conclusion(comparison)):
        assert comparison.config.rstrip() in text
        assert comparison.python in text
    for trainer in (under_cli(CONFIG, comparison.config).trainer, from_python(comparison.python)):
        options = trainer.callbacks[0]._guard.options
        assert (options.policy, options.strict_modules) == (recipe.policy, tuple(names))
        assert options.strict_stages == ("optimizer", "validate", "test", "predict")
