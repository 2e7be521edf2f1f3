"""Healthy: double DQN, which is rewarded for naming an image's class.

Rounding flips near ties between actions, which moves the loss and the gradient and does no harm.
"""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.digits import digits
from tests.zoo.parts import mlp

FORMAT = "bf16-mixed"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False
STEPS = 260
VALIDATE_EVERY = 43


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.q = mlp(64, 64, 10, act=nn.ReLU)
        self.target = copy.deepcopy(self.q).requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step % 5 == 0:
            self.target.load_state_dict(self.q.state_dict())

    def loss(self, x, y):
        q, after = self.q(x), x.roll(1, 0)
        action = torch.where(torch.rand(len(x), device=x.device) < 0.5, torch.randint_like(y, 10), q.argmax(1))
        future = self.target(after).gather(1, self.q(after).argmax(1, True))[:, 0].float()
        return F.smooth_l1_loss(q.gather(1, action[:, None])[:, 0].float(), (action == y).float() + 0.95 * future)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.q.parameters(), lr=2e-3)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    x, y = digits()
    torch.manual_seed(seed)
    model = Model()
    train = [(x[rows], y[rows]) for rows in torch.randint(1500, (STEPS, 32))]
    val = [(x[start : start + 64], y[start : start + 64]) for start in (1500, 1564, 1628)]
    return model, DataLoader(train, None), DataLoader(val, None)
