"""An operator counts as a matmul for what it computes, and not for the letters in its name."""

import pytest
import torch
from torch.nn import functional

from lightning_precision_guard import PrecisionGuard, audit
from tests.helpers import Healthy, batch, fit

OPERATIONS = {
    "lgamma": (torch.lgamma, False),
    "digamma": (torch.digamma, False),
    "cummax": (lambda x: x.cummax(1).values, False),
    "upsample_bilinear2d": (lambda x: functional.interpolate(x[None, None], scale_factor=2, mode="bilinear"), False),
    "mm": (lambda x: x @ x.T, True),
    "addmm_": (lambda x: x.clone().addmm_(x, x[:8]), True),
    "convolution": (lambda x: functional.conv1d(x[None], x[None, :, :2]), True),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_only_a_product_in_16_bits_widens_the_tolerance_of_a_tf32_step(name):
    operation, is_product = OPERATIONS[name]

    class Model(Healthy):
        def loss(self, x, y):
            return super().loss(x, y) + operation((y.abs() + 3).bfloat16()).float().mean()

    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    fit(Model(), guard, max_steps=1)
    assert guard.report.checks[0].grad_tolerance == (0.3 if is_product else 0.1)


def test_a_site_is_named_for_its_own_operator():
    def difference(x):
        return torch.lgamma(x) - torch.lgamma(x.double()).float()

    x = (batch()[0] * 10 + 100).bfloat16()
    report = audit(lambda x: difference(x).abs().mean() + 1e-2, x)
    assert [site.operation for site in report.sites] == ["lgamma"]
