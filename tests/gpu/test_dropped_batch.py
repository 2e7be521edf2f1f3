"""On CUDA a NaN is noticed only after backward is queued, and its update must still not be applied."""

import lightning as L
import pytest
import torch

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
from tests.guard.failures.test_dropped_batch import ByHand, Late, Network, Normalised, is_finite
from tests.helpers import batch, fit, guard_warnings

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:You defined a `validation_step`")]
curing = pytest.mark.parametrize("reaction", ["auto", "pin"])


@curing
@pytest.mark.parametrize(("make", "accumulated"), [(Late, 1), (Late, 3), (ByHand, 1), (Normalised, 1)])
def test_under_the_trainer(make, accumulated, reaction):
    guard = PrecisionGuard(on_divergence=reaction, check_every_n_steps=100)
    told = fit(model := make(), guard, accelerator="cuda", devices=1, max_epochs=3, accumulate_grad_batches=accumulated)
    assert is_finite(model)
    assert ["The batch is left out of the update." in str(warning) for warning in told] == [True]


@curing
@pytest.mark.parametrize("watch", [True, False])
def test_under_fabric(reaction, watch):
    def loss_of(x, y, is_fragile):
        return (model(x, is_fragile) - y).square().mean()

    with guard_warnings() as told, PrecisionGuardPlugin(on_divergence=reaction, check_every_n_steps=100) as guard:
        fabric, network = L.Fabric(accelerator="cuda", devices=1, plugins=[guard]), Network()
        model, optimizer = fabric.setup(network, torch.optim.Adam(network.parameters()))
        for number in range(6):
            optimizer.zero_grad()
            inputs = *fabric.to_device(batch(seed=number)), number >= 3
            fabric.backward(guard.watch(loss_of)(*inputs) if watch else loss_of(*inputs))
            fabric.clip_gradients(model, optimizer, max_norm=1)
            optimizer.step()
    assert is_finite(model)
    assert ["The batch is left out of the update." in str(warning) for warning in told] == [True]
