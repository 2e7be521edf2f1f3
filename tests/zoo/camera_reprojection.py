"""Pose refinement for a 1920x1080 camera from keypoints with 0.3 px noise.

The projection matmuls add an error of about the same size as the signal that is left near the optimum.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/facebookresearch/pytorch3d/issues/1466"
FORMAT = "tf32"
CULPRIT = "project"
SHOWS_IN = "loss"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


INTRINSICS = [[1400.0, 0.0, 960.0], [0.0, 1400.0, 540.0], [0.0, 0.0, 1.0]]


def project(points, rotation, translation):
    pixels = (points @ rotation.T + translation) @ points.new_tensor(INTRINSICS).T
    return pixels[:, :2] / pixels[:, 2:]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.spin = nn.Parameter(0.005 * torch.randn(3))
        self.translation = nn.Parameter(0.01 * torch.randn(3))

    def loss(self, points, seen):
        eye = torch.eye(3, dtype=points.dtype, device=points.device)
        rotation = eye + torch.linalg.cross(eye, self.spin.expand(3, 3))
        return F.mse_loss(project(points, rotation, self.translation), seen)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=1e-3)
        decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
        return [opt], [{"scheduler": decay, "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    depth = 2 + 6 * torch.rand(2560, 1)
    points = torch.cat([(torch.rand(2560, 2) - 0.5) * torch.tensor([1.3, 0.75]) * depth, depth], 1)
    seen = points[:, :2] / depth * 1400 + torch.tensor([960.0, 540.0]) + 0.3 * torch.randn(2560, 2)
    return Model(), *loaders((points, seen), 512, 128, seed)
