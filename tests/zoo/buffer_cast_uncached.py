"""As buffer_cast.py, but the angles are computed at each call. The integer positions take the type of
a buffer that Lightning has cast to bf16, so neighbours merge.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo import buffer_cast

SOURCE = "https://github.com/nkalyanv99/UNI-D2/pull/6"
FORMAT = "bf16-true"
CULPRIT = "rotary"
FIX = {"format": "bf16-mixed"}
SHOWS_IN = "loss"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", 10000 ** -(torch.arange(8) / 8))

    def forward(self, x, positions):
        angles = positions[..., None].to(self.rates.dtype) * self.rates
        cos, sin, (a, b) = angles.cos(), angles.sin(), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    model, train, validate = buffer_cast.build(seed)
    model.rotary = Rotary()
    return model, train, validate
