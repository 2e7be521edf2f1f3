"""An autoencoder sums its Gaussian likelihood over pixels and batch, so its gradients are large. The scaler
skips most of the first twenty steps while it falls from 65536 to about one, stays there, and all is well.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

FORMAT = "16-mixed"
VAL_METRIC = "val_mse"
HIGHER_IS_BETTER = False


class Model(L.LightningModule):
    def __init__(self, sigma=0.05):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 48), nn.ELU(), nn.Linear(48, 16))
        self.decoder = nn.Sequential(nn.Linear(8, 48), nn.ELU(), nn.Linear(48, 64))
        self.sigma = sigma

    def training_step(self, batch, batch_idx):
        mean, log_var = self.encoder(batch[0]).float().chunk(2, 1)
        decoded = self.decoder(mean + torch.randn_like(mean) * (log_var / 2).exp())
        nll = F.mse_loss(decoded, batch[0], reduction="sum") / (2 * self.sigma**2)
        return nll + 0.5 * (mean.square() + log_var.exp() - log_var - 1).sum()

    def validation_step(self, batch, batch_idx):
        self.log("val_mse", F.mse_loss(self.decoder(self.encoder(batch[0])[:, :8]), batch[0]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    x = torch.randn(8192, 5) @ torch.randn(5, 64) / 2 + 0.4 * torch.randn(8192, 64)
    return Model(), *loaders((x,), 512, 64, seed)
