"""A forecaster is trained on normalised series. Prediction undoes the normalisation in float32 and then
returns to the network's type, which cannot hold a small swing on a high level.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/amazon-science/chronos-forecasting/pull/532"
FORMAT = "bf16-mixed"
CULPRIT = "denormalise"
FIX = {"strict_functions": "tests.zoo.predict_unscale.denormalise"}
SHOWS_IN = "prediction"
VAL_METRIC = "forecast_mae"
HIGHER_IS_BETTER = False
STAGE = "predict"


def denormalise(out, level, spread):
    return (out.float() * spread + level).to(out.dtype)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(24, 32), nn.GELU(), nn.Linear(32, 4))

    def forward(self, past):
        level, spread = past.mean(1, keepdim=True), past.std(1, keepdim=True)
        return self.net((past - level) / spread), level, spread

    def training_step(self, batch, batch_idx):
        out, level, spread = self(batch[0])
        return F.mse_loss(out, (batch[1] - level) / spread)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def predict_step(self, batch, batch_idx):
        return denormalise(*self(batch[0]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def _data():
    torch.manual_seed(0)
    series = 1e5 * (1 + torch.rand(4096, 1)) + 100 * (torch.arange(28) / 2 + 7 * torch.rand(4096, 1)).sin()
    return (series + 10 * torch.randn(4096, 28)).split([24, 4], 1)


def score(predictions):
    return F.l1_loss(torch.cat(predictions).float(), _data()[1][:512])


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    data = _data()
    torch.manual_seed(seed)
    return Model(), *loaders(data, 512, 32, seed)
