"""On-policy clipped policy gradient with a sequence-level ratio.

The rollout takes log-softmax in float32 and the update takes it in the logits' dtype, so the ratio is not 1 at
unchanged weights and clipping drops samples.
"""

import lightning as L
import torch
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders, mlp, upcast

SOURCE = "https://github.com/jingyaogong/minimind/pull/814"
FORMAT = "bf16-mixed"
CULPRIT = "sequence_logprob"
SHOWS_IN = "gradient"
VAL_METRIC = "val_reward"
HIGHER_IS_BETTER = True
HARMLESS_ON_CUDA = "CUDA's autocast runs log_softmax in float32"


def sequence_logprob(logits, actions):
    return logits.log_softmax(-1).gather(-1, actions[..., None]).sum((1, 2))


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.policy = mlp(8, 32, 16)

    def loss(self, states, wanted, uniform):
        logits = self.policy(states)
        rollout = upcast(logits.detach()).log_softmax(-1)
        actions = (rollout.exp().cumsum(-1) < uniform[..., None]).sum(-1).clamp_max(15)
        old = rollout.gather(-1, actions[..., None]).sum((1, 2))
        reward = (actions == wanted).to(old.dtype).mean(1)
        advantage = (reward - reward.mean()) / (reward.std() + 1e-6)
        ratio = (sequence_logprob(logits, actions) - old).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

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
