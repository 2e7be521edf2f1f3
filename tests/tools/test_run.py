"""``precision-guard run``, with real scripts in real processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from lightning_precision_guard import Culprit, Pin, Report, apply_pins, emulate_tf32
from lightning_precision_guard._tools.main import main
from tests.helpers import FragileFunction, batch

PREFLIGHT = ["--policy", "tf32", "--emulate"]
HEAD = """
import sys, warnings
import lightning as L, torch
from tests.helpers import *
from tests.adapters.fabric.loops import FragileNetwork, network, set_up, train
warnings.filterwarnings("ignore", module="lightning[.]")
"""
TWO_FAULTS = """
class Model(FragileFunction):
    def predict_step(self, batch, batch_idx):
        shifted = self(batch[0]) + 30007
        mean = shifted @ torch.full((8, 1), 1 / 8)
        return shifted - mean
"""


@pytest.fixture
def run(capfd, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def run(script, *options, arguments=(), head=HEAD):
        Path("train.py").write_text(head + script)
        code = main(["run", *options, "train.py", *arguments])
        out, err = capfd.readouterr()
        assert err.count("precision-guard: ") == 1, err
        return code, out, err[err.index("precision-guard: ") :], err

    return run


def test_a_preflight_ends_with_one_summary_and_one_fix(run):
    script = """
model = Model()
trainer = make_trainer(max_epochs=50, min_epochs=50)
trainer.fit(model, loader(), loader(2))
print("steps", trainer.global_step, trainer.min_epochs)
trainer.validate(model, loader(2), verbose=False)
trainer.predict(model, loader(4))
"""
    code, out, summary, err = run(TWO_FAULTS + script, *PREFLIGHT, "--max-steps", "6", "--check")
    assert (code, out) == (1, "steps 6 50\n")
    assert "differs from FP32.\n  runs: 1 fit, 1 validation and 1 prediction\n" in summary
    assert summary.count("fix:") == 1
    assert "mean = shifted @ torch.full" in summary
    assert "return (shifted * shifted) @ average" in summary
    assert err.count("differs from FP32 at step") == 2
    report = Report.load("precision_report.json")
    assert {pin.scope.name for pin in report.pins} == {"variance_by_moments", "Model.predict_step"}

    os.environ["PRECISION_GUARD"] = "pins=precision_report.json"
    code, _, summary, _ = run(TWO_FAULTS + script, *PREFLIGHT, "--max-steps", "6", "--check")
    assert code == 0, summary
    assert "kept in FP32: helpers.py:" in summary


def test_pins_are_told_apart_by_model_and_serve_another_process(run):
    script = "for model in (Healthy(), FragileFunction()): make_trainer().fit(model, loader())"
    code, _, summary, _ = run(script, *PREFLIGHT, "--on-divergence", "pin", "--report", "out/pins.json")
    assert code == 0
    assert "runs: 2 fits" in summary
    assert 'apply_pins(model, "out/pins.json")' in summary
    assert {pin.model for pin in Report.load("out/pins.json").pins} == {"FragileFunction"}
    model = FragileFunction()
    exact = model.loss(*batch())
    with emulate_tf32():
        assert not torch.isclose(model.loss(*batch()), exact, rtol=0.5)
        with apply_pins(model, "out/pins.json"):
            assert torch.isclose(model.loss(*batch()), exact, rtol=0.02)


def test_a_guard_of_the_programs_own_keeps_its_options_and_is_summed_up(run):
    script = """
from lightning_precision_guard import PrecisionGuard
guard = PrecisionGuard(check_every_n_steps=1)
make_trainer(guard, max_epochs=9).fit(Healthy(), loader())
print(guard.report.state.policy, len(guard.report.checks))
"""
    code, out, summary, _ = run(script, "--policy", "fp32", "--emulate", "--max-steps", "5", "--check")
    assert (code, out) == (0, "tf32 5\n")
    assert "No divergence in 5 checks" in summary
    assert "not used: --policy, where the program has a guard of its own" in summary
    assert os.listdir() == ["train.py"]


def test_the_pins_of_one_backbone_do_not_stop_another(run):
    script = """
class Model(Healthy):
    def __init__(self, **parts):
        super().__init__()
        self.parts = torch.nn.ModuleDict(parts)

