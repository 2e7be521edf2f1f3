"""Contrastive training keeps its queue of negatives in fp16 and scores against it with an explicit .half().
The vectors have unit length and the logits return to float32 before the softmax, so nothing is lost.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

FORMAT = "32-true"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 16))
        queue = F.normalize(torch.randn(256, 16), dim=1)
        self.register_buffer("queue", queue.half())
        self.register_buffer("pointer", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        return F.normalize(self.encoder(x), dim=1)

    def training_step(self, batch, batch_idx):
        query, key = self(batch[0]), self(batch[1]).detach()
        negatives = query.half() @ self.queue.clone().T
        logits = torch.cat([query @ key.T, negatives.float()], 1) / 0.2
        start = int(self.pointer)
        self.queue[start : start + len(key)] = key.to(self.queue.dtype)
        self.pointer.fill_((start + len(key)) % len(self.queue))
        return F.cross_entropy(logits, torch.arange(len(key), device=self.device))

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0]) @ self(batch[1]).T / 0.2
        self.log("val_loss", F.cross_entropy(logits, torch.arange(len(logits), device=self.device)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-3)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    content = torch.randn(4096, 8) @ torch.randn(8, 24) / 3
    views = [content + 0.4 * torch.randn(4096, 24) for _ in range(2)]
    return Model(), *loaders(views, 256, 32, seed)
