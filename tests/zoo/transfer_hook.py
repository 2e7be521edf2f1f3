"""Points a kilometre from the map's origin are moved into the sensor's frame on the device, in the batch
transfer hook. The matmul rounds them to half a metre before the step, or its replay, sees them.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/pytorch/pytorch/issues/79270"
FORMAT = "tf32"
CULPRIT = "to_sensor"
FIX = {"strict_functions": "tests.zoo.transfer_hook.to_sensor"}
SHOWS_IN = "loss"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


def to_sensor(points, pose):
    return points @ pose[:, :3].mT + pose[:, 3:]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 48), nn.GELU(), nn.Linear(48, 1))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        points, pose, size = batch
        return to_sensor(points, pose), size

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0].flatten(1)), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    local, place = 0.5 * torch.randn(4096, 4, 3), 1000 * torch.randn(4096, 1, 3)
    turn = torch.linalg.qr(torch.randn(4096, 3, 3)).Q
    pose = torch.cat([turn, -place @ turn.mT], 1)
    size = (local[:, 0] - local[:, 1]).norm(dim=-1, keepdim=True) + 0.05 * torch.randn(4096, 1)
    return Model(), *loaders((local @ turn + place, pose, size), 512, 64, seed)
