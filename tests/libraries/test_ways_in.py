"""In each library, by each way in: checks are made, nothing changes, nothing is wrong, and saving and loading work."""

import re
import shutil
import sysconfig
from pathlib import Path

import pytest
import torch

from lightning_precision_guard import PrecisionGuard
from tests.helpers import guard_warnings
from tests.libraries.running import (
    FabricScript,
    Script,
    assert_checked_and_healthy,
    assert_identical,
    files_that_name_the_guard,
    run_guarded,
    run_python,
)


class Darts(Script):
    """darts pickles the callbacks that it was given, and loads only classes that it has been told to trust."""

    def load(self, folder="."):
        from darts.utils.serialization import safe_globals

        with safe_globals([PrecisionGuard]):
            return super().load(folder)


CHEMPROP = Script("chemprop", predicts=True)
DARTS = Darts("darts", predicts=True)
SCRIPTS = [
    Script("exact_gp", stages=("train",), arguments=(10,)),  # A span at which TF32 does no harm.
    Script("scvi"),
    Script("forecasting", predicts=True),
    DARTS,
    CHEMPROP,
    Script("mlcolvar"),
    Script("pina"),
    FabricScript("lora", stages=("train",)),
]


@pytest.fixture(scope="module", params=SCRIPTS, ids=lambda script: script.name)
def script(request):
    return request.param


@pytest.fixture(scope="module")
def unchecked_weights(script, tmp_path_factory):
    """What the library saves after training under emulated TF32 with the shadow off."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp(script.name))
        _, report = script.train(shadow=False)
        assert report.checks == []
        return script.weights(script.load())


def assert_saved_as_without_guard(script, unchecked_weights):
    assert files_that_name_the_guard() == []
    assert_identical(script.weights(script.module.load()), unchecked_weights)


def test_passed_to_the_library(script, unchecked_weights):
    with guard_warnings() as told:
        model, report = script.train()
    assert told == []
    assert_checked_and_healthy(report, script.stages)
    assert all(check.grad_error for check in report.checks if check.stage == "train")
    loaded = script.load()
    assert_identical(script.weights(loaded), unchecked_weights)
    assert_identical(script.module.predict(loaded), script.module.predict(model))


def test_added_by_the_variable(script, unchecked_weights):
    output = run_python(*script.command, variable="policy=tf32,emulate=true")
    assert re.search(r"PrecisionGuard: done, no divergence; [1-9]\d* checks", output), output
    assert not re.search(r"Precision(Guard|Divergence)Warning", output), output
    assert_saved_as_without_guard(script, unchecked_weights)


def test_added_by_the_command(script, unchecked_weights, report_file):
    report = run_guarded("--check", *script.command, report_file=report_file)
    assert_checked_and_healthy(report, script.stages + ("predict",) * script.predicts)
    assert_saved_as_without_guard(script, unchecked_weights)


def test_darts_keeps_a_passed_guard_unless_it_saves_clean():
    model, _ = DARTS.train()
    assert files_that_name_the_guard() == [Path("model.pt")]
    model.save("model.pt", clean=True)
    assert files_that_name_the_guard() == []
    assert_identical(DARTS.weights(DARTS.module.load()), DARTS.weights(model))


def test_chemprops_own_command(tmp_path_factory, report_file):
    """It takes no callbacks, so only an added guard gets in."""
    program, unchecked = shutil.which("chemprop", path=sysconfig.get_path("scripts")), tmp_path_factory.mktemp("off")
    table = unchecked / "molecules.csv"
    table.write_text("smiles,y\n" + "".join(f"{smiles},{y}\n" for smiles, y in CHEMPROP.module.MOLECULES.items()))
    train = [program, "train", "-i", table, "-o", "out", "--epochs", 3, "--pytorch-seed", 0, "--accelerator", "cpu"]

    run_python(*train, variable="policy=tf32,emulate=true,shadow=false", folder=unchecked)
    report = run_guarded("--check", *train, report_file=report_file)

    assert_checked_and_healthy(report, ("train", "validate", "predict"))
    assert files_that_name_the_guard() == []
    best = Path("out/model_0/best.pt")
    assert_identical(*(torch.load(path, weights_only=False)["state_dict"] for path in (best, unchecked / best)))
    run_python(program, "predict", "-i", table, "--model-paths", best, "-o", "predicted.csv", "--accelerator", "cpu")
    assert len(Path("predicted.csv").read_text().splitlines()) == len(table.read_text().splitlines())
