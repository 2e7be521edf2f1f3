"""A camera's mounting pose is learnt together with a network for its lens distortion.

Landmarks some 300 m from the map's origin go through the trainable pose in one matmul, where TF32 moves them by
centimetres.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = None
FORMAT = "tf32"
CULPRIT = "training_step"
FAULT_LINE = "bij,bnj->bni"
SHOWS_IN = "loss"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


def rotation(vector):
    return torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3).to(vector), vector.expand(3, 3)))


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.tilt, self.shift = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.zeros(3))
        self.lens = nn.Sequential(nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 2))

    def training_step(self, batch, batch_idx):
        landmarks, world_to_car, pixels = batch
        mount = torch.cat([rotation(self.tilt), self.shift[:, None]], 1)
        world_to_camera = (mount[None, :, :, None] * world_to_car[:, None]).sum(2)
        homogeneous = F.pad(landmarks, (0, 1), value=1.0)
        in_camera = torch.einsum("bij,bnj->bni", world_to_camera, homogeneous)
        ideal = in_camera[..., :2] / in_camera[..., 2:].clamp(min=0.5)
        distorted = ideal + 0.1 * self.lens(ideal)
        reprojection = F.smooth_l1_loss(500 * distorted, pixels)
        prior = self.tilt.square().sum() + self.shift.square().sum()
        return reprojection + 0.1 * prior

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=5e-3)
        return [opt], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(opt, 0.99), "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    ideal, depth = torch.rand(2048, 8, 2) - 0.5, 4 + 12 * torch.rand(2048, 8, 1)
    pixels = 500 * ideal * (1 - 0.15 * ideal.square().sum(-1, keepdim=True)) + torch.randn(2048, 8, 2)
    in_car = (F.pad(ideal, (0, 1), value=1.0) * depth - 0.1 * torch.randn(3)) @ rotation(0.04 * torch.randn(3))
    turn, place = torch.linalg.qr(torch.randn(2048, 3, 3)).Q, 200 * torch.randn(2048, 1, 3)
    world_to_car = torch.eye(4).repeat(2048, 1, 1)
    world_to_car[:, :3] = torch.cat([turn, -turn @ place.mT], 2)
    return Model(), *loaders((in_car @ turn + place, world_to_car, pixels), 256, 16, seed)
