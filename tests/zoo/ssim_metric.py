"""A denoiser trained with L1 and scored with torchmetrics SSIM inside validation_step, where autocast is still on.

The report used fp16; this is the bf16 counterpart.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.functional.image import structural_similarity_index_measure

from tests.zoo.parts import loaders

SOURCE = "https://github.com/Lightning-AI/torchmetrics/issues/1290"
FORMAT = "bf16-mixed"
CULPRIT = "ssim_score"
SHOWS_IN = "validation"
VAL_METRIC = "val_ssim"
HIGHER_IS_BETTER = True


def ssim_score(pred, clean):
    return structural_similarity_index_measure(pred, clean, data_range=1.0)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 1, 3, padding=1))

    def forward(self, noisy):
        return noisy - self.net(noisy - 0.5)

    def loss(self, noisy, clean):
        return F.l1_loss(self(noisy), clean)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))
        self.log("val_ssim", ssim_score(self(batch[0]), batch[1]))

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=1e-2)
        decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
        return [opt], [{"scheduler": decay, "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    clean = (0.6 + 0.1 * F.interpolate(torch.randn(272, 1, 3, 3), size=20, mode="bicubic")).clamp(0, 1)
    return Model(), *loaders((clean + 0.05 * torch.randn_like(clean), clean), 16, 4, seed)
