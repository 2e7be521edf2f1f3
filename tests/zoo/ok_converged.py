"""Healthy: full-batch ridge logistic regression run until the gradient vanishes while the loss does not."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(16, 4)

    def loss(self, x, y):
        return F.cross_entropy(self.net(x[0]), y[0]) + 1e-2 * self.net.weight.square().sum()

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=5e-2)
        decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
        return [opt], [{"scheduler": decay, "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    x = torch.randn(2, 256, 16)
    y = (x @ torch.randn(16, 4) / 2 + torch.randn(2, 256, 4)).argmax(-1)
    return Model(), *loaders((x, y), 1, 1, seed)
