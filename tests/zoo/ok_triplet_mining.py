"""Healthy: a batch-hard triplet loss.

Rounding flips near ties in the mining, which moves the gradient and does no harm.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.digits import digits
from tests.zoo.parts import mlp

FORMAT = "tf32"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False
STEPS = 260


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(64, 128, 32, act=nn.ReLU)

    def loss(self, x, y):
        z = F.normalize(self.net(x))
        distance, same = torch.cdist(z, z), y[:, None] == y
        return ((distance * same).amax(1) - (distance + 9 * same).amin(1) + 0.2).relu().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-3)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    x, y = digits()
    torch.manual_seed(seed)
    model = Model()
    train = [(x[rows], y[rows]) for rows in torch.randint(1500, (STEPS, 64))]
    return model, DataLoader(train, None), DataLoader([(x[1500:], y[1500:])], None)
