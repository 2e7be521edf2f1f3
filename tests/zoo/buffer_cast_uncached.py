"""As buffer_cast.py, but the angles are computed at each call. The integer positions take the type of
a buffer that Lightning has cast to bf16, so neighbours merge.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/nkalyanv99/UNI-D2/pull/6"
FORMAT = "bf16-true"
CULPRIT = "rotary"
FIX = {"format": "bf16-mixed"}
SHOWS_IN = "loss"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", 10000 ** -(torch.arange(8) / 8))

    def forward(self, x, positions):
        angles = positions[..., None].to(self.rates.dtype) * self.rates
        cos, sin, (a, b) = angles.cos(), angles.sin(), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(12, 16), nn.Linear(16, 48), nn.Linear(16, 12)
        self.rotary = Rotary()

    def loss(self, tokens, positions):
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, -1)
        mixed = F.scaled_dot_product_attention(self.rotary(q, positions), self.rotary(k, positions), v, is_causal=True)
        logits = self.head(mixed)[:, 1:].flatten(0, 1).float()
        return F.cross_entropy(logits, tokens[:, :-1].flatten(), label_smoothing=0.05)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-2)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    tokens, positions = torch.randint(12, (2176, 12)), torch.randint(1012, (2176, 1)) + torch.arange(12)
    return Model(), *loaders((tokens, positions), 128, 16, seed)
