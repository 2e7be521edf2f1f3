"""Rigid alignment of a 30 cm scan lying about 4 m from the origin, with a Chamfer loss.

Distances use the |a|^2 + |b|^2 - 2ab expansion that torch.cdist uses for larger inputs; small ones are lost to
rounding.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/naver/croco/pull/18"
FORMAT = "tf32"
CULPRIT = "squared_distances"
SHOWS_IN = "loss"
VAL_METRIC = "val_error_mm"
HIGHER_IS_BETTER = False


def squared_distances(a, b):
    return (a.square().sum(-1)[:, None] + b.square().sum(-1) - 2 * a @ b.T).clamp_min(0)


class Model(L.LightningModule):
    def __init__(self, reference):
        super().__init__()
        self.shift = nn.Parameter(torch.tensor([0.03, -0.02, 0.02]))
        self.spin = nn.Parameter(torch.tensor([0.05, 0.03, -0.04]))
        self.register_buffer("reference", reference)

    def move(self, points):
        arm = points - self.reference.mean(0)
        return points + self.shift + torch.linalg.cross(self.spin.expand_as(arm), arm)

    def loss(self, points):
        return (squared_distances(self.move(points), self.reference).min(1).values + 1e-8).sqrt().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))
        self.log("val_error_mm", 1000 * (self.move(batch[0]) - batch[0]).norm(dim=-1).mean())

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=5e-3)
        decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
        return [opt], [{"scheduler": decay, "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    surface = F.normalize(torch.randn(512, 3), dim=-1) * torch.tensor([0.15, 0.10, 0.06])
    surface = surface + torch.tensor([2.0, 1.0, 3.0])
    scan = surface.repeat(4, 1) + 0.002 * torch.randn(2048, 3)
    return Model(surface), *loaders((scan,), 256, 128, seed)
