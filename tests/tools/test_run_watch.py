"""``precision-guard run --watch``, with real scripts in real processes."""

import os
import sys
from pathlib import Path

import pytest

from lightning_precision_guard import Report
from lightning_precision_guard._tools.main import main

PREFLIGHT = ["--policy", "tf32", "--emulate"]
LIBRARY = """
import torch
from torch import nn

def spread(x):
    shifted = x + 300
    average = torch.full((8, 1), 1 / 8)
    return ((shifted * shifted) @ average - (shifted @ average) ** 2).mean()

def healthy(x):
    return x.square().mean()

class Estimator:
    def __init__(self, loss):
        self.loss = loss
        self.parts = {"network": nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 8))}
        self.optimizer = torch.optim.Adam(self.parts["network"].parameters())
        self.scores = []

    def partial_fit(self, x):
        self.optimizer.zero_grad()
        loss = self.loss(self.parts["network"](x))
        loss.backward()
        self.optimizer.step()
        self.scores.append(loss.item())
        return self

    def fit(self, steps=6):
        for _ in range(steps):
            self.partial_fit(torch.randn(32, 8))
        return self
"""
FIT = "library.Estimator.partial_fit"


@pytest.fixture
def run(capfd, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    Path("library").mkdir()
    Path("library/_core.py").write_text(LIBRARY)
    Path("library/__init__.py").write_text("from ._core import *")

    def run(script, *options, command=("train.py",)):
        Path("train.py").write_text(script)
        code = main(["run", *options, *command])
        out, err = capfd.readouterr()
        return code, out, err[err.index("precision-guard: ") :], err

    return run


def test_each_estimator_is_a_run_and_the_pins_of_one_program_serve_the_next(run):
    script = """
import sys, library
kept = [library.Estimator(loss).fit() for loss in (library.healthy, library.spread, library.healthy)]
print([len(estimator.scores) for estimator in kept], "lightning" in sys.modules)
"""
    code, out, summary, _ = run(script, *PREFLIGHT, "--watch", FIT, "--check")
    assert (code, out) == (1, "[6, 6, 6] False\n")
    assert "diverged: 1 of 3 loops: loop 2 (Sequential)" in summary
    assert "(shifted * shifted) @ average" in summary

    os.environ["PRECISION_GUARD"] = "pins=precision_report.json"
    code, _, summary, _ = run(script, *PREFLIGHT, "--watch", FIT, "--check")
    assert code == 0, summary
    assert "kept in FP32: _core.py:" in summary


def test_a_healthy_script_is_silent_and_keeps_its_bits(run):
    script = """
import sys
assert "torch" not in sys.modules
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())

def loss_of(x):
    return model(x).square().mean()

@torch.no_grad()
def score(x):
    return model(x).mean()

for _ in range(6):
    optimizer.zero_grad()
    loss_of(torch.randn(32, 8)).backward()
    optimizer.step()
print(score(torch.ones(4, 8)).item(), [weight.tolist() for weight in model.parameters()], sys.gettrace())
"""
    options = [*PREFLIGHT, "--watch", "train.loss_of", "--watch", "__main__:score"]
    code, out, _, err = run(script, *options, "--check", "--report", "report.json")
    assert code == 0, err
    assert "Warning" not in err
    checks = Report.load("report.json").checks
    assert [(check.stage, check.step) for check in checks] == [*(("train", n) for n in (0, 1, 2, 4)), ("validate", 6)]
    assert all(check.loss_error and check.grad_error for check in checks[:4])
    assert out.endswith(" None\n")

    os.environ["PRECISION_GUARD"] = "shadow=false"
    assert run(script, *options)[1] == out


@pytest.mark.parametrize("variable", ["on_divergence=pin", "strict_functions=__main__.Steps.step"])
def test_a_fault_in_the_watched_function_itself_is_kept_in_fp32(run, variable):
    script = """
import torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.01)

class Steps:
    @classmethod
    def step(cls, x):
        shifted = model(x) + 300
        loss = ((shifted * shifted) @ torch.ones(8, 1) / 8 - shifted.mean(1, keepdim=True) ** 2).mean()
        return loss, (loss - shifted.var(1, correction=0).mean()).abs().item()

while True:
    optimizer.zero_grad()
    loss, error = Steps.step(torch.randn(32, 8))
    loss.backward()
    optimizer.step()
    print(error < 0.05)
"""
    os.environ["PRECISION_GUARD"] = variable
    code, out, summary, _ = run(script, *PREFLIGHT, "--watch", "train.Steps.step", "--max-steps", "6")
    assert code == 0
    assert out.split()[3:] == ["True"] * 3, summary
    assert ("differs from FP32" in summary) == ("pin" in variable)


def test_a_step_with_its_own_scaler_raises_no_alarm_and_fails_with_its_own_traceback(run):
    script = """
import torch
scaler = torch.amp.GradScaler("cpu")
models = [torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)]
optimizers = [torch.optim.SGD(model.parameters(), 1e-3) for model in models]

def step(model, optimizer, x):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = model(10 * x).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

for _ in range(6):
    for model, optimizer in zip(models, optimizers):
        step(model, optimizer, torch.randn(32, 8))
step(model, optimizer, None)
"""
    code, _, summary, err = run(script, "--watch", "train.step")
    assert code == 1
    assert "No divergence in" in summary
    assert "runs: 2 loops" in summary, "the first model comes back, and joins the run of the second"
    frames = [line.split()[-1] for line in err.splitlines() if line.startswith("  File ")]
    assert frames == ["<module>", "watched", "step"]


RANKS = """
import os, sys, torch, torch.distributed as dist
from library import spread

def step(model, x):
    spread(model(x)).backward()

def work(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(4):
        optimizer.zero_grad()
        step(model, torch.randn(32, 8))
        optimizer.step()
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
"""


def test_spawned_ranks_check_together(run):
    code, _, summary, _ = run(RANKS, *PREFLIGHT, "--watch", "train.step", command=["-m", "train"])
    assert code == 0, summary
    assert "differs from FP32.\n  runs: 1 loop\n" in summary


def test_the_guard_of_the_program_keeps_its_calls(run):
    script = """
import library
from lightning_precision_guard import LoopGuard
estimator = library.Estimator(library.healthy).fit(1)
with LoopGuard(estimator.parts["network"]) as guard:
    estimator.partial_fit = guard.watch(estimator.partial_fit)
    estimator.fit()
library.Estimator(library.healthy).fit(1)
"""
    code, _, summary, _ = run(script, "--emulate", "--watch", FIT, "--check")
    assert code == 0, summary
    assert "runs: 3 loops\n  checks: 6 (6 train)" in summary


def test_the_program_starts_and_fails_as_under_python(run):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("IS_OWN = True")
    os.environ["PYTHONPATH"] += os.pathsep + os.path.abspath("site")
    script = """
import sys, sitecustomize
def step(): pass
print(__name__, sys.argv, sys.path, sitecustomize.IS_OWN)
1 / 0
"""
    code, out, _, err = run(script, "--watch", "train.step", command=["train.py", "--watch"])
    plain_code, plain_out, _, plain_err = run(script, command=["train.py", "--watch"])
    assert (code, out) == (plain_code, plain_out) == (1, out)
    assert err.partition("precision-guard: ")[0] == plain_err.partition("precision-guard: ")[0]
    assert "--watch train.train_step" in plain_err


def test_the_summary_says_why_a_path_was_not_watched(run):
    Path("tools").mkdir()
    Path("tools/unused.py").touch()
    Path("tools/__init__.py").write_text("class Fitter:\n  @staticmethod\n  def fit(): pass\nrate = 1")
    Path("tools/part.py").write_text("def step(): pass")
    Path("lazy.py").write_text(
        "def __getattr__(name):\n  from tools import part\n  return getattr(part, name)\n__path__ = []"
    )
    problems = {
        "absent.step": "was never imported: the program did not import 'absent'",
        "tools.unused.step": "was never imported: the program did not import 'tools.unused'",
        "tools.Fiter.fit": "does not exist, as 'tools' has no 'Fiter'. The nearest names are 'Fitter'",
        "tools.Fitter.fits": "does not exist, as 'tools.Fitter' has no 'fits'. The nearest names are 'fit'",
        "train.trian_step": "does not exist, as 'train' has no 'trian_step'. The nearest names are 'train_step'",
        "tools.Fitter": "cannot be watched, as it is a class",
        "tools.rate": "cannot be watched, as it is no Python function",
        "tools.Fitter.fit": "was never called",
        "train.train_step": "was never called",
        "lazy.step": "was never called",
    }
    script = "import sys, tools, lazy\nprint('tools.part' in sys.modules)\nlazy.step\ndef train_step(): pass"
    code, out, summary, _ = run(script, *(f"--watch={path}" for path in problems), "--check")
    assert (code, out) == (1, "False\n")
    assert [path for path, problem in problems.items() if f"not watched: {path} {problem}" not in summary] == []


def test_check_fails_if_one_of_the_paths_was_not_watched(run):
    script = "from library import *; Estimator(healthy).fit()"
    paths = ["--watch", FIT, "--watch", "library.healthy", "--watch", "library.spread"]
    code, _, summary, _ = run(script, *PREFLIGHT, *paths, "--check")
    assert code == 1
    assert "No divergence in 4 checks" in summary
    assert summary.count("not watched") == summary.count("not watched: library.spread was never called") == 1


@pytest.mark.parametrize("path", ["step", "train..step", "train.py", "train.py:step", "src/train.step", "a.b()", ""])
def test_a_path_that_is_not_dotted_is_refused_before_the_script_starts(path, capfd):
    Path("train.py").write_text("print('started')")
    assert main(["run", "--watch", path, "train.py"]) == 2
    out, err = capfd.readouterr()
    assert not out
    assert "is not a dotted path" in err
