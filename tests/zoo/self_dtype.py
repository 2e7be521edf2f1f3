"""An integer timestep is cast to the module's own dtype before it is embedded, so in bf16 neighbouring steps merge.

``LightningModule.dtype`` is a stored attribute, which does not follow upcast weights.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/modelscope/DiffSynth-Studio/issues/562"
FORMAT = "bf16-true"
CULPRIT = "embed"
FAULT_LINE = "timestep.to(self.dtype)"
SHOWS_IN = "loss"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 1))

    def embed(self, timestep):
        return sinusoids(timestep.to(self.dtype).float()).to(self.net[0].weight.dtype)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(self.embed(batch[0])).float(), batch[1].float())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def sinusoids(time):
    phase = time * torch.logspace(0, -3, 8, dtype=torch.float32, device=time.device)
    return torch.cat([phase.sin(), phase.cos()], -1)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    timestep = torch.randint(1000, (4096, 1))
    target = sinusoids(timestep.float()) @ torch.randn(16, 1) / 3 + 0.05 * torch.randn(4096, 1)
    return Model(), *loaders((timestep, target), 512, 64, seed)
