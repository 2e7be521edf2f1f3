"""A student that starts close to its teacher is distilled with a Jensen-Shannon loss.

The student's logits are float32. The frozen teacher is bf16, and so are its tempered log-probabilities, which do not
sum to one.
"""

import math

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/modelscope/ms-swift/pull/10175"
FORMAT = "32-true"
CULPRIT = "divergence"
FAULT_LINE = "x.to(self.teacher.weight.dtype)"
SHOWS_IN = "loss"
VAL_METRIC = "val_jsd"
HIGHER_IS_BETTER = False
LOWERS_ITSELF = True


def divergence(student, teacher, temperature=0.9):
    s, t = (student / temperature).log_softmax(-1), (teacher / temperature).log_softmax(-1)
    middle = torch.logaddexp(s - math.log(2), t - math.log(2))
    return (s.exp() * (s - middle) + t.exp() * (t - middle)).sum(-1).mean() / 2


class Model(L.LightningModule):
    def __init__(self, lowers):
        super().__init__()
        self.teacher, self.student = nn.Linear(16, 64).requires_grad_(False), nn.Linear(16, 64)
        with torch.no_grad():
            self.teacher.weight.copy_((4 * self.teacher.weight).bfloat16())
            self.teacher.bias.copy_(self.teacher.bias.bfloat16())
            self.student.weight.copy_(self.teacher.weight + 0.02 * torch.randn(64, 16))
            self.student.bias.copy_(self.teacher.bias)
        self.teacher.to(torch.bfloat16 if lowers else torch.float32)

    def training_step(self, batch, batch_idx):
        (x,) = batch
        with torch.no_grad():
            wanted = self.teacher(x.to(self.teacher.weight.dtype))
        return divergence(self.student(x).float(), wanted)

    def validation_step(self, batch, batch_idx):
        x = batch[0].double()  # the true divergence of the weights
        logits = (F.linear(x, net.weight.double(), net.bias.double()) for net in (self.student, self.teacher))
        self.log("val_jsd", divergence(*logits).float())

    def configure_optimizers(self):
        return torch.optim.Adam(self.student.parameters(), lr=1e-3)


def build(seed: int = 0, lowers: bool = True) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    return Model(lowers), *loaders((torch.randn(2304, 16),), 256, 32, seed)
