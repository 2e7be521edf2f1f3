"""The selftest passes on this CPU, and each of its rows fails when the fault that it looks for is planted."""

import json
import logging
import os
import pickle
import random
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_precision_guard import PrecisionGuard, emulate_tf32, in_shadow, precision_policy, precision_state
from lightning_precision_guard._tools import demo, selftest
from lightning_precision_guard._tools.demo import demo_model
from lightning_precision_guard._tools.main import main
from lightning_precision_guard._tools.selftest import device_rounding, marked_layers, models, same_bits, speed, target
from lightning_precision_guard._tools.selftest.rows import Result

CPU = target.find_target("cpu")
TESTS = selftest.plan(CPU)
# Devices of other kinds, for the rows that only read what a test hands them.
GPU = replace(CPU, device=torch.device("cuda", 0), why_emulated=None)


def row(name, on=CPU):
    return selftest.run_row(name, selftest.plan(on)[name], on)


def failures(prefix):
    """Runs the rows of one kind, and returns the details of those that fail."""
    rows = [row(name) for name in TESTS if name.startswith(prefix)]
    return {found.name: found.detail for found in rows if found.status == "fail"}


def process_state():
    return {
        "random": pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())),
        "environment": dict(os.environ),
        "flags": precision_state("cpu").flags,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
        "threads": torch.get_num_threads(),
        "filters": list(warnings.filters),
        "levels": [logging.getLogger(name).level for name in ("lightning.pytorch", "lightning_precision_guard")],
    }


def test_every_row_passes_on_a_cpu_and_nothing_is_left_behind(capsys, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    torch.optim.SGD([torch.zeros(1)])  # It imports Dynamo, which sets a variable.
    before = process_state()
    assert main(["selftest", "--device", "cpu"]) == 0
    assert process_state() == before
    assert os.listdir() == []

    out = capsys.readouterr().out
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines() if line.startswith("|")]
    assert [(name, status) for name, status, _ in cells[2:]] == [(name, "pass") for name in TESTS]
    assert len(TESTS) == 15
    for words in (
        "Python 3.",
        f"torch {torch.__version__}",
        "CUDA",
        "cuDNN",
        "Lightning 2.",
        "TRITON_F32_DEFAULT=ieee",
    ):
        assert words in out
    assert "from the emulator, since this device has no TF32; no timings" in out
    assert "Warning" not in out


def test_json_is_all_that_a_new_process_prints():
    words = [sys.executable, "-m", "lightning_precision_guard", "selftest", "--device", "cpu", "--json"]
    result = json.loads(subprocess.check_output(words))
    assert (result["version"], result["failed"], result["device"], result["emulated"]) == (1, False, "cpu", True)
    assert [entry["name"] for entry in result["rows"]] == list(TESTS)
    assert os.listdir() == []


@pytest.mark.parametrize("policy", ["fp32", "tf32"])
@pytest.mark.parametrize("fault", ["device", "flags", "no probe"])
def test_a_probe_row_fails(policy, fault, monkeypatch):
    def faulty(device):
        state = precision_state(device)
        if state.policy != policy:
            return state
        if fault == "no probe":
            return replace(state, measured=state.measured | {"rnn": None})
        with precision_policy("tf32" if policy == "fp32" else "fp32"):
            opposite = precision_state(device)
        return opposite if fault == "flags" else replace(state, measured=opposite.measured)

    monkeypatch.setattr(device_rounding, "precision_state", faulty)
    found = failures("probe")
    assert list(found) == [f"probe, policy {policy}"]
    expected = {"device": "; the flags a", "flags": "the flags read matmul=", "no probe": "RNN could not run"}
    assert expected[fault] in found[f"probe, policy {policy}"]


@pytest.mark.parametrize(
    ("policy", "rounding", "override", "status", "words"),
    [
        ("tf32", ["matmul"], None, "note", "a kernel without TF32"),
        ("tf32", ["conv", "rnn"], None, "fail", "matmul exact"),
        ("tf32", [], "0", "note", "NVIDIA_TF32_OVERRIDE=0 forbids"),
        ("fp32", ["matmul"], "1", "fail", "NVIDIA_TF32_OVERRIDE=1 is set"),
    ],
)
def test_what_a_gpu_may_choose_is_a_note(policy, rounding, override, status, words, monkeypatch):
    measured = {name: name in rounding for name in ("matmul", "conv", "rnn")}
    monkeypatch.setattr(
        device_rounding, "precision_state", lambda device: replace(precision_state("cpu"), measured=measured)
    )
    if override:
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    result = TESTS[f"probe, policy {policy}"](replace(GPU, tf32_forbidden=override == "0"))
    assert result.status == status
    assert words in result.detail


