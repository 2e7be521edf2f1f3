"""A small language model opens its own autocast, and its hand-written attention keeps the scores in bf16.

An offset stands in for the large scores of long training.
"""

import math

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/simple-stories/simple_stories_train/issues/47"
FORMAT = "32-true"
CULPRIT = "attend"
FAULT_LINE = "q.float() @ k.float().mT"
SHOWS_IN = "loss"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False
LOWERS_ITSELF = True


def attend(q, k, v):
    scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])  # autocast undoes these casts
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


class Model(L.LightningModule):
    def __init__(self, lowers):
        super().__init__()
        self.lowers = lowers
        self.embed, self.place = nn.Embedding(16, 32), nn.Parameter(torch.randn(16, 32))
        self.qkv, self.head = nn.Linear(32, 96), nn.Linear(32, 16)

    def loss(self, tokens):
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.lowers):
            q, k, v = self.qkv(self.embed(tokens) + self.place).chunk(3, -1)
            q, k = (F.layer_norm(part, (32,)) + 24.0 for part in (q, k))
            logits = self.head(attend(q, k, v))
        return F.cross_entropy(logits[:, 1:].flatten(0, 1).float(), tokens[:, :-1].flatten(), label_smoothing=0.05)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=1e-2)
        return [opt], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(opt, 0.995), "interval": "step"}]


def build(seed: int = 0, lowers: bool = True) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    return Model(lowers), *loaders((torch.randint(16, (2304, 16)),), 256, 16, seed)
