"""Healthy: LSTM language model.

It uses LSTMCell because the fused CPU LSTM hides its matmuls from a dispatch mode.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(32, 16), nn.LSTMCell(16, 32), nn.Linear(32, 32)

    def loss(self, tokens):
        state, hidden = None, []
        for x in self.embed(tokens[:, :-1]).unbind(1):
            state = self.cell(x, state)
            hidden.append(state[0])
        return F.cross_entropy(self.head(torch.stack(hidden, 1)).flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=1e-2)
        decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
        return [opt], [{"scheduler": decay, "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    table = (3 * torch.randn(32, 32)).softmax(-1)
    tokens = [torch.randint(32, (2304,))]
    for _ in range(8):
        tokens.append(torch.multinomial(table[tokens[-1]], 1)[:, 0])
    return Model(), *loaders((torch.stack(tokens, 1),), 256, 16, seed)
