"""The start of a run, each time in a new process, since torch gives many of its warnings only once."""

import subprocess
import sys
from textwrap import dedent

import pytest

pytestmark = pytest.mark.gpu

# A warning is printed before it is raised, so that one that the guard catches is seen too.
PREAMBLE = """
import sys
import warnings

import lightning as L
import torch


def fail(message, category, filename, lineno, file=None, line=None):
    print(warnings.formatwarning(message, category, filename, lineno), file=sys.stderr)
    raise message


warnings.showwarning = fail
warnings.simplefilter("always")
warnings.filterwarnings("ignore", ".*does not have many workers")
warnings.filterwarnings("ignore", ".*LeafSpec.*is deprecated")  # Lightning's own use of it, on every data loader.
"""


def run(script):
    words = [sys.executable, "-c", PREAMBLE + dedent(script)]
    result = subprocess.run(words, capture_output=True, text=True, timeout=110)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert "warning" not in output.lower(), output
    return output


def test_import_and_construction_do_not_initialise_cuda():
    run("""
        from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin, strict_fp32

        PrecisionGuard(on_divergence="pin"), PrecisionGuardPlugin(), strict_fp32(lambda x: x)
        assert not torch.cuda.is_initialized()
        torch.ones(1, device="cuda")
        assert torch.cuda.is_initialized()
    """)


def test_a_trainer_starts_without_any_warning():
    output = run("""
        from lightning_precision_guard import PrecisionGuard
        from tests.gpu.training import Stateful, batches
        from tests.helpers import make_trainer

        for precision in ("32-true", "bf16-mixed"):
            guard, model = PrecisionGuard(), Stateful()
            make_trainer(guard, accelerator="cuda", devices=1, precision=precision).fit(model, batches(model))
            assert guard.report.checks and not guard.report.skipped, guard.report
            measured = guard.report.state.measured
            assert measured.keys() == {"matmul", "conv", "rnn"}, measured
            assert measured["matmul"], measured  # cuDNN is free to choose kernels without TF32.
    """)
    assert "policy 'auto'" in output
    assert "on cuda:0" in output


def test_fabric_starts_without_any_warning():
    output = run("""
        from lightning_precision_guard import PrecisionGuardPlugin
        from tests.gpu.training import Stateful, batches

        with PrecisionGuardPlugin() as guard:
            fabric, module = L.Fabric(accelerator="cuda", devices=1, plugins=[guard]), Stateful()
            model, optimizer = fabric.setup(module, module.configure_optimizers())
            loss_of = guard.watch(lambda model, batch: model(*batch))
            for batch in fabric.setup_dataloaders(batches(module)):
                optimizer.zero_grad()
                fabric.backward(loss_of(model, batch))
                optimizer.step()
        assert guard.report.checks and not guard.report.skipped, guard.report
    """)
    assert "on cuda:0" in output
