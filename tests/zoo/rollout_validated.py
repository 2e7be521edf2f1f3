"""A dynamics model is trained one step ahead, and validated in closed loop on its own output.

The drift comes from the rounding of the weights, which is the same at every step of the loop.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/tier4/Diffusion-Planner/pull/295"
FORMAT = "tf32"
CULPRIT = "advance"
FAULT_LINE = "state = self.advance(state)"
SHOWS_IN = "validation"
VAL_METRIC = "val_rollout_error"
HIGHER_IS_BETTER = False


def motion(state, steps):
    angle = steps * torch.tensor([0.02, 0.03, 0.05], device=state.device)
    x, v = state.chunk(2, -1)
    return torch.cat([x * angle.cos() + v * angle.sin(), v * angle.cos() - x * angle.sin()], -1)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.advance = nn.Linear(6, 6, bias=False)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.advance(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        state = batch[0]
        for _ in range(1000):
            state = self.advance(state)
        self.log("val_rollout_error", F.l1_loss(state, motion(batch[0], 1000)))

    def configure_optimizers(self):
        opt = torch.optim.SGD(self.parameters(), lr=1.0)
        return [opt], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(opt, 0.985), "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    state = torch.randn(32768, 6)
    return Model(), *loaders((state, motion(state, 1) + 3e-3 * torch.randn_like(state)), 128, 128, seed)
