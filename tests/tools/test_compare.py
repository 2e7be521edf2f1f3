import csv
import io
import logging
import math
import os
import random
import sys
import time
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_precision_guard import PrecisionGuard, PrecisionGuardWarning, compare_policies
from lightning_precision_guard._tools.compare import cli_config, seed_noise
from lightning_precision_guard._tools.compare.advice import conclude
from lightning_precision_guard._tools.compare.results import Run
from lightning_precision_guard._tools.main import _parser

FAST = {"max_steps": 6, "accelerator": "cpu", "progress": False}


class Shift(nn.Module):
    """Adds 1000.25 by a matmul, which TF32 gets wrong by 0.25."""

    def forward(self, x):
        return x + torch.ones_like(x) @ x.new_full((1, 1), 1000.25) - 1000.25


class Steps:
    def __init__(self, fragile=False):
        super().__init__()
        self.linear = nn.Linear(4, 1)
        self.shift = Shift() if fragile else nn.Identity()

    def training_step(self, batch):
        return nn.functional.mse_loss(self.shift(self.linear(batch[0])), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", Steps.training_step(self, batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


class Model(Steps, L.LightningModule):
    pass


def loader():
    x = torch.randn(256, 4)
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True) + 0.05 * torch.randn(256, 1)), 32)


def factory(cls=Model, **arguments):
    return lambda: (cls(**arguments), loader(), loader())


def command(*words):
    args, extra = _parser().parse_known_args(["compare", *words])
    args.extra = extra
    return args.run(args)


def errors(comparison):
    return [run.error for run in comparison.runs if run.error]


def test_a_healthy_model_is_told_to_use_tf32_with_no_speedup_under_emulation():
    comparison = compare_policies(factory(), **{**FAST, "max_steps": 24})
    assert [(run.policy, run.seed) for run in comparison.runs] == [
        (policy, seed) for seed in range(3) for policy in ("fp32", "tf32", "medium")
    ]
    assert comparison.emulated
    assert comparison.recommended == "tf32"
    assert all(summary.speedup is None and summary.seconds_per_step > 0 for summary in comparison.summaries.values())
    fp32, tf32 = (comparison.summaries[policy].scores["val_loss"] for policy in ("fp32", "tf32"))
    assert fp32.in_fp32 == fp32.as_trained
    assert tf32.in_fp32 != fp32.in_fp32
    assert "emulated" in str(comparison)


def test_harm_that_only_fp32_scoring_shows_is_found():
    comparison = compare_policies(factory(fragile=True), "tf32", **{**FAST, "max_steps": 24})
    score = comparison.summaries["tf32"].scores["val_loss"]
    assert score.in_fp32.mean > 10 * score.as_trained.mean
    assert (score.verdict, score.scoring_differs, comparison.recommended) == ("worse", True, "fp32")
    assert "(tf32: val_loss), so evaluate those in FP32" in comparison.advice


@pytest.mark.parametrize("where", ["trainer", "module"])
def test_the_strict_options_of_the_users_guard_are_kept_and_its_policy_is_not(where):
    guard = PrecisionGuard("fp32", strict_modules="shift")

    class Guarded(Model):
        def configure_callbacks(self):
            return guard if where == "module" else []

    callbacks = [guard] if where == "trainer" else []
    fp32, tf32 = compare_policies(factory(Guarded, fragile=True), "tf32", 1, callbacks=callbacks, **FAST).runs
    assert tf32.metrics_fp32 != fp32.metrics_fp32
    assert tf32.metrics_fp32 == pytest.approx(fp32.metrics_fp32, rel=0.02)


def test_fp32_scoring_undoes_autocast():
    (run,) = compare_policies(factory(fragile=True), "fp32", 1, precision="bf16-mixed", **FAST).runs
    assert run.metrics_fp32["val_loss"] != pytest.approx(run.metrics["val_loss"], rel=0.01)


