"""A forecaster fits a polynomial trend to each history by the normal equations, and a network corrects it.

The Gram matrix is ill-conditioned, so TF32's rounding of the weighted design moves the solution a long way.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = None
FORMAT = "tf32"
CULPRIT = "training_step"
FAULT_LINE = "weighted.mT @ design"
SHOWS_IN = "loss"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(48, 96), nn.GELU(), nn.Linear(96, 96), nn.GELU())
        self.confidence, self.correction = nn.Linear(96, 24), nn.Linear(96, 4)

    def training_step(self, batch, batch_idx):
        time, value, future_time, future_value = batch
        hidden = self.encoder(torch.cat([time - time.mean(1, keepdim=True), value], 1))
        weight = 0.5 + self.confidence(hidden).sigmoid()
        powers = torch.arange(3, device=self.device)
        design = time[..., None] ** powers
        weighted = design * weight[..., None]
        moments = (weighted * value[..., None]).sum(1)
        gram = weighted.mT @ design
        coefficients = torch.linalg.solve(gram + 1e-6 * torch.eye(3, device=self.device), moments)
        trend = (future_time[..., None] ** powers * coefficients[:, None]).sum(-1)
        forecast = trend + self.correction(hidden)
        return F.smooth_l1_loss(forecast, future_value, beta=0.1)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=2e-3)
        return [opt], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(opt, 0.99), "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    elapsed = (3 * torch.rand(4096, 28)).sort().values
    a, b, c = torch.randn(3, 4096, 1)
    value = a + b * (elapsed - 1.5) + 0.5 * c * (elapsed - 1.5) ** 2 + 0.03 * torch.randn(4096, 28)
    time = 6 + elapsed  # years since the start of the study
    return Model(), *loaders((time[:, :24], value[:, :24], time[:, 24:], value[:, 24:]), 512, 32, seed)
