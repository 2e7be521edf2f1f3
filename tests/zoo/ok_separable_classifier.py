"""Healthy: separable classes; cross-entropy goes to about zero."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders, mlp

VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(16, 64, 64, 5, act=nn.ReLU)

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    y = torch.randint(5, (1536,))
    x = torch.randn(5, 16)[y] + 0.4 * torch.randn(1536, 16)
    return Model(), *loaders((x, y), 512, 64, seed)
