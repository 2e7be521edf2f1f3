"""Validation steps only collect their fp16 predictions. The whole split is scored at the epoch's end,
where the sum of the errors passes 65504.
"""

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/datamol-io/graphium/issues/406"
FORMAT = "16-mixed"
CULPRIT = "on_validation_epoch_end"
FIX = {"strict_functions": "torchmetrics.functional.regression.mae.mean_absolute_error"}
SHOWS_IN = "metric"
VAL_METRIC = "val_mae"
HIGHER_IS_BETTER = False
STEPS = 100


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 19))
        self.collected = []

    def training_step(self, batch, batch_idx):
        return F.l1_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        predicted = self.net(batch[0])
        self.log("val_loss", F.l1_loss(predicted, batch[1]))
        self.collected.append((predicted, batch[1].to(predicted.dtype)))

    def on_validation_epoch_end(self):
        predicted, wanted = map(torch.cat, zip(*self.collected, strict=True))
        self.collected.clear()
        self.log("val_mae", torchmetrics.functional.mean_absolute_error(predicted, wanted))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-2)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    x = torch.randn(12288, 8)
    y = x @ torch.randn(8, 19) / 3 + 0.7 * torch.randn(12288, 19)
    return Model(), *loaders((x, y), 8192, 32, seed, val_batch_size=512)
