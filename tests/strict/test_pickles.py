"""A marked module keeps its mark in a pickle, under a name that later releases can keep."""

import copy
import io
import pickle
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from torch import nn
from torchmetrics import MeanSquaredError

from lightning_precision_guard import emulate_tf32, strict_fp32
from lightning_precision_guard._strict.casts import Strength
from lightning_precision_guard._strict.mark_registry import Mark
from lightning_precision_guard._strict.modules import mark_module
from lightning_precision_guard._utils.patching import wrap
from tests.strict.tools import same

RELEASED = Path(__file__).parents[1] / "released"
X = torch.linspace(1, 2, 16).view(4, 4)


@pytest.fixture
def modules():
    """One module for each kind of mark, under the keys of the released ``kinds_of_marks.pickle``."""
    modules = {name: nn.Linear(4, 4) for name in ("marked", "wrapped", "pinned", "overrides_casts", "narrows")}
    modules["hooked"] = nn.utils.spectral_norm(nn.Linear(4, 4)).eval()
    modules["metric"] = MeanSquaredError()
    for name in ("marked", "wrapped", "hooked", "metric"):
        strict_fp32(modules[name])
    with ExitStack() as undo:
        wrap(undo, modules["wrapped"], "forward", lambda forward, x: forward(x))
        mark_module(modules["pinned"], undo)
        mark_module(modules["overrides_casts"], undo, Mark(Strength.OVERRIDES_CASTS))
        mark_module(modules["narrows"], undo, Mark(Strength.NARROWS))
        yield modules


def assert_keep_their_marks(modules):
    metric = modules.pop("metric")
    half = X.bfloat16()
    metric.update(half, half / 2 + 0.01)
    assert same([metric.compute()], [(half.float() - (half / 2 + 0.01).float()).square().mean()])
    for name, module in modules.items():
        exact = module(X)
        with emulate_tf32():
            assert same([module(X)], [exact]), name
            assert not same([nn.Linear.forward(module, X)], [exact]), "the test cannot tell the precisions apart"
    for name, dtype in (("overrides_casts", torch.float32), ("narrows", torch.bfloat16)):
        if name in modules:
            layer = modules[name].bfloat16()
            exact = nn.functional.linear(half.float(), layer.weight.float(), layer.bias.float())
            assert same([layer(half)], [exact.to(dtype)])


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_new_pickle_names_nothing_private(modules, protocol):
    data = pickle.dumps(modules, protocol)
    assert set(re.findall(rb"lightning_precision_guard[\w.]*", data)) == {b"lightning_precision_guard"}
    assert_keep_their_marks(pickle.loads(data))


def test_a_deep_copy_keeps_its_marks(modules):
    del modules["hooked"]  # torch cannot copy the weight that spectral norm computes.
    assert_keep_their_marks(copy.deepcopy(modules))


def test_a_pickle_loads_in_a_process_that_has_not_imported_the_package(modules):
    torch.save(modules["marked"], "marked.pt")
    program = """
import torch
module = torch.load("marked.pt", weights_only=False)
with torch.autocast("cpu"):
    print(module(torch.ones(4)).dtype)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "torch.float32"


@pytest.mark.parametrize("folder", ["format_1", "format_2"])
def test_each_kind_of_released_mark_loads_and_is_saved_under_the_new_name(folder):
    path = RELEASED / folder / "kinds_of_marks.pickle"
    assert_keep_their_marks(torch.load(path, weights_only=False))
    torch.save(torch.load(path, weights_only=False), file := io.BytesIO())
    assert b"lightning_precision_guard._" not in file.getvalue()


def test_the_mark_on_a_copy_outlasts_a_later_pin(modules):
    module = copy.deepcopy(modules["pinned"])
    with ExitStack() as undo:
        mark_module(module, undo, Mark(Strength.NARROWS))
    with torch.autocast("cpu"):
        assert module(X).dtype == torch.float32
