"""A kernel layer over map positions expands its squared distances as x.x - 2 x.c + c.c, with trainable centres.

The cross term keeps 8 bits of a number in the thousands, so the distances to near centres are noise.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = None
FORMAT = "bf16-mixed"
CULPRIT = "forward"
FAULT_LINE = "lat_lon @ self.centres.T"
SHOWS_IN = "loss"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.cartesian_prod(torch.linspace(46, 52, 6), torch.linspace(6, 12, 6)))
        self.log_width = nn.Parameter(torch.zeros(()))
        self.weather, self.place = nn.Linear(5, 64), nn.Linear(36, 64)
        self.mix, self.norm, self.head = nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 1)

    def forward(self, lat_lon, weather):
        context = F.silu(self.weather(weather))
        own = lat_lon.square().sum(1, keepdim=True)
        theirs = self.centres.square().sum(1)
        squared = own - 2 * lat_lon @ self.centres.T + theirs
        kernel = (-squared.clamp(min=0) / (2 * self.log_width.exp() ** 2)).exp()
        kernel = kernel / (kernel.sum(1, keepdim=True) + 1e-6)
        hidden = context + self.place(kernel)
        hidden = hidden + F.silu(self.mix(self.norm(hidden)))
        return self.head(hidden).squeeze(1)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(*batch[:2]), batch[2])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=1e-2)
        return [opt], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(opt, 0.99), "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    lat_lon, weather = torch.tensor([46.0, 6.0]) + 6 * torch.rand(6144, 2), torch.randn(6144, 5)
    ozone = (1.2 * lat_lon).sin().sum(1) + (weather @ torch.randn(5) / 3).tanh() + 0.1 * torch.randn(6144)
    return Model(), *loaders((lat_lon, weather, ozone), 512, 64, seed)