def test_policies_start_from_the_same_seeds_and_real_hardware_gets_a_speedup():
    comparison = compare_policies(factory(), "tf32", [5, 7], emulate=False, **FAST)
    first, first_again, second, _ = (run.metrics["val_loss"] for run in comparison.runs)
    assert first == pytest.approx(first_again, rel=0.02)
    assert first != second
    fp32, tf32 = comparison.summaries.values()
    assert (fp32.speedup, tf32.speedup) == (1, fp32.seconds_per_step / tf32.seconds_per_step)


def test_a_factory_that_fixes_its_own_seed_still_shows_noise():
    def build():
        torch.manual_seed(0)
        order = torch.Generator().manual_seed(0)
        return Model(), DataLoader(loader().dataset, 32, shuffle=True, generator=order), loader()

    assert compare_policies(build, "fp32", 2, **FAST).summaries["fp32"].scores["val_loss"].in_fp32.std > 0


def test_warm_up_is_not_timed():
    class SlowStart(Model):
        def training_step(self, batch):
            time.sleep(0.2 if self.global_step < 3 else 0.01)
            return super().training_step(batch)

    (run,) = compare_policies(factory(SlowStart), "fp32", 1, **FAST).runs
    assert 0.01 <= run.seconds_per_step < 0.1


def test_a_failed_run_is_a_row_and_loses_no_other():
    def build(seed):
        class Failing(Model):
            def on_train_start(self):
                if seed == 1 and torch.get_float32_matmul_precision() == "high":
                    raise RuntimeError("no [/convergence]")

        return factory(Failing)()

    comparison = compare_policies(build, "tf32", **FAST)
    assert errors(comparison) == ["RuntimeError: no [/convergence]"]
    assert [summary.seeds for summary in comparison.summaries.values()] == [3, 2]
    assert comparison.recommended == "fp32"
    for text in (str(comparison), comparison.to_markdown(), comparison.to_csv()):
        assert "failed" in text
        assert "seed 1" in text
        assert "no [/convergence]" in text


def test_nothing_is_left_behind(capsys):
    class Untidy(Model):
        def on_train_start(self):
            self.logger.experiment.add_text("note", "text")
            Path(self.trainer.log_dir, "note.txt").write_text("text")

    def build():
        torch.set_float32_matmul_precision("medium")
        return factory(Untidy)()

    def state():
        return (
            dict(os.environ),
            list(sys.path),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(),
            logging.getLogger("lightning.pytorch").level,
            os.listdir(),
        )

    before = state()
    callbacks = [ModelCheckpoint("checkpoints"), LearningRateMonitor()]
    comparison = compare_policies(build, "tf32", 1, callbacks=callbacks, deterministic=True, devices=2, **FAST)
    assert not errors(comparison)
    assert state() == before
    assert capsys.readouterr() == ("", "")


def test_the_older_namespace_and_a_datamodule_work():
    class Older(Steps, pytorch_lightning.LightningModule):
        pass

    class Data(pytorch_lightning.LightningDataModule):
        def train_dataloader(self):
            return loader()

        val_dataloader = train_dataloader

    comparison = compare_policies(lambda: (Older(), Data()), "tf32", 1, **FAST)
    assert [list(run.metrics_fp32) for run in comparison.runs] == [["val_loss"]] * 2


def test_a_module_without_validation_gets_times_and_no_recommendation():
    class Alone(Model):
        validation_step = L.LightningModule.validation_step

        def train_dataloader(self):
            return loader()

    comparison = compare_policies(Alone, "tf32", 1, **FAST)
    assert all(run.seconds_per_step > 0 for run in comparison.runs)
    assert comparison.recommended is None
    assert "logs no validation metric" in comparison.advice


