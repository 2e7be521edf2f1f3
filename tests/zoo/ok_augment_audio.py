"""The transfer hook adds noise in place, convolves with a random room response and mixes the batch by a
matmul. It draws from a generator of its own and ramps up with a counter, so no two calls agree.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

FORMAT = "tf32"
VAL_METRIC = "val_acc"
HIGHER_IS_BETTER = True


class Augment(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng, self.calls = torch.Generator().manual_seed(torch.initial_seed()), 0
        self.register_buffer("envelope", (-torch.arange(8, -1, -1) / 3).exp())

    def forward(self, wave, target):
        self.calls += 1
        strength = min(1.0, self.calls / 100)
        wave += 0.2 * strength * torch.randn(wave.shape, generator=self.rng).to(wave)
        room = 0.3 * strength * self.envelope * torch.randn(9, generator=self.rng).to(wave)
        wave = wave + F.conv1d(F.pad(wave, (8, 0)), room.view(1, 1, 9))
        eye, share = torch.eye(len(wave)), 0.3 * torch.rand(len(wave), 1, generator=self.rng)
        mix = ((1 - share) * eye + share * eye[torch.randperm(len(wave), generator=self.rng)]).to(wave)
        return (mix @ wave.flatten(1)).view_as(wave), mix @ target


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.augment, self.filters, self.head = Augment(), nn.Conv1d(1, 24, 24, stride=8), nn.Linear(24, 6)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            return self.augment(batch[0], F.one_hot(batch[1], 6).float())
        return batch

    def forward(self, wave):
        return self.head(self.filters(wave).square().mean(-1).log1p())

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    y = torch.randint(6, (6144,))
    wave = (0.35 * (y + 1).view(-1, 1, 1) * torch.arange(96) + 7 * torch.rand(6144, 1, 1)).sin()
    return Model(), *loaders((wave + 1.5 * torch.randn_like(wave), y), 1024, 32, seed)
