"""A fault in a library is pinned where it rounds, so that the pin holds on the paths of inference too."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

from lightning_precision_guard import PrecisionGuard, apply_pins, emulate_tf32
from tests.helpers import Healthy, batch, fit

LIBRARY = """
def mean(x):
    return x @ x.new_full((x.shape[1], 1), 1 / x.shape[1])


def centred(x):
    return x - mean(x)


def in_training(x, unused):
    if unused is not None:
        mean(unused)
    return centred(x)


def in_inference(x):
    return x - mean(x)
"""


@pytest.fixture
def library(monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/centring.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(Path("site-packages").resolve())
    yield importlib.import_module("centring")
    del sys.modules["centring"]


@pytest.mark.parametrize("has_harmless_call", [False, True])
def test_the_pin_covers_another_path_to_the_same_line(library, has_harmless_call):
    class Model(Healthy):
        def loss(self, x, y):
            shifted = self(x) - y + 30007
            return library.in_training(shifted, torch.cat([x, x]) if has_harmless_call else None).square().mean()

    guard, x = PrecisionGuard(emulate=True, on_divergence="pin"), batch()[0] + 30007
    [warning] = fit(model := Model(), guard)
    assert [pin.name for pin in guard.report.pins] == ["centring.py:3"]
    assert "fix: put test_library_pins.py:" in str(warning)
    exact = library.in_inference(x)
    with emulate_tf32():
        assert not torch.allclose(library.in_inference(x), exact, atol=1)
        with apply_pins(model, guard.report):
            assert torch.equal(library.in_inference(x), exact)
