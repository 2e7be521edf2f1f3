"""Healthy: rl_logprob with the bug fixed.

The loss is zero by construction and actions are sampled inside the step.
"""

import lightning as L
import torch
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders, mlp, upcast

VAL_METRIC = "val_reward"
HIGHER_IS_BETTER = True


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.policy = mlp(8, 32, 16)

    def loss(self, states, wanted, uniform):
        log_p = upcast(self.policy(states)).log_softmax(-1)
        actions = (log_p.exp().cumsum(-1) < uniform[..., None]).sum(-1).clamp_max(15)
        new = log_p.gather(-1, actions[..., None]).sum((1, 2))
        reward = (actions == wanted).to(new.dtype).mean(1)
        advantage = (reward - reward.mean()) / (reward.std() + 1e-6)
        return -((new - new.detach()).exp() * advantage).mean()

    def validation_step(self, batch, batch_idx):
        states, wanted, _ = batch
        self.log("val_reward", upcast(self.policy(states)).softmax(-1).gather(-1, wanted[..., None]).mean())

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=1e-2)
        decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
        return [opt], [{"scheduler": decay, "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    states = torch.randn(4864, 64, 8)
    wanted = (states @ torch.randn(8, 16)).argmax(-1)
    return Model(), *loaders((states, wanted, torch.rand(4864, 64)), 64, 16, seed)
