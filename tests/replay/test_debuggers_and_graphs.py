"""A debugger stops only in the real step, and a replay runs no CUDA graph."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch

from lightning_precision_guard import PrecisionGuard, audit
from tests.helpers import Healthy, fit

DEBUGGED = """
import pdb
from pdb import set_trace

from lightning_precision_guard import PrecisionGuard, in_shadow
from tests.helpers import Healthy, fit


class Debugged(Healthy):
    def loss(self, x, y):
        breakpoint()
        pdb.set_trace()
        set_trace()
        return super().loss(x, y)


guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
fit(Debugged(), guard, max_steps=1)
print("checks:", len(guard.report.checks))
"""


def test_a_debugger_stops_in_the_real_step_alone():
    commands = "p 'replayed', in_shadow()\ncontinue\n" * 9
    environment = {**os.environ, "PYTHONBREAKPOINT": ""}
    result = subprocess.run(
        [sys.executable, "-c", DEBUGGED], input=commands, capture_output=True, text=True, check=True, env=environment
    )
    assert result.stdout.count("(Pdb)") == 6
    assert result.stdout.count("('replayed', False)") == 3
    assert "checks: 1" in result.stdout


@pytest.mark.parametrize("method", ["replay", "capture_begin"])
def test_a_step_that_uses_a_cuda_graph_is_not_replayed(method, monkeypatch):
    class Graphed(Healthy):
        def loss(self, x, y):
            getattr(torch.cuda.CUDAGraph, method)(None)
            return super().loss(x, y)

    launches = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, method, launches.append)
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    fit(Graphed(), guard, max_steps=2)
    assert (len(launches), len(guard.report.checks), guard.report.skipped) == (2, 2, [])


def test_a_step_may_count_the_devices_before_cuda_has_started(monkeypatch):
    """A CUDA build of torch then loads the driver's library. Its autocast does so on a CPU too."""
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: ctypes.CDLL(None) and 0)
    report = audit(lambda x: (x @ x).sum() + torch.cuda.device_count(), torch.ones(8, 8))
    assert (len(report.checks), report.skipped) == (1, [])
