"""Casting the module to 16 bits also casts the states of its torchmetrics. Over a long validation the
summed error stops growing while the integer count goes on, so the reported error is far too good.
The true value is the FP32 one: nearer to it is better.
"""

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/Lightning-AI/torchmetrics/issues/1561"
FORMAT = "bf16-true"
CULPRIT = "mae"
FIX = {"format": "bf16-mixed"}
SHOWS_IN = "metric"
VAL_METRIC = "val_mae"
HIGHER_IS_BETTER = True
STEPS = 100


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)
        self.mae = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.mae.update(self.net(batch[0]), batch[1])
        self.log("val_mae", self.mae)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-2)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    x = torch.randn(12000, 8)
    y = x @ torch.randn(8, 1) / 3 + 0.5 * torch.randn(12000, 1)
    return Model(), *loaders((x, y), 8000, 32, seed, val_batch_size=8)
