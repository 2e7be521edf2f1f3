"""Rotary angles come from a matmul, which merges neighbouring positions.

The model must recall the previous token. To stay small it sees 24-token windows placed anywhere in a 2048-token
context.
"""

import math

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/huggingface/transformers/pull/29285"
FORMAT = "bf16-mixed"
CULPRIT = "rotary_angles"
SHOWS_IN = "loss"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


def rotary_angles(positions, inv_freq):
    return positions[..., None] @ inv_freq[None]


def _rotate(x, angles):
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(16, 32), nn.Linear(32, 96), nn.Linear(32, 16)
        self.register_buffer("inv_freq", 10000 ** -(torch.arange(16) / 16))

    def loss(self, tokens, positions):
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, -1)
        angles = rotary_angles(positions, self.inv_freq)
        scores = _rotate(q, angles) @ _rotate(k, angles).mT / math.sqrt(32)
        future = torch.ones(24, 24, dtype=torch.bool, device=tokens.device).triu(1)
        logits = self.head(scores.masked_fill(future, -math.inf).softmax(-1) @ v)
        return F.cross_entropy(logits[:, 1:].flatten(0, 1), tokens[:, :-1].flatten(), label_smoothing=0.05)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=2e-2)
        decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
        return [opt], [{"scheduler": decay, "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    tokens = torch.randint(16, (2304, 24))
    positions = (torch.randint(2048 - 24, (2304, 1)) + torch.arange(24)).float()
    return Model(), *loaders((tokens, positions), 256, 16, seed)
