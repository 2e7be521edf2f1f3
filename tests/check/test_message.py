"""The wording of a divergence warning."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_precision_guard import PrecisionGuardPlugin, audit
from lightning_precision_guard._utils.wording import percent
from tests.adapters.fabric.loops import make_fabric
from tests.helpers import guard_warnings

CELLS = [
    """
def spread(x):
    mean = x @ torch.full((8, 1), 1 / 8)
    return (x - mean).square().mean()
""",
    """
class Model(Healthy):
    def loss(self, x, y):
        return spread(self(x) - y + 30007)
""",
    "print(*fit(Model(), tf32_guard(emulate=True, on_divergence='pin')))",
]


def nearest(model, points):
    moved = points + model.bias
    products = moved @ points.T
    return (moved.square().sum(1, keepdim=True) + points.square().sum(1) - 2 * products).min(1).values.mean()


@pytest.mark.parametrize(
    ("share", "text"),
    [(0.00031, "0.031%"), (0.35, "35%"), (9.9, "990%"), (10, "10x"), (508.32, "510x"), (2.6e5, "260,000x")],
)
def test_a_huge_error_is_written_as_a_factor(share, text):
    assert percent(share) == text


@pytest.mark.parametrize("is_watched", [True, False])
def test_the_autocast_of_a_loop_is_not_called_a_cast(is_watched):
    torch.manual_seed(0)
    with guard_warnings() as told, PrecisionGuardPlugin("inherit") as guard:
        fabric = make_fabric(guard)
        model = fabric.setup(torch.nn.Linear(3, 3))
        loss_of = guard.watch(nearest) if is_watched else nearest
        with torch.autocast("cpu", torch.bfloat16):
            points = 100 + model(torch.rand(64, 3)).float().detach()
            loss = loss_of(model, points)
        fabric.backward(loss)
    (message,) = map(str, told)
    assert "products = moved @ points.T" in message
    assert "under `with strict_fp32():`" in message
    assert not re.search(r"\bcast\b", message.partition("report:")[0])


def test_a_fix_that_leaves_nothing_fast_says_so():
    torch.manual_seed(0)
    report = audit(nearest, torch.nn.Linear(3, 3), 100 + torch.rand(64, 3))
    assert "no matmul work stays on TF32, so this is no faster than FP32" in report.message


def test_a_notebooks_cell_is_named_by_its_prompt(tmp_path):
    script = f"""
from IPython import InteractiveShell
shell = InteractiveShell.instance()
for cell in ["import torch; from tests.helpers import *", *{CELLS!r}]:
    shell.run_cell(cell, store_history=True).raise_error()
"""
    Path("notebook.py").write_text(f"import os; os.environ['IPYTHONDIR'] = {str(tmp_path)!r}" + script)
    printed = subprocess.run([sys.executable, "notebook.py"], capture_output=True, text=True, check=True).stdout
    assert re.search(r"cause: cell In\[2\]:\d, in spread", printed)
    assert re.search(r"action: pinned spread at cell In\[2\]:\d ", printed)
