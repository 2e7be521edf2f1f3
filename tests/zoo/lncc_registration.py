"""Local normalised cross-correlation on unnormalised scanner intensities.

The variance is a difference of two convolutions and cancels in flat tissue.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/Project-MONAI/tutorials/issues/1336"
FORMAT = "tf32"
CULPRIT = "local_ncc"
SHOWS_IN = "loss"
VAL_METRIC = "val_error_px"
HIGHER_IS_BETTER = False


def local_ncc(a, b):
    box = a.new_ones(1, 1, 3, 3)
    stats = F.conv2d(torch.cat([a, b, a * a, b * b, a * b]), box)
    sa, sb, saa, sbb, sab = stats.chunk(5)
    var_a, var_b = (saa - sa * sa / 9).clamp_min(1e-5), (sbb - sb * sb / 9).clamp_min(1e-5)
    return ((sab - sa * sb / 9) ** 2 / (var_a * var_b)).mean()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.tensor([0.7, -0.6]))
        axis = torch.linspace(-1, 1, 24)
        self.register_buffer("grid", torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1))

    def loss(self, moving, fixed):
        grid = (self.grid + self.shift / 11.5).expand(len(moving), -1, -1, -1)
        return -local_ncc(F.grid_sample(moving, grid, padding_mode="border", align_corners=True), fixed)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))
        self.log("val_error_px", self.shift.norm())

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=3e-2)
        decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
        return [opt], [{"scheduler": decay, "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    tissue = 1000 + 100 * F.interpolate(torch.randn(144, 1, 6, 6), size=24, mode="bicubic")
    pair = tuple(tissue + 5 * torch.randn_like(tissue) for _ in range(2))
    return Model(), *loaders(pair, 16, 4, seed)
