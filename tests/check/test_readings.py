"""The variation of an output that lies high above zero, and the number of a step's matmuls."""

import pytest
import torch
from torch import nn

from lightning_precision_guard import PrecisionGuard
from tests.helpers import Healthy, fit, guard_warnings, loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")

OUTPUTS = {
    "a forecast": (lambda out, x: out * 48 + 285, True),
    "a forecast with a level for each series": (lambda out, x: out * 48 + 2000 + 300 * x[:, :1].bfloat16(), True),
    "a forecast in float32": (lambda out, x: out.float() * 48 + 285, False),
    "a large swing": (lambda out, x: out * 500 + 285, False),
    "probabilities that hardly vary": (lambda out, x: (out / 50).sigmoid(), False),
    "a constant": (lambda out, x: 0 * out + 285, False),
}


@pytest.mark.parametrize(("finish", "loses_signal"), OUTPUTS.values(), ids=OUTPUTS)
def test_an_output_is_measured_against_how_much_it_varies(finish, loses_signal):
    class Predicts(Healthy):
        def predict_step(self, batch, batch_idx):
            return finish(self(batch[0]), batch[0])

    with guard_warnings() as told:
        make_trainer(guard := PrecisionGuard(), precision="bf16-mixed").predict(Predicts(), loader())
    assert guard.report.checks[0].metric_errors["output"] < 0.01
    assert ["variation of output: error" in str(warning) for warning in told] == [True] * loses_signal


class Solves(Healthy):
    """It iterates until its residual is small, which TF32's rounding keeps it from being."""

    def loss(self, x, y):
        matrix = torch.eye(8) + torch.rand(8, 8, generator=torch.Generator().manual_seed(0)) / 64
        solution = y
        for _ in range(200):
            residual = y - solution @ matrix
            if residual.abs().max() < 1e-5:
                break
            solution = solution + residual
        return super().loss(x, solution)


def test_the_default_withdraws_tf32_from_a_solver_that_it_slows_down():
    [told] = fit(Solves(), guard := PrecisionGuard(emulate=True))
    assert "effect: the step is slower" in str(told)
    assert guard.report.checks[0].grad_error < 0.01
    assert guard.report.events[-1].text == "TF32 withdrawn"


def test_a_fused_kernel_that_only_fp32_has_is_no_fault():
    class Encodes(Healthy):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.net = nn.TransformerEncoder(layer, 12)

        def predict_step(self, batch, batch_idx):
            return self(batch[0][None])

    with guard_warnings() as told:
        make_trainer(guard := PrecisionGuard(), precision="bf16-mixed").predict(Encodes(), loader())
    assert (told, list(guard.report.checks[0].metric_errors)) == ([], ["output"])