@pytest.mark.parametrize("precision", CPU.precisions)
@pytest.mark.parametrize("direction", marked_layers.DIRECTIONS)
def test_a_strict_row_fails(direction, precision, monkeypatch):
    real = marked_layers.strict_fp32

    def faulty(function):
        def call(x):
            if torch.is_autocast_enabled("cpu") == (precision == "TF32"):
                return real(function)(x)
            if direction == "forward":  # The value of unmarked code, with the gradient of marked code.
                exact = real(function)(x)
                return exact + (function(x) - exact).detach()
            with precision_policy("fp32"), torch.autocast("cpu", enabled=False):  # It ends before backward begins.
                return function(x)

        return call

    monkeypatch.setattr(marked_layers, "strict_fp32", faulty)
    found = failures("strict")
    assert list(found) == [f"strict {direction}, {precision}"]
    assert "marked matmul, convolution, RNN differs from FP32" in found[f"strict {direction}, {precision}"]


@pytest.mark.parametrize("direction", marked_layers.DIRECTIONS)
def test_a_strict_row_fails_where_unmarked_code_is_exact_too(direction, monkeypatch):
    monkeypatch.setattr(target, "emulate_tf32", lambda policy: precision_policy("fp32"))
    found = row(f"strict {direction}, TF32")
    assert found.status == "fail"
    assert "marking it is untested" in found.detail


def test_a_convolution_that_a_gpu_keeps_exact_is_a_note(monkeypatch):
    monkeypatch.setattr(
        marked_layers, "_errors", lambda build, *rest: (0.0, 0.0 if build is models.Convolution else 3e-4)
    )
    monkeypatch.setattr(marked_layers, "deterministic", lambda device: precision_policy("inherit"))
    result = TESTS["strict forward, TF32"](GPU)
    assert result.status == "note"
    assert "unmarked convolution equals FP32" in result.detail


def after_each_check(monkeypatch, harm):
    """Replaces the guard with one whose shadow also calls ``harm`` on the real model."""

    class Harmful(PrecisionGuard):
        def on_train_batch_end(self, trainer, module, *args):
            super().on_train_batch_end(trainer, module, *args)
            if self.report.checks:
                harm(module)

    monkeypatch.setattr(same_bits, "PrecisionGuard", Harmful)


def flip_last_bit(tensor):
    tensor.data.view(torch.int32).view(-1)[0] ^= 1


@pytest.mark.parametrize("precision", CPU.precisions)
@pytest.mark.parametrize("network", models.NETWORKS)
def test_a_same_bits_row_fails_for_one_bit(network, precision, monkeypatch):
    kind, setting = type(models.NETWORKS[network]()), precision.replace("TF32", "32-true")

    def harm(module):
        if (type(module.network), module.trainer.precision, module.global_step) == (kind, setting, same_bits._STEPS):
            flip_last_bit(next(module.parameters()))

    after_each_check(monkeypatch, harm)
    name = f"same bits, {network}, {precision}"
    assert failures(f"same bits, {network}") == {name: "the shadow changed: weights"}


@pytest.mark.parametrize(
    ("harm", "part"),
    [
        (lambda module: random.random(), "Python's random stream"),
        (lambda module: np.random.rand(), "NumPy's random stream"),
        (lambda module: torch.rand(1), "torch's CPU random stream"),
        (lambda module: module.trainer.optimizers[0].state[next(module.parameters())]["exp_avg"].neg_(), "optimizer"),
        (lambda module: next(module.buffers()).add_(1), "weights"),
    ],
)
def test_a_same_bits_row_names_what_changed(harm, part, monkeypatch):
    after_each_check(monkeypatch, harm)
    found = row("same bits, convolution, TF32")
    assert found.status == "fail"
    assert part in found.detail


def plant_in_network(monkeypatch, change):
    class Planted(nn.Linear):
        def forward(self, x):
            return change(super().forward(x))

    monkeypatch.setitem(models.NETWORKS, "dropout", lambda: Planted(models.WIDTH, models.WIDTH))


def refuse_replay(x):
    if in_shadow():
        raise torch.OutOfMemoryError("no room for a replay")
    return x


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (refuse_replay, "0 of 3 steps were checked; "),
        (lambda x: 0 * x, "the weights did not change"),
        (lambda x: (x + 3000) @ torch.eye(models.WIDTH) - 3000, "a healthy model was reported"),
    ],
)
def test_equal_bits_alone_do_not_pass(change, words, monkeypatch):
    plant_in_network(monkeypatch, change)
    found = row("same bits, dropout, TF32")
    assert found.status == "fail"
    assert words in found.detail


@pytest.mark.parametrize(("guard_draws", "status"), [(False, "inconclusive"), (True, "fail")])
def test_a_device_that_is_not_repeatable_is_told_apart_from_the_guard(guard_draws, status, monkeypatch):
    plant_in_network(monkeypatch, lambda x: x * (1 + 1e-3 * random.SystemRandom().random()))
    if guard_draws:
        after_each_check(monkeypatch, lambda module: random.random())
    found = row("same bits, dropout, TF32")
    assert found.status == status
    assert found.detail.endswith(
        "changed: Python's random stream" if guard_draws else "off, in: optimizer state, weights"
    )


