"""Runs the scripts, in this process or as a user would, and looks at what they leave behind.

Each script is what a user of its library would write, and knows nothing of the guard. It has `train(**options)`, which
also saves to the working folder, `load()` and `predict(model)`. Where the model is no module, `network(model)`
gives one.
"""

import importlib
import io
import os
import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin, Report

SCRIPTS = Path(__file__).parent / "scripts"
GUARD_NAMES = re.compile(rb"lightning_precision_guard|PrecisionGuard")


@dataclass(frozen=True)
class Script:
    name: str
    stages: tuple[str, ...] = ("train", "validate")
    """What its `train` runs."""
    predicts: bool = False
    """Whether it goes on to predict through a Trainer, when it is run as a program."""
    arguments: tuple[float, ...] = ()

    @property
    def module(self):
        return importlib.import_module(f"tests.libraries.scripts.train_{self.name}")

    @property
    def command(self):
        return [SCRIPTS / f"train_{self.name}.py", *self.arguments]

    def train(self, **options):
        """Passes a guard in the library's own way. Returns the model and the report."""
        guard = PrecisionGuard("tf32", emulate=True, **{"on_divergence": "warn", **options})
        return self.module.train(*self.arguments, callbacks=[guard]), guard.report

    def load(self, folder="."):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            return self.module.load()

    def weights(self, model):
        return (self.module.network(model) if hasattr(self.module, "network") else model).state_dict()


class FabricScript(Script):
    def train(self, **options):
        with PrecisionGuardPlugin("tf32", emulate=True, **{"on_divergence": "warn", **options}) as guard:
            return self.module.train(guard.watch(self.module.loss_of), plugins=[guard]), guard.report


def run_python(*arguments, variable=None, folder="."):
    """Returns all that it printed."""
    environment = os.environ | ({"PRECISION_GUARD": variable} if variable else {})
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def run_guarded(*arguments, report_file):
    """`precision-guard run` under emulated TF32. Returns its report."""
    options = ["--policy", "tf32", "--emulate", "--report", report_file]
    run_python("-m", "lightning_precision_guard", "run", *options, *arguments)
    return Report.load(report_file)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_checked_and_healthy(report, stages):
    assert {check.stage for check in report.checks} >= set(stages)
    assert report.skipped == []
    assert any(check.loss_error for check in report.checks), "nothing was rounded, so nothing was put to the test"
    assert not report.diverged, report.message
    assert not any(check.suspicious for check in report.checks)


def files_that_name_the_guard(folder="."):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return [path for path in files if GUARD_NAMES.search(_contents(path))]


def _contents(path):
    """Unpacked, and without the state that a Lightning checkpoint has for any callback, provided that it is plain."""
    file = io.BytesIO(path.read_bytes())
    if path.suffix == ".ckpt":
        checkpoint = torch.load(file, weights_only=False)
        torch.load(_saved(checkpoint.get("callbacks", {}).pop("PrecisionGuard", None)), weights_only=True)
        file = _saved(checkpoint)
    if not zipfile.is_zipfile(file):
        return file.getvalue()
    with zipfile.ZipFile(file) as archive:
        return b"\n".join(map(archive.read, archive.namelist()))


def _saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return file
