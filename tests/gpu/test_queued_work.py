"""Copies that are still queued on the device land neither after a restore nor after a snapshot."""

import pytest
import torch

from lightning_precision_guard import PrecisionGuard
from tests.gpu.training import Healthy, fit

pytestmark = pytest.mark.gpu


def test_a_copy_to_pinned_memory_is_the_same_with_the_shadow_on_and_off():
    def losses_seen(shadow):
        class Lagging(Healthy):
            """Reads the last step's loss from pinned memory, so that it never waits for this one's."""

            def training_step(self, batch):
                torch.cuda.synchronize()
                seen.append(last_loss.item())
                torch.cuda._sleep(10**7)
                loss = self(*batch)
                last_loss.copy_(loss.detach().reshape(1), non_blocking=True)
                return loss

        seen = []
        last_loss = torch.zeros(1).pin_memory()
        guard = PrecisionGuard("tf32", on_divergence="warn", shadow=shadow)
        fit(Lagging, guard)
        assert bool(guard.report.checks) == shadow
        return seen

    assert losses_seen(shadow=True) == losses_seen(shadow=False)