def test_a_direction_for_a_metric_that_is_not_logged_is_told():
    with pytest.warns(PrecisionGuardWarning, match="'val_los', but the metrics are 'val_loss'"):
        compare_policies(factory(), "fp32", 1, higher_is_better={"val_los": False}, **FAST)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (factory(), {"policies": ["tf23"]}, "Did you mean 'tf32'"),
        (factory(), {"seeds": 0}, "seeds=0 is not valid"),
        (factory(), {"seeds": [1, 1]}, "distinct seeds"),
        (factory(), {"tolerance": -1}, "tolerance=-1"),
        (factory(), {"max_step": 3}, "Did you mean 'max_steps'"),
        (factory(), {"model_class": Model}, "goes with a config"),
        (factory(), {"overrides": ["--lr"]}, "Write --NAME=VALUE"),
        (Model(), {}, "builds a fresh model"),
        (lambda: nn.Linear(1, 1), {}, r"returned \(Linear\)"),
        (lambda folder: None, {}, "missing a required argument: 'folder'"),
        ("train.py", {}, "Write file.py:name"),
        ("json:build", {}, "json has no 'build'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(source, options, message):
    with pytest.raises(ValueError, match=message):
        compare_policies(source, **{**FAST, **options})


def judged(baseline, values, name="val_loss", seconds=(1.0, 0.5), **directions):
    runs = [
        Run(policy, seed, time, {name: value}, {name: value})
        for policy, time, results in zip(("fp32", "tf32"), seconds, (baseline, values), strict=True)
        for seed, value in enumerate(results)
    ]
    return conclude(runs, device="test", emulated=False, tolerance=0.01, higher_is_better=directions)


@pytest.mark.parametrize(
    ("baseline", "values", "name", "verdict", "recommended"),
    [
        ([1.0, 1.2, 0.8], [1.001, 1.201, 0.801], "val_loss", "same", "tf32"),
        ([1.0, 1.2, 0.8], [1.3, 0.9, 1.1], "val_loss", "cannot tell", None),
        ([1.0, 1.01, 0.99], [2.0, 2.01, 1.99], "val_loss", "worse", "fp32"),
        ([1.0, 1.01, 0.99], [2.0, 1e6, 1e18], "val_loss", "worse", "fp32"),
        ([1.0, 1.01, 0.99], [1.0, math.nan, 1.0], "val_loss", "worse", "fp32"),
        ([0.8, 0.81, 0.79], [0.9, 0.91, 0.89], "val/Accuracy", "better", "tf32"),
        ([0.8, 0.81, 0.79], [0.9, 0.91, 0.89], "gap", "differs", "fp32"),
        ([1.0], [2.0], "val_loss", "cannot tell", None),
        ([1.0, 1.0, 1.0], [1.1, 1.1, 1.1], "val_loss", "cannot tell", None),
        ([math.nan, 1.0], [1.0, 1.0], "val_loss", "cannot tell", None),
    ],
)
def test_verdicts(baseline, values, name, verdict, recommended):
    comparison = judged(baseline, values, name)
    assert (comparison.summaries["tf32"].scores[name].verdict, comparison.recommended) == (verdict, recommended)
    assert ("seeds cannot tell" in str(comparison)) == (recommended is None)


def test_a_given_direction_overrules_the_name():
    assert judged([1.0, 1.01, 0.99], [2.0, 2.01, 1.99], val_loss=True).recommended == "tf32"


def test_a_policy_that_is_not_faster_is_not_recommended():
    comparison = judged([1.0, 1.2, 0.8], [1.0, 1.2, 0.8], seconds=(1.0, 0.99))
    assert comparison.recommended == "fp32"
    assert "tf32 does no harm, but is not faster" in comparison.advice


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_pure_noise_is_seldom_read_as_a_change(seeds):
    draws = np.random.default_rng(0).normal(1, 0.2, (500, 2, seeds)).tolist()
    verdicts = [seed_noise.verdict(values, baseline, None, 0.01, alpha=0.05) for values, baseline in draws]
    assert verdicts.count("differs") <= 0.06 * len(draws)


def test_tables_are_saved_by_suffix():
    comparison = judged([1.0, 1.2, 0.8], [1.0, 1.2, 0.8], name="a|b")
    comparison.save("table.csv")
    comparison.save("table.md")
    comparison.save("new/table.md")
    assert Path("new/table.md").read_bytes() == Path("table.md").read_bytes()
    _, row = csv.DictReader(io.StringIO(Path("table.csv").read_text()))
    assert (row["policy"], row["metric"], row["speedup"]) == ("tf32", "a|b", "2.0")
    assert float(row["fp32_std"]) == pytest.approx(0.2)
    assert r"| tf32 | 500.00 | 2.00x | a\|b | 1 ± 0.2 | 1 ± 0.2 | same |" in Path("table.md").read_text("utf-8")
    with pytest.raises(ValueError, match=r"'\.csv' or '\.md'"):
        comparison.save("table.xlsx")


PROJECT = """
import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI

class Net(L.LightningModule):
    def __init__(self, lr: float = 0.1, width: int = 4):
        super().__init__()
        self.save_hyperparameters()
        self.linear = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        return self.linear(batch).square().mean()

    def validation_step(self, batch):
        ones = torch.ones(1, 1)
        rounded = torch.nn.functional.linear(ones, ones + 2**-12).item() == 1
        lr = self.trainer.optimizers[0].defaults["lr"] if self.trainer.optimizers else self.hparams.lr
        self.log_dict({"lr": lr, "steps": float(self.global_step), "rounded": float(rounded)}, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

class Data(L.LightningDataModule):
    def __init__(self, width: int = 4):
        super().__init__()
        self.width = width

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(16, self.width), 4)

    val_dataloader = train_dataloader

class LinkingCLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.width", "model.width")

def build(lr=0.1):
    if lr > 1:
        raise RuntimeError("too fast")
    return Net(lr), Data()
"""
CLASS_PATHS = """
model: {class_path: my_project.Net, init_args: {lr: 1e-3}}
data: {class_path: my_project.Data}
"""
PLAIN = CLASS_PATHS + "trainer: {max_steps: 3}\n"
CLASSES = {"model_class": "my_project.py:Net", "data_class": "my_project:Data"}


@pytest.fixture
def project():
    Path("my_project.py").write_text(PROJECT)
    yield
    sys.modules.pop("my_project", None)


def from_yaml(text, **options):
    Path("config.yaml").write_text(text)
    comparison = compare_policies("config.yaml", "tf32", 1, progress=False, accelerator="cpu", **options)
    assert not errors(comparison)
    return comparison.runs[-1].metrics


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (PLAIN, {}),
        ("fit:" + PLAIN.replace("\n", "\n  ") + "\ntest:\n  ckpt_path: best", {}),
        ("\ufeff" + PLAIN + "seed_everything: 1\nckpt_path: null\nprecision_guard:\noptimizer: null", {}),
        ("model: {lr: 0.001}\ndata:\ntrainer: {max_steps: 3}", CLASSES),
        (PLAIN, CLASSES),
        (CLASS_PATHS + "trainer: {min_steps: 3, max_steps: '${trainer.min_steps}'}", {}),
        (PLAIN.replace("1e-3", "0.5"), {"overrides": ["--model.lr", "1e-3"]}),
        (PLAIN.replace("1e-3", "0.5") + "optimizer: {class_path: Adam, init_args: {lr: 1e-3}}", {}),
        (CLASS_PATHS + "trainer: {max_steps: 3, devices: 8, strategy: ddp, logger: {class_path: absent.Logger}}", {}),
        (
            "model: {lr: 0.001}\ndata: {width: 2}\ntrainer: {max_steps: 3}",
            {**CLASSES, "cli_class": "my_project.LinkingCLI"},
        ),
    ],
    ids=["plain", "nested", "nulls", "classes", "both", "reference", "override", "optimizer", "cluster", "links"],
)
@pytest.mark.filterwarnings("ignore:.*will be overridden by")
def test_configs_as_people_write_them(project, text, options):
    assert from_yaml(text, **options) == pytest.approx({"lr": 1e-3, "steps": 3, "rounded": 1})
    assert set(os.listdir()) - {"__pycache__"} == {"config.yaml", "my_project.py"}


