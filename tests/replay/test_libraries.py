"""Steps written in the ways of other libraries get their checks, and train as they would without them."""

import subprocess
import sys

import pytest
import torch

from lightning_precision_guard import PrecisionGuard
from tests.helpers import FragileFunction, fit
from tests.replay.harness import STEPS, Subject, run_without_trace


class Labelled(torch.Tensor):
    """Like PINA's LabelTensor: it is made by ``Tensor.__new__`` and needs its labels."""

    def __new__(cls, values, labels):
        tensor = super().__new__(cls, values)
        tensor.labels = labels
        return tensor

    def column(self, label):
        return self.as_subclass(torch.Tensor)[:, self.labels.index(label)]


@pytest.mark.parametrize("options", [{}, {"precision": "bf16-mixed"}])
def test_a_tensor_subclass_keeps_its_attributes(options):
    class Physical(Subject):
        def loss(self, x, y):
            points = Labelled(x, list("abcdefgh"))
            return super().loss(x, y) * points.column("b").square().mean()

    report = run_without_trace(Physical, limit_val_batches=0, **options).report
    assert (report.skipped, len(report.checks)) == ([], STEPS)


@pytest.mark.filterwarnings("ignore:.*no optimizer")
def test_a_step_that_runs_its_own_backward_and_optimizer_is_compared():
    class Inference(FragileFunction):
        """Like Pyro's ``SVI.step``, which returns only a number."""

        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.optimizers_by_weight = False, {}

        def training_step(self, batch, index):
            (loss := self.loss(*batch)).backward()
            for weight in self.parameters():
                self.optimizers_by_weight.setdefault(weight, torch.optim.Adam([weight])).step()
                weight.grad = None
            return torch.tensor(loss.item())

        def configure_optimizers(self):
            return None

    models = [Inference(), Inference()]
    for model, shadow in zip(models, (False, True), strict=True):
        fit(model, guard := PrecisionGuard(emulate=True, on_divergence="warn", shadow=shadow))
    assert guard.report.checks[0].grad_error > 0.1
    assert all(map(torch.equal, *(model.parameters() for model in models)))


def test_importing_the_guard_leaves_lightnings_logging_alone():
    code = """
import lightning
from lightning_utilities.core import rank_zero
before = rank_zero.log
from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
assert rank_zero.log is before, rank_zero.log
"""
    subprocess.run([sys.executable, "-c", code], check=True)