def test_a_lasting_change_by_the_guard_is_not_taken_for_noise(monkeypatch):
    harmed = set()
    plant_in_network(monkeypatch, lambda x: x * (1 + 1e-5 * len(harmed)))
    after_each_check(monkeypatch, lambda module: harmed.add(True))
    assert row("same bits, dropout, TF32").detail == "the shadow changed: optimizer state, weights"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shadow": False}, "the guard did not warn under TF32"),
        ({"on_divergence": "warn"}, "the self-healing run did not recover"),
        (None, "marking did not cure the model"),
    ],
)
def test_the_demo_row_fails(options, words, monkeypatch):
    if options:
        monkeypatch.setattr(demo, "PrecisionGuard", lambda policy, **given: PrecisionGuard(policy, **given | options))
    else:
        monkeypatch.setattr(demo_model, "to_map_marked", demo_model.to_map)
    assert words in failures("demo")["demo"]


@pytest.mark.parametrize("shadow", [True, False])
def test_the_speed_row_fails_if_the_guard_it_timed_made_no_check(shadow, monkeypatch):
    monkeypatch.setattr(speed, "_WIDTHS", (8,))
    monkeypatch.setattr(speed, "PrecisionGuard", lambda **given: PrecisionGuard(shadow=shadow, **given))
    with emulate_tf32("inherit"):
        found = row("speed", on=replace(CPU, why_emulated=None))
    assert (found.status != "fail") == shadow, found.detail
    assert ("guarded TF32 ms" in found.figures) == shadow


@pytest.fixture
def three_rows(monkeypatch):
    def raises(target):
        print("chatter")
        warnings.warn(r"see C:\Users\Ann Lee\work\model.py and https://example.org/a/b", stacklevel=1)
        torch.use_deterministic_algorithms(True)
        raise OSError("a | b\nin '/home/ann/work/model.py', 1/2 done")

    def follows(target):
        assert not torch.are_deterministic_algorithms_enabled()
        return Result("note", "ran", {"error": float("nan")})

    tests = {"first": lambda target: Result("pass", "ran"), "second": raises, "third": follows}
    monkeypatch.setattr(selftest, "plan", lambda target: tests)


def test_a_row_that_raises_fails_without_local_paths_and_the_rest_go_on(three_rows, capsys):
    assert main(["selftest", "--device", "cpu"]) == 1
    out = capsys.readouterr().out
    assert "| second | FAIL         | OSError at test_selftest.py:" in out
    assert "a \\| b in 'model.py', 1/2 done |\n| third  | note " in out
    assert '- Warning, first in "second": see model.py and https://example.org/a/b\n' in out
    assert "FAILED: 1 pass, 1 fail, 1 note" in out


def test_json_stays_valid_after_a_failure(three_rows, capsys):
    assert main(["selftest", "--json"]) == 1
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert result["failed"]
    assert [entry["status"] for entry in result["rows"]] == ["pass", "fail", "note"]


@pytest.mark.parametrize(
    ("gpus", "name", "choices"),
    [
        (0, "cuda", "'cpu'"),
        (0, "mps", "'cpu'"),
        (0, "", "'cpu'"),
        (2, "gpu", "'cpu', 'cuda', 'cuda:0', 'cuda:1'"),
        (2, "cuda:2", "'cpu', 'cuda', 'cuda:0', 'cuda:1'"),
    ],
)
def test_a_bad_or_absent_device_is_one_line_and_exit_code_2(gpus, name, choices, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert main(["selftest", "--device", name, "--json"]) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert f"--device '{name}' is not available." in err
    assert err.endswith(f"Choose from {choices}.\n")


@pytest.mark.parametrize(
    ("capability", "override", "why", "precisions"),
    [
        ((9, 0), "", None, ("TF32", "bf16-mixed", "16-mixed")),
        ((9, 0), "0", "NVIDIA_TF32_OVERRIDE=0 turns TF32 off", ("TF32", "bf16-mixed", "16-mixed")),
        ((7, 5), "", "this device has no TF32", ("TF32", "16-mixed")),
    ],
)
def test_only_a_gpu_that_uses_tf32_is_timed(capability, override, why, precisions, monkeypatch):
    state = replace(precision_state("cpu"), has_tf32=capability >= (8, 0))
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    monkeypatch.setattr(target, "_parse", torch.device)
    monkeypatch.setattr(target, "precision_state", lambda device: state)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    found = target.find_target("cuda:0")
    assert (found.why_emulated, found.precisions) == (why, precisions)
    assert ("speed" in selftest.plan(found)) == (why is None)
