"""Whose code a file holds goes by its package, whatever the folders around it are called."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import lightning
import pytest

from lightning_precision_guard import PrecisionGuard
from tests.helpers import Healthy, fit

LIBRARY = """
def mean(x):
    return x @ x.new_full((x.shape[1], 1), 1 / x.shape[1])


def centred(x):
    return x - mean(x)
"""


def blame(monkeypatch, folder, module):
    """Returns the report of a run whose fault is in a module under ``folder``."""
    path = Path(folder, *module.split(".")).with_suffix(".py")
    path.parent.mkdir(parents=True)
    path.write_text(LIBRARY)
    monkeypatch.syspath_prepend(Path(folder).resolve())
    library = importlib.import_module(module)

    class Model(Healthy):
        def loss(self, x, y):
            return library.centred(self(x) - y + 30007).square().mean()

    guard = PrecisionGuard("tf32", emulate=True, on_divergence="pin")
    try:
        (warning,) = fit(Model(), guard)
    finally:
        for name in [name for name in sys.modules if name.startswith("centring")]:
            del sys.modules[name]
    return guard.report, str(warning)


@pytest.mark.parametrize(
    ("folder", "module", "pin"),
    [
        ("envs/lightning/lib/site-packages", "centring", "centring.py:3"),
        ("pytorch_lightning/dist-packages", "centring", "centring.py:3"),
        ("site-packages", "centring_kit.lightning.parts", "parts.py:3"),
    ],
)
def test_a_library_is_no_framework_for_the_name_of_a_folder(monkeypatch, folder, module, pin):
    report, _ = blame(monkeypatch, folder, module)
    assert [Path(found.name).name for found in report.pins] == [pin]


def test_the_users_file_is_no_library_for_the_name_of_a_folder(monkeypatch):
    _, warning = blame(monkeypatch, "my-site-packages-study", "centring")
    assert "fix: put the line under" in warning


def test_lightning_from_a_source_checkout_is_not_the_users_code():
    shutil.copytree(Path(lightning.__file__).parent, "lightning", ignore=shutil.ignore_patterns("__pycache__"))
    script = """
        import os

        import lightning
        from lightning_precision_guard import PrecisionGuard
        from tests.helpers import Healthy, fit

        assert os.path.samefile(os.path.dirname(lightning.__file__), "lightning")
        guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
        fit(Healthy(), guard, max_steps=1, validate=True)
        assert guard.report.checks and guard.report.unchecked == [], guard.report
    """
    result = subprocess.run([sys.executable, "-c", dedent(script)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
