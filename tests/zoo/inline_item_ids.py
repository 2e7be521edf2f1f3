"""The forward picks the latest item of each visit by multiplying the ids with a one-hot mask.

bf16 holds whole numbers only up to 256, so most visits look up the pretrained vector of some other item.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = None
FORMAT = "bf16-mixed"
CULPRIT = "forward"
FAULT_LINE = "torch.bmm(is_last"
SHOWS_IN = "loss"
VAL_METRIC = "val_acc"
HIGHER_IS_BETTER = True


class Model(L.LightningModule):
    def __init__(self, vectors):
        super().__init__()
        self.items = nn.Embedding.from_pretrained(vectors)
        self.history, self.query = nn.Linear(16, 48), nn.Linear(16, 48)
        self.mlp = nn.Sequential(nn.Linear(96, 64), nn.GELU())
        self.head = nn.Linear(64, 6)

    def forward(self, ids, length):
        slots = torch.arange(ids.shape[1], device=ids.device)
        valid = (slots < length[:, None]).unsqueeze(-1)
        history = F.gelu(self.history(self.items(ids)))
        history = (history * valid).sum(1) / length[:, None]
        is_last = F.one_hot(length - 1, ids.shape[1]).float()
        latest = torch.bmm(is_last[:, None], ids[..., None].float()).flatten().long()
        latest = latest.clamp(max=self.items.num_embeddings - 1)
        query = F.gelu(self.query(self.items(latest)))
        hidden = self.mlp(torch.cat([history, query], 1))
        hidden = F.dropout(hidden, 0.05, self.training)
        return self.head(hidden)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(*batch[:2]), batch[2])

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", (self(*batch[:2]).argmax(1) == batch[2]).float().mean())

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=1e-2)
        return [opt], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(opt, 0.99), "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    vectors, ids, length = torch.randn(3000, 16), torch.randint(3000, (6144, 8)), torch.randint(3, 9, (6144,))
    next_category = (vectors[ids[torch.arange(6144), length - 1]] @ torch.randn(16, 6)).argmax(1)
    return Model(vectors), *loaders((ids, length, next_category), 512, 64, seed)
