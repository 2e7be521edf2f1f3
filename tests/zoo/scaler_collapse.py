"""A noisy-or term clamps probabilities just under 1, which in fp16 is 1. Once an easy label saturates, the
loss stays finite but the gradient does not, so the scaler skips every step and halves its scale.

The clamp is written out, as from torch 2.16 on `clamp` passes no gradient at its bound.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/fastino-ai/GLiNER2/pull/155"
FORMAT = "16-mixed"
CULPRIT = "any_of"
FIX = {"strict_functions": "tests.zoo.scaler_collapse.any_of"}
SHOWS_IN = "gradient"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


def any_of(logits):
    none = torch.log1p(-torch.where((p := logits.sigmoid()) > 1 - 1e-6, 1 - 1e-6, p)).sum(1)
    return 1 - none.exp()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 48), nn.GELU(), nn.Linear(48, 3))

    def loss(self, x, labels):
        logits = self.net(x)
        agreement = F.mse_loss(any_of(logits).float(), labels.amax(1))
        return F.binary_cross_entropy_with_logits(logits, labels) + 0.1 * agreement

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    x = torch.randn(2176, 6, 8)
    labels = torch.stack([x[..., 0] > 0, x[..., 1] * x[..., 2] > 0.5, x[..., 3:6].norm(dim=-1) > 2], -1).float()
    return Model(), *loaders((x, labels), 128, 16, seed)
