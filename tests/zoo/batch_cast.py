"""Two peak masses are encoded by sines, and the model must name the residue between them. Lightning
casts the batch and the encoder's wavelengths to bf16, whose spacing there is several mass units.
"""

import math

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/wfondrie/depthcharge/pull/82"
FORMAT = "bf16-true"
CULPRIT = "convert_input"
FIX = {"format": "bf16-mixed"}
SHOWS_IN = "loss"
VAL_METRIC = "val_accuracy"
HIGHER_IS_BETTER = True


class MassEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.logspace(0, 3, 16) / (2 * math.pi))

    def forward(self, mass):
        phase = mass[..., None] / self.scale
        return torch.stack([phase.sin(), phase.cos()], -1)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = MassEncoder()
        self.head = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 6))

    def forward(self, masses):
        first, second = self.encoder(masses).unbind(1)
        return self.head((first[..., :, None] * second[..., None, :]).flatten(1))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    residue, first = torch.randint(6, (4096,)), 300 + 1200 * torch.rand(4096)
    second = first + torch.tensor([113.08, 114.04, 115.03, 128.06, 129.04, 131.04])[residue]
    return Model(), *loaders((torch.stack([first, second], 1), residue), 512, 64, seed)
