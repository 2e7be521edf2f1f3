"""The trained weights are float32 under autocast, but their moving average is stored in the run's
16-bit type to save memory. Its small updates round away, and it is the average that is evaluated.
"""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/d8ahazard/sd_dreambooth_extension/pull/1417"
FORMAT = "bf16-mixed"
CULPRIT = "on_train_batch_end"
FIX = {"lowers": False}
SHOWS_IN = "metric"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False
STEPS = 600
LOWERS_ITSELF = True


class Model(L.LightningModule):
    def __init__(self, lowers):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 48), nn.SiLU(), nn.Linear(48, 4))
        self.average = copy.deepcopy(self.net).requires_grad_(False)
        self.average.to(torch.bfloat16 if lowers else torch.float32)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1])

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        for kept, live in zip(self.average.parameters(), self.net.parameters(), strict=True):
            kept.lerp_(live.to(kept.dtype), 0.01)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self.average(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), lr=1e-2)


def build(seed: int = 0, lowers: bool = True) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    x = torch.randn(4096, 8)
    y = (x @ torch.randn(8, 4) / 3).tanh() + 0.03 * torch.randn(4096, 4)
    return Model(lowers), *loaders((x, y), 512, 32, seed)
