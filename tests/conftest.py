import importlib.util
import os
from pathlib import Path

import pytest
import torch

from lightning_precision_guard import _flags
from lightning_precision_guard._flags import override, switches
from lightning_precision_guard._flags.device_state import has_tf32
from tests import cuda_stand_in

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"

# tests/gpu has to run where pytest has no plugins.
if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
    settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.has_plugin("timeout"):
        parser.addini("timeout", "ignored without pytest-timeout")


def pytest_report_header():
    return "cuda:0 is the stand-in, not a GPU" if cuda_stand_in.is_active() else None


def pytest_itemcollected(item):
    if item.path.is_relative_to(ROOT / "tests" / "gpu"):
        item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("stand_in_only") and not cuda_stand_in.is_active():
        pytest.skip("needs the CUDA stand-in")
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and has_tf32(torch.device("cuda"))):
        pytest.skip("needs a GPU that has TF32, or the CUDA stand-in")
    if (marker := item.get_closest_marker("real_gpu")) and (cuda_stand_in.is_active() or not torch.cuda.is_available()):
        reason = marker.kwargs.get("reason") or next(iter(marker.args), "the stand-in cannot show this")
        pytest.skip(f"needs a real GPU: {reason}")


@pytest.fixture(autouse=True)
def nothing_leaks(tmp_path, monkeypatch):
    """Runs each test in its own folder, and fails it if it leaves flags, holds or modes behind."""
    monkeypatch.chdir(tmp_path)
    before, environment = _flags.snapshot(), dict(os.environ)
    yield
    after, holds = _flags.snapshot(), list(override._overrides)
    override._overrides.clear()
    switches.write(after, before)
    os.environ.clear()
    os.environ.update(environment)
    assert after == before
    assert not holds
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0


@pytest.fixture
def free_flags():
    """For a test that writes torch's flags itself."""
    with override.precision_policy("inherit"):
        yield


@pytest.fixture(scope="session")
def shared():
    """Finds test material that is kept beside the checkout, and skips the test without it."""

    def find(relative):
        if not (SHARED / relative).exists():
            pytest.skip(f"../shared/{relative} is absent")
        return SHARED / relative

    return find