def test_a_config_may_point_to_another(project):
    Path("trainer.yaml").write_text("max_steps: 2")
    assert from_yaml(CLASS_PATHS + "trainer: trainer.yaml")["steps"] == 2


@pytest.mark.filterwarnings("ignore:.*args parameter is intended")
def test_the_output_of_print_config_is_read(project, capsys, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.syspath_prepend(".")
    Path("given.yaml").write_text(PLAIN)
    guard = "--trainer.callbacks+=lightning_precision_guard.PrecisionGuard"
    with pytest.raises(SystemExit):
        LightningCLI(args=["fit", "--config=given.yaml", guard, "--print_config"])
    assert from_yaml(capsys.readouterr().out) == pytest.approx({"lr": 1e-3, "steps": 3, "rounded": 1})


@pytest.mark.parametrize(
    "guard",
    [
        "trainer: {callbacks: [{class_path: lightning_precision_guard.PrecisionGuard, init_args: OPTIONS}]}",
        "trainer: {callbacks: {class_path: PrecisionGuard, init_args: OPTIONS}}",
        "precision_guard: OPTIONS",
        "precision_guard: {class_path: lightning_precision_guard.PrecisionGuard, init_args: OPTIONS}",
    ],
)
def test_a_guard_in_the_config_keeps_its_strict_options(project, guard):
    text = CLASS_PATHS + guard.replace("OPTIONS", "{policy: tf32, strict_stages: [validate]}")
    assert from_yaml(text, max_steps=2)["rounded"] == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {lr: 1}", "--model-class"),
        ("model: my_project.Net\ndata: {width: 2}", "--data-class"),
        (PLAIN + "early_stopping: {patience: 3}", "(?s)early_stopping.*--cli-class"),
        (PLAIN.replace("max_steps", "max_stepz"), "max_stepz"),
        (CLASS_PATHS + "trainer: [1]", "trainer"),
        ("test: {model: my_project.Net}", "needs the config of 'fit'"),
        (CLASS_PATHS + "trainer: {max_steps: '${length}'}", "cannot be resolved.*'length'"),
        ("model: [", "not valid YAML"),
        ("", "not a LightningCLI config"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(project, text, message):
    with pytest.raises(ValueError, match=message):
        from_yaml(text)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jsonargparse", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[cli\]"'):
        cli_config.from_config(Path("config.yaml"), (), None, None, None)


def test_the_command_keeps_csv_apart_from_progress_and_advice(project, capsys):
    words = "my_project.py:build --policies=high,medium --seeds 1 --lr 1e-2 --trainer.max_steps=2 --format CSV"
    assert command(*words.split(), "--output=table.md") == 0
    out, err = capsys.readouterr()
    values = {(row["policy"], row["metric"]): float(row["fp32_mean"]) for row in csv.DictReader(io.StringIO(out))}
    assert (values["medium", "lr"], values["tf32", "steps"]) == pytest.approx((0.01, 2))
    assert "100%" in err
    assert "The seeds cannot tell" in err
    assert "| medium |" in Path("table.md").read_text("utf-8")


def test_the_command_exits_with_1_when_a_run_failed(project, capsys):
    assert command("my_project:build", "--seeds=1", "--lr=2") == 1
    assert "RuntimeError: too fast" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py:build"], "no file 'absent.py'"),
        (["absent.yaml"], "absent.yaml"),
        (["absent.py:build", "--output=absent/table.csv"], "no folder 'absent'"),
    ],
)
def test_the_command_names_a_missing_file(words, message):
    with pytest.raises(FileNotFoundError, match=message):
        command(*words)
