"""LoRA adapters are trained in bf16 on a frozen base that is handed to the optimizer with them. Nearly all
weights never move, by design. The float inputs and the normalisation and position buffers are ordinary.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

FORMAT = "bf16-true"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class LoRA(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


class Model(L.LightningModule):
    def __init__(self, mean, std):
        super().__init__()
        angles = torch.arange(8)[:, None] * 100 ** -(torch.arange(32) / 32)
        self.register_buffer("position", torch.cat([angles.sin(), angles.cos()], 1))
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)
        self.patch, self.norm = LoRA(nn.Linear(12, 64)), nn.LayerNorm(64).requires_grad_(False)
        self.mlp = nn.Sequential(LoRA(nn.Linear(64, 128)), nn.GELU(), LoRA(nn.Linear(128, 64)))
        self.head = LoRA(nn.Linear(64, 4))

    def forward(self, x):
        h = self.patch((x - self.mean) / self.std) + self.position
        return self.head((h + self.mlp(self.norm(h))).mean(1))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]).float(), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    y = torch.randint(4, (6144,))
    x = 0.45 + 0.2 * (0.2 * torch.randn(4, 1, 12)[y] + torch.randn(6144, 8, 12))
    return Model(x.mean((0, 1)), x.std((0, 1))), *loaders((x, y), 512, 32, seed)