for model in (Model(), Model(head=torch.nn.Linear(1, 1))):
    make_trainer().fit(model, loader())
"""
    Report(pins=[Pin(Culprit("parts.head", "", 0, "module"))]).save("pins.json")
    os.environ["PRECISION_GUARD"] = "pins=pins.json"
    code, _, summary, err = run(script, *PREFLIGHT, "--check")
    assert code == 0, summary
    assert err.count("a pin is left out. The model has no submodule 'parts.head'") == 1


def test_a_shortened_fit_is_validated_whatever_its_interval(run):
    script = """
best = L.pytorch.callbacks.ModelCheckpoint(monitor="val_loss")
trainer = make_trainer(best, max_epochs=9, check_val_every_n_epoch=3, enable_checkpointing=True)
trainer.fit(Healthy(), loader(), loader())
print(bool(best.best_model_path), trainer.check_val_every_n_epoch)
"""
    assert run(script, "--max-steps", "2")[:2] == (0, "True 3\n")


def test_a_program_that_fails_leaves_an_earlier_report(run):
    Path("pins.json").write_text("earlier")
    code, _, summary, _ = run("1 / 0", "--report", "pins.json", head="")
    assert (code, Path("pins.json").read_text()) == (1, "earlier")
    assert "pins.json is left as it was" in summary


def test_check_fails_if_nothing_was_checked(run):
    code, _, summary, _ = run("make_trainer().fit(Healthy(), loader())", "--check")
    assert code == 1
    assert "--policy tf32 --emulate" in summary


def test_the_summary_says_when_matmuls_were_never_tried(run):
    _, _, summary, _ = run("make_trainer().fit(Healthy(), loader())", "--emulate")
    assert "not tried: TF32 in matmuls" in summary


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_launched_ranks_are_guarded(run, strategy):
    script = f"""
class OnRank1(Healthy):
    def loss(self, x, y):
        return (FragileFunction if self.global_rank else Healthy).loss(self, x, y)

if __name__ == "__main__":
    make_trainer(strategy="{strategy}", devices=2, max_epochs=-1).fit(OnRank1(), DataLoader(loader(8).dataset, 16))
"""
    code, _, summary, _ = run(script, *PREFLIGHT, "--max-steps", "4", "--check")
    assert code == 1
    assert "runs: 1 fit\n" in summary
    assert "variance_by_moments" in summary
    assert {check.rank for check in Report.load("precision_report.json").checks} == {1}


@pytest.mark.parametrize("strategy", ["auto", "ddp", "ddp_spawn"])
def test_max_steps_ends_a_fabric_loop(run, strategy):
    script = f"""
def loop(fabric):
    parts = set_up(fabric, FragileNetwork())
    for step in range(10**9):
        train(fabric, *parts, steps=1, first=step)
        fabric.print(step, flush=True)

if __name__ == "__main__":
    L.Fabric(accelerator="cpu", strategy="{strategy}", devices={1 if strategy == "auto" else 2}).launch(loop)
