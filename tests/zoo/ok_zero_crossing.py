"""Healthy: Gaussian likelihood whose loss falls to zero and then hovers on both sides of it."""

import math

import lightning as L
import torch
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders, mlp, upcast

VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(4, 48, 2)

    def loss(self, x, y):
        mean, log_std = upcast(self.net(x)).chunk(2, -1)
        return (0.5 * ((y - mean) / log_std.exp()) ** 2 + log_std + 0.5 * math.log(2 * math.pi)).mean()

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=1e-2)
        decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
        return [opt], [{"scheduler": decay, "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    x = torch.randn(4608, 4)
    y = x[:, :1] + 0.5 * x[:, 1:2].tanh() + 0.235 * torch.randn(4608, 1)
    return Model(), *loaders((x, y), 512, 64, seed)
