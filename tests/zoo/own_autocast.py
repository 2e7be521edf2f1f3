"""The step opens an fp16 autocast itself, and nothing scales the loss.

One head's term is tiny for each element, as in a mean over millions of pixels, so its gradient flushes to zero and it
never learns.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/engichang1467/Open-Rig3R/issues/35"
FORMAT = "32-true"
CULPRIT = "losses"
FAULT_LINE = "self.direction(features)"
SHOWS_IN = "gradient"
VAL_METRIC = "val_direction"
HIGHER_IS_BETTER = False
LOWERS_ITSELF = True


class Model(L.LightningModule):
    def __init__(self, lowers):
        super().__init__()
        self.lowers = lowers
        self.trunk = nn.Sequential(nn.Linear(6, 32), nn.GELU())
        self.depth, self.direction = nn.Linear(32, 1), nn.Linear(32, 3)

    def losses(self, x, depth, direction):
        with torch.autocast(x.device.type, torch.float16, enabled=self.lowers):
            features = self.trunk(x)
            misaligned = 1 - F.cosine_similarity(self.direction(features).float(), direction, dim=-1)
            return F.mse_loss(self.depth(features), depth), misaligned.mean()

    def training_step(self, batch, batch_idx):
        depth, direction = self.losses(*batch)
        return depth + 1e-6 * direction

    def validation_step(self, batch, batch_idx):
        self.log("val_direction", self.losses(*batch)[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def build(seed: int = 0, lowers: bool = True) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    x = torch.randn(4096, 6)
    depth, direction = 3 + x @ torch.randn(6, 1) / 2, F.normalize(x @ torch.randn(6, 3), dim=-1)
    return Model(lowers), *loaders((x, depth, direction), 256, 128, seed)
