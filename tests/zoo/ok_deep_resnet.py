"""Healthy: a deep ReLU and BatchNorm network whose gradient moves a lot under any rounding.

So does ResNet-50's, and both train well all the same. Twelve steps are enough.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False
STEPS = 12


def _unit(a, b, size):
    return nn.Sequential(nn.Conv2d(a, b, size, padding=size // 2, bias=False), nn.BatchNorm2d(b))


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(_unit(32, 8, 1), nn.ReLU(), _unit(8, 8, 3), nn.ReLU(), _unit(8, 32, 1))

    def forward(self, x):
        return F.relu(x + self.body(x))


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(_unit(3, 32, 3), nn.ReLU(), *(Bottleneck() for _ in range(16)))
        self.head = nn.Linear(32, 4)

    def loss(self, x, y):
        return F.cross_entropy(self.head(self.net(x).mean((2, 3))), y)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    y = torch.randint(4, (528,))
    x = torch.randn(4, 3, 8, 8)[y] + torch.randn(528, 3, 8, 8)
    train, val = TensorDataset(x[16:], y[16:]), TensorDataset(x[:16], y[:16])
    return Model(), DataLoader(train, batch_size=16), DataLoader(val, batch_size=16)