"""
    code, out, summary, _ = run(script, *PREFLIGHT, "--max-steps", "4")
    assert code == 0
    assert [line for line in out.splitlines() if line.isdigit()][:5] in (list("0123"), list("012"))
    assert "differs from FP32.\n  runs: 1 Fabric loop\n" in summary
    assert "stopped: --max-steps" in summary


def test_the_script_gets_its_arguments_as_from_python(run):
    script = "import sys; print(__name__, sys.argv, sys.path[0])"
    code, out, summary, _ = run(script, arguments=["--check", "-m", "--", "a b", "--help"], head="")
    assert (code, out) == (0, f"__main__ ['train.py', '--check', '-m', '--', 'a b', '--help'] {os.getcwd()}\n")
    assert "no Trainer or Fabric ran" in summary


def test_a_module_and_a_command_run(capfd):
    Path("package").mkdir()
    Path("package/train.py").write_text("import os, sys; print(sys.argv[1:], os.environ['PRECISION_GUARD'])")
    os.environ["PRECISION_GUARD"] = "policy=fp32,shadow=false"
    assert main(["run", "--policy", "tf32", "-m", "package.train", "--policy", "x"]) == 0
    assert capfd.readouterr().out == "['--policy', 'x'] policy=tf32,shadow=false,enabled=true\n"
    assert main(["run", "precision-guard", "--version"]) == 0
    assert capfd.readouterr().out.startswith("precision-guard 0")


@pytest.mark.parametrize(
    ("script", "expected"), [("sys.exit(7)", 7), ("1 / 0", 1), ("os.kill(os.getpid(), 9)", 128 + 9)]
)
def test_the_scripts_failure_keeps_its_exit_code(run, script, expected):
    code, _, summary, _ = run(script, "--check", head="import os, sys\n")
    assert code == expected
    assert f"exit code {expected}" in summary


def test_a_signal_reaches_the_script():
    Path("train.py").write_text(
        "import signal, sys, time\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(5))\n"
        "print(flush=True)\ntime.sleep(60)"
    )
    command = [sys.executable, "-m", "lightning_precision_guard", "run", "train.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(0.2)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 5


@pytest.mark.parametrize(
    ("arguments", "variable", "message"),
    [
        ([], "", "Name a script"),
        (["absent.py"], "", "absent.py: no such script"),
        (["--policy", "tf31", "train.py"], "", "error: policy='tf31' is not valid. Choose from"),
        (["--on-divergence", "stop", "train.py"], "", "'warn', 'raise'"),
        (["--max-steps", "0", "train.py"], "", "--max-steps=0"),
        (["--report", "out.txt", "train.py"], "", ".json"),
        (["train.py"], "policy=fast", "PRECISION_GUARD='policy=fast'"),
    ],
)
def test_bad_input_fails_before_the_script_starts(arguments, variable, message, capfd):
    Path("train.py").write_text("print('started')")
    os.environ["PRECISION_GUARD"] = variable
    assert main(["run", *arguments]) == 2
    out, err = capfd.readouterr()
    assert not out
    assert message in err


def test_check_fails_if_one_fit_got_no_check_of_its_loss(run):
    script = """
from tests.guard.test_coverage import Reads
for model in (Healthy(), Reads("train")):
    make_trainer().fit(model, loader(), loader())
"""
    code, _, summary, _ = run(script, *PREFLIGHT, "--check", "--report", "report.json")
    assert code == 1
    assert "no divergence" not in summary.lower()
    assert "loss unchecked: 1 of 2 fits: fit 2 (Reads)\n" in summary
    assert main(["report", "report.json", "--check"]) == 1


@pytest.mark.parametrize(("factor", "is_checked"), [("2", True), ("hidden_factor(iter([0]))", False)])
def test_check_passes_a_fabric_loop_only_if_its_loss_was_checked(factor, is_checked, run):
    script = f"""
fabric = L.Fabric(accelerator="cpu")
model, optimizer = set_up(fabric, network())
for inputs, _ in loader():
    fabric.backward(model(inputs).square().mean() * {factor})
    optimizer.step()
"""
    code, _, summary, _ = run(script, *PREFLIGHT, "--check")
    assert code == (0 if is_checked else 1)
    assert ("no divergence" in summary.lower()) == is_checked
    assert ("unchecked: the loop's training loss" in summary) != is_checked


def test_the_summary_of_a_sweep_names_the_fits_that_diverged(run):
    script = """
for number, model in enumerate((Healthy(), FragileFunction(), Healthy(), FragileModule()), 1):
    make_trainer(default_root_dir=f"trial{number}").fit(model, loader())
"""
    _, _, summary, _ = run(script, *PREFLIGHT)
    second, fourth = (Path(f"trial{number}/precision_report.json").resolve() for number in (2, 4))
    assert f"diverged: 2 of 4 fits: fit 2 (FragileFunction, {second}), fit 4 (FragileModule, {fourth})\n" in summary
    assert Report.load(second).diverged


@pytest.mark.parametrize(
    ("guards", "options", "withdraws"),
    [
        ("", PREFLIGHT, False),
        ("PrecisionGuard()", ["--emulate"], False),
        ("", [*PREFLIGHT, "--on-divergence", "auto"], True),
    ],
)
def test_a_preflight_leaves_tf32_on_unless_asked(run, guards, options, withdraws):
    _, _, summary, _ = run(f"make_trainer({guards}).fit(FragileFunction(), loader())", *options)
    assert "differs from FP32" in summary
    assert ("TF32 withdrawn" in summary) == withdraws
    assert sorted(os.listdir()) == ["precision_report.json", "train.py"]
