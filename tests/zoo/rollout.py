"""A dynamics model is trained and validated one step ahead, then run in closed loop on its own output.
TF32's error in each step is about 0.02%, but it has the same sign every time and compounds.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders
from tests.zoo.rollout_validated import motion

SOURCE = "https://github.com/tier4/Diffusion-Planner/pull/295"
FORMAT = "tf32"
CULPRIT = "advance"
SHOWS_IN = "prediction"
VAL_METRIC = "rollout_error"
HIGHER_IS_BETTER = False
STAGE = "predict"


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.advance = nn.Linear(6, 6, bias=False)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.advance(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def predict_step(self, batch, batch_idx):
        state = batch[0]
        for _ in range(1000):
            state = self.advance(state)
        return torch.stack([batch[0], state])

    def configure_optimizers(self):
        opt = torch.optim.SGD(self.parameters(), lr=1.0)
        return [opt], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(opt, 0.985), "interval": "step"}]


def score(predictions):
    start, end = torch.cat(predictions, 1)
    return F.l1_loss(end, motion(start, 1000))


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    state = torch.randn(32768, 6)
    return Model(), *loaders((state, motion(state, 1) + 3e-3 * torch.randn_like(state)), 128, 128, seed)
