"""A pruned copy of a teacher is distilled from it.

The CPU's autocast leaves log_softmax in bf16, so the small KL divergence is logged with an error as large as itself,
and often below zero. The student ends nearly as well as in FP32.
"""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader

from tests.zoo.digits import digits
from tests.zoo.parts import mlp

SOURCE = None
FORMAT = "bf16-mixed"
CULPRIT = "loss"
FAULT_LINE = "log_softmax"
SHOWS_IN = "validation"
HARMLESS_ON_CUDA = "CUDA's autocast runs log_softmax in float32"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False
# The pin leaves the hidden layers in bf16. The student then scores 8% worse in FP32, and 15% worse as trained.
MARGIN = 1.25
STEPS = 264
VALIDATE_EVERY = 24


class Model(L.LightningModule):
    def __init__(self, teacher):
        super().__init__()
        self.teacher, self.student = copy.deepcopy(teacher).requires_grad_(False), copy.deepcopy(teacher)
        prune.l1_unstructured(self.student[0], "weight", 0.3)

    def loss(self, x):
        student, teacher = (self.student(x) / 4).log_softmax(1), (self.teacher(x) / 4).softmax(1)
        return 16 * F.kl_div(student, teacher, reduction="batchmean")

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.student.parameters(), lr=1e-4)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    x, y = digits()
    torch.manual_seed(9)
    teacher = mlp(64, 128, 10, act=nn.ReLU)
    optimizer = torch.optim.Adam(teacher.parameters(), lr=1e-2)
    for _ in range(200):
        F.cross_entropy(teacher(x[:1500]), y[:1500]).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.manual_seed(seed)
    return Model(teacher), DataLoader(x[:1500], 64, shuffle=True), DataLoader(x[1500:], 64)
