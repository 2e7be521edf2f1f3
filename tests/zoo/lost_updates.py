"""A draft model is trained wholly in bf16 against a frozen output head. Adam's steps are under half
the spacing of bf16 at 1.0, so the gains of the norm layers never leave their starting value.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/vllm-project/speculators/pull/765"
FORMAT = "bf16-true"
CULPRIT = "optimizer"
FIX = {"format": "bf16-mixed"}
SHOWS_IN = "weights"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class Model(L.LightningModule):
    def __init__(self, head):
        super().__init__()
        self.pre, self.post = nn.RMSNorm(32), nn.RMSNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 32))
        self.head = head.requires_grad_(False)

    def loss(self, hidden, token):
        logits = self.head(self.post(hidden + self.mlp(self.pre(hidden))))
        return F.cross_entropy(logits.float(), token)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1.5e-3)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    hidden, head = torch.randn(8192, 32), nn.Linear(32, 16, bias=False)
    token = (hidden @ torch.randn(32, 16)).argmax(1)
    return Model(head), *loaders((hidden, token), 512, 64, seed)
