import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lightning_precision_guard import emulate_tf32, precision_policy, precision_state
from lightning_precision_guard._flags import environment
from lightning_precision_guard._tools.doctor import devices, surprises, verdict
from lightning_precision_guard._tools.main import main

pytestmark = pytest.mark.usefixtures("free_flags")
without_gpu = pytest.mark.skipif(devices() != ["cpu"], reason="describes a machine that has only a CPU")


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for name in environment.MEANINGS:
        monkeypatch.delenv(name, raising=False)
    yield
    for name in [name for name in sys.modules if name.startswith("patient")]:
        del sys.modules[name]


@pytest.fixture
def doctor(capsys):
    def run(*arguments):
        code = main(["doctor", *arguments])
        return code, capsys.readouterr().out

    return run


def gpu(index=0, policy="tf32", environment=None, **measured):
    """The state of an imagined GPU that has TF32."""
    with precision_policy(policy):
        state = precision_state("cpu")
    measured = {"matmul": True, "conv": True, "rnn": True, **measured}
    return replace(state, device=f"cuda:{index}", has_tf32=True, measured=measured, environment=environment or {})


@without_gpu
def test_a_cpu_ends_with_a_plain_verdict(doctor):
    code, out = doctor("--check")
    assert code == 0
    assert "No variable that bears on precision is set." in out
    assert out.splitlines()[-1] == (
        "Verdict: TF32 is off on cpu: the hardware has none, and the probe measured full float32. "
        "On a GPU that has TF32, these flags would allow it for convolution and RNN."
    )


@without_gpu
def test_the_verdict_follows_the_probe(doctor):
    with emulate_tf32():
        found = json.loads(doctor("--json")[1])
    assert (found["version"], found["tf32_active"], found["devices"][0]["measured"]["matmul"]) == (1, True, True)
    assert found["verdict"].startswith("Reduced precision is on for matmul")


def test_a_fresh_process_names_the_variable_and_keeps_an_imports_output_out_of_the_json():
    Path("patient.py").write_text(
        "import argparse, os, sys\n"
        "argparse.ArgumentParser().parse_args()\n"
        "print('one'); print('two', file=sys.__stdout__); os.write(1, b'three')\n"
    )
    process = subprocess.run(
        [sys.executable, "-m", "lightning_precision_guard", "doctor", "--json", "--check", "--import", "patient"],
        env={**os.environ, "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"},
        capture_output=True,
        text=True,
    )
    found = json.loads(process.stdout)
    assert (process.returncode, found["flags"]["matmul"]) == (1, "tf32")
    assert "started with TF32 matmuls allowed" in found["environment"]["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"]["effect"]
    assert found["warnings"][0].startswith("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 allows TF32 matmuls")
    assert all(word in process.stderr for word in ("one", "two", "three"))


@pytest.mark.parametrize("name", environment.MEANINGS)
def test_each_variable_is_shown_verbatim_with_its_meaning(name, doctor, monkeypatch):
    monkeypatch.setenv(name, "[/red]:smile:")
    code, out = doctor()
    assert code == 0
    assert f"{name}=[/red]:smile:\n   {environment.MEANINGS[name]}" in out


def test_an_import_is_traced_to_the_line_in_the_module_that_it_pulls_in(doctor):
    Path("patient.py").write_text("import patient_helper\n")
    Path("patient_helper.py").write_text("import torch\n\ntorch.backends.cuda.matmul.allow_tf32 = True\n")
    path, argv = list(sys.path), sys.argv
    code, out = doctor("--import", "patient", "--import", "json")
    assert code == 0
    assert f"{Path.cwd() / 'patient_helper.py'}:3 changed matmul from ieee to tf32" in out
    assert "Importing patient changes precision for the whole process." in out
    assert "json changed no flag" in out
    assert (sys.path, sys.argv) == (path, argv)


def test_an_import_by_path_reports_its_writes_and_variables_as_json(doctor):
    Path("src").mkdir()
    Path("src/patient.py").write_text(
        "import os, torch\ntorch.backends.cudnn.allow_tf32 = False\nos.environ['NVIDIA_TF32_OVERRIDE'] = '0'\n"
    )
    code, out = doctor("--import", "src/patient.py", "--json", "--check")
    (entry,) = json.loads(out)["imports"]
    flags = {"conv": ["tf32", "ieee"], "rnn": ["tf32", "ieee"]}
    assert code == 1
    assert entry["writes"] == [{"file": str(Path.cwd() / "src" / "patient.py"), "line": 2, "flags": flags}]
    assert (entry["flags"], entry["environment"]) == (flags, {"NVIDIA_TF32_OVERRIDE": [None, "0"]})


def test_an_import_that_sets_what_was_in_force_changed_nothing(doctor):
    Path("patient.py").write_text("import torch\ntorch.set_float32_matmul_precision('highest')\n")
    assert "patient changed no flag" in doctor("--import", "patient")[1]


def test_flags_that_an_import_puts_back_are_no_warning(doctor):
    Path("patient.py").write_text("import torch\nwith torch.backends.cudnn.flags(allow_tf32=False):\n    pass\n")
    out = doctor("--import", "patient")[1]
    assert "patient changed the flags and put them back" in out
    assert "Importing patient" not in out


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        (None, ["No module named 'patient'"]),
        ("\nraise KeyError('[/x]')", ["KeyError: '[/x]'", "patient.py:2"]),
        ("raise SystemExit(0)", ["SystemExit: 0", "patient.py:1"]),
        ("def", ["SyntaxError", "patient.py, line 1"]),
    ],
)
def test_a_failed_import_is_one_line_and_the_rest_is_still_reported(source, parts, capsys):
    if source:
        Path("patient.py").write_text(source)
    assert main(["doctor", "--import", "patient", "--json"]) == 2
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert line == f"precision-guard: error: could not import patient: {json.loads(out)['imports'][0]['error']}"
    assert all(part in line for part in parts)


@without_gpu
def test_every_gpu_is_listed_before_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert devices() == ["cuda:0", "cuda:1", "cpu"]


def test_gpus_that_behave_alike_share_a_sentence():
    old = replace(gpu(2, matmul=False, conv=False, rnn=False), has_tf32=False)
    assert verdict([gpu(0), gpu(1), old, precision_state("cpu")]) == (
        "TF32 is on for matmul, convolution and RNN on cuda:0 and cuda:1. "
        "TF32 is off on cuda:2: the hardware has none, and the probe measured full float32."
    )


def test_the_verdict_tells_permission_from_use():
    assert verdict([gpu(policy="inherit", matmul=False)]) == (
        "TF32 is on for convolution and RNN on cuda:0, and off for matmul."
    )
    assert verdict([gpu(environment={"NVIDIA_TF32_OVERRIDE": "0"}, matmul=False, conv=False, rnn=False)]) == (
        "TF32 is off on cuda:0, though the hardware has it. "
        "The flags allow it for matmul, convolution and RNN, but NVIDIA_TF32_OVERRIDE=0 forbids it."
    )
    assert "unknown" in verdict([gpu(matmul=None, conv=None, rnn=None)])


def test_rounding_against_the_flags_and_a_failed_probe_are_warnings():
    assert surprises(gpu()) == []
    assert surprises(gpu(policy="fp32", conv=False, rnn=None)) == [
        "cuda:0 rounds in matmul although the flags ask for full float32.",
        "The probe could not run for RNN on cuda:0.",
    ]
