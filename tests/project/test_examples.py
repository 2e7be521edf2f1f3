"""Runs the scripts in examples/, and checks what docs/examples.md says of each."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_precision_guard import PrecisionDivergenceWarning
from tests.adapters.fabric.loops import Rows, make_fabric
from tests.helpers import guard_warnings, import_monai, tf32_plugin

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = "70"

pytestmark = [
    pytest.mark.filterwarnings("error::lightning_precision_guard.PrecisionGuardWarning"),
    pytest.mark.filterwarnings("ignore:.*args parameter is intended"),
]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    deterministic = torch.are_deterministic_algorithms_enabled()
    yield importlib.import_module
    torch.use_deterministic_algorithms(deterministic)
    for script in EXAMPLES.glob("*.py"):
        sys.modules.pop(script.stem, None)


@pytest.fixture
def data(shared):
    return str(shared("data/ala2"))


@pytest.fixture(params=["vampnet", "vampnet_fabric", "vampnet_cli"])
def vampnet(request, example, data):
    def run(marked):
        if request.param == "vampnet_cli":
            words = ["fit", f"--config={EXAMPLES / 'vampnet.yaml'}", f"--data.folder={data}"]
            words += [f"--trainer.max_steps={STEPS}", f"--model.marked={marked}"]
        else:
            words = [data, "--steps", STEPS, *["--marked"] * marked]
        return example(request.param).main(words)

    return run


def test_the_vampnet_warns_unmarked(vampnet):
    with pytest.warns(PrecisionDivergenceWarning, match="(?s)differs from FP32.*vamp_score"):
        report = vampnet(marked=False)
    assert report.events[-1].text == "TF32 withdrawn"


def test_the_vampnet_is_silent_with_its_score_marked(vampnet, example):
    report = vampnet(marked=True)
    assert not report.diverged
    assert not report.skipped
    assert 0 < example("common").median_grad_error(report) < 0.01  # Not 0: the network is still on TF32.


def test_pinning_blames_the_vamp_score_and_leaves_the_network_on_tf32(example, data):
    with pytest.warns(PrecisionDivergenceWarning):
        report = example("vampnet").main([data, "--steps", STEPS, "--on-divergence", "pin"])
    assert [culprit.name for culprit in report.culprits] == ["vamp_score"]
    assert [event.kind for event in report.events] == ["start", "pin"]
    assert 0 < [check.grad_error for check in report.checks if check.stage == "train"][-1] < 0.05


@pytest.mark.parametrize("marked", [False, True])
def test_the_vampnet_on_two_processes_warns_once_or_not_at_all(data, marked):
    words = [sys.executable, EXAMPLES / "vampnet.py", data, "--devices=2", "--steps=40", *["--marked"] * marked]
    result = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "Starting with 2 processes" in result.stdout + result.stderr
    assert result.stderr.count("differs from FP32") == (0 if marked else 1)
    assert re.search(rf"[1-9]\d* checks: the run {'agreed with' if marked else 'differed from'} FP32", result.stdout)


@pytest.fixture
def registration(example):
    import_monai()
    pytest.importorskip("nibabel")
    return lambda *words: example("registration").main(["--steps=10", *words])


def test_registration_warns_of_a_huge_negative_loss(registration):
    with pytest.warns(PrecisionDivergenceWarning, match=r"loss -\d\S*e\+\d\d, FP32 -0\.\d"):
        _, losses = registration("--on-divergence=warn")
    assert min(losses) < -1e6


def test_registration_with_a_bare_guard_ends_as_in_fp32(registration):
    with pytest.warns(PrecisionDivergenceWarning, match="off from here on"):
        _, losses = registration()
    assert losses == registration("--policy=fp32")[1]


def test_registration_with_a_strict_loss_is_silent_and_in_range(registration):
    report, losses = registration("--marked")
    assert report.checks
    assert not report.diverged
    assert all(-1 <= loss <= 0 for loss in losses)


def test_pinning_blames_the_registration_loss_and_leaves_the_network_on_tf32(registration):
    with pytest.warns(PrecisionDivergenceWarning):
        report, losses = registration("--on-divergence=pin")
    assert [culprit.name for culprit in report.culprits] == ["similarity"]
    assert [event.kind for event in report.events] == ["start", "pin"]
    assert -1 <= losses[-1] <= 0
    assert report.checks[-1].grad_error > 0


def test_registration_in_a_plain_fabric_loop_is_named_logged_and_healed(example):
    import_monai()
    pytest.importorskip("nibabel")
    script = example("registration")
    torch.manual_seed(0)
    logger = Rows()
    losses = []
    with guard_warnings() as told, tf32_plugin(emulate=True, on_divergence="pin") as guard:
        fabric = make_fabric(guard, loggers=logger)
        parts = script.Registration()
        network, optimizer = fabric.setup(parts.network, parts.configure_optimizers())
        for moving, fixed in script.pairs():
            displacement = 0.1 * network(torch.cat([moving, fixed], dim=1))
            loss = parts.similarity(script.warp(moving, displacement), fixed)
            optimizer.zero_grad()
            fabric.backward(loss)
            optimizer.step()
            losses.append(loss.item())
    assert [type(warning) for warning in told] == [PrecisionDivergenceWarning]
    assert any("monai" in site.file for site in guard.report.sites)
    assert logger.values("loss")[0] < -1e6 < -1 <= logger.values("loss_fp32")[0]
    assert [event.kind for event in guard.report.events] == ["start", "pin"]
    assert all(-1 <= loss <= 0 for loss in losses[1:])


def test_the_force_field_is_checked_through_double_backward_and_is_bit_identical(example, data):
    report, identical = example("force_field").main([data, "--steps=40"])
    assert identical
    assert not report.diverged
    assert not report.skipped
    assert {check.stage for check in report.checks} == {"train", "validate"}
    assert 0 < example("common").median_grad_error(report) < 0.01


def test_compare_prints_the_force_fields_table(example, data, capsys):
    from lightning_precision_guard._tools.main import main

    source = f"{EXAMPLES / 'force_field.py'}:build"
    assert main(["compare", source, "--data", data, "--max-steps=12", "--seeds=2"]) == 0
    out = capsys.readouterr().out
    assert re.findall(r"^\s*(\w+) +[\d.]+ .* val_force_rmse .*±.*±", out, re.MULTILINE) == ["fp32", "tf32", "medium"]
