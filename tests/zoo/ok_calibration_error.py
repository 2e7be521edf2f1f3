"""Healthy: a classifier that logs its calibration error on 32 samples.

The metric is binned, so it jumps when rounding moves one sample to the next bin.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.functional.classification import multiclass_calibration_error

from tests.zoo.parts import mlp

FORMAT = "bf16-mixed"
VAL_METRIC = "val_ece"
HIGHER_IS_BETTER = False
STEPS = 60
VALIDATE_EVERY = 1


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(16, 32, 3, act=nn.ReLU)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_ece", multiclass_calibration_error(self.net(batch[0]), batch[1], 3))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def _one_batch(size):
    x = torch.randn(size, 16)
    return DataLoader([(x, (x[:, :3] + torch.randn(size, 3)).argmax(1))], None)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    return Model(), _one_batch(256), _one_batch(32)
