"""Healthy: a loss that is saturated at 1.

Its gradient is only FP32's own rounding noise, so a check compares noise with noise.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

FORMAT = "tf32"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False
STEPS = 100
CHECK_EVERY = 1


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(32, 2)

    def loss(self, x):
        error = (self.net(x) - 1).square().mean()
        return error / (error + 1e-7)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    return Model(), DataLoader(torch.ones(STEPS, 32)), DataLoader(torch.ones(1, 32))
