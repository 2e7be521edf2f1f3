"""Prediction samples 24 tokens after a prompt, from the top four. Where bf16 flips one draw the rest of that
text goes another way, and is as likely under the language that the model learnt.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

FORMAT = "bf16-mixed"
VAL_METRIC = "sample_nll"
HIGHER_IS_BETTER = False
STAGE = "predict"


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(24, 16)
        self.net = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 24))

    def forward(self, context):
        return self.net(self.embed(context).flatten(-2))

    def training_step(self, batch, batch_idx):
        logits = self(batch[0][:, :-1].unfold(1, 2, 1))
        return F.cross_entropy(logits.flatten(0, 1), batch[0][:, 2:].flatten())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def predict_step(self, batch, batch_idx):
        text = batch[0][:, :2]
        for _ in range(24):
            logits, ids = self(text[:, -2:]).topk(4)
            choice = torch.multinomial((logits.float() / 0.8).softmax(-1), 1)
            text = torch.cat([text, ids.gather(1, choice)], 1)
        return text

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


def _language():
    return (2 * torch.randn(24, 24, generator=torch.Generator().manual_seed(0))).softmax(1)


def score(predictions):
    text = torch.cat(predictions)
    return -_language()[text[:, 1:-1], text[:, 2:]].log().mean()


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    language, text = _language(), torch.randint(24, (6144, 1))
    for _ in range(15):
        text = torch.cat([text, torch.multinomial(language[text[:, -1]], 1)], 1)
    return Model(), *loaders((text,), 512, 32, seed, val_batch_size=128)
