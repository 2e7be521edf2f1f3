"""The demo's model: a network that TF32 suits, and one function that it does not.

A roadside sensor reports a vehicle's range to six beacons. The network turns those into a position near the sensor,
which is then compared with a survey in map coordinates. TF32 keeps three or four digits, and the map's origin is
kilometres away. The network learns to make up for the rounding, so the loss looks fine and the model is wrong.
"""

import math

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from ... import strict_fp32

_BEACONS = 6
_RADIUS = 10.0
_SURVEY_NOISE = 0.08
_HEADING = 0.6
_EAST = 3120.7
_NORTH = 1845.4


def to_map(points: Tensor, pose: Tensor) -> Tensor:
    return (F.pad(points, (0, pose.shape[1] - 2), value=1.0) @ pose.T)[:, :2]


@strict_fp32
def to_map_marked(points: Tensor, pose: Tensor) -> Tensor:
    return to_map(points, pose)


def sensor_pose(padding: int = 0) -> Tensor:
    """Build the 2 x 3 affine transform from sensor to map, or pad it with zeros to a square of side ``padding``."""
    cos, sin = math.cos(_HEADING), math.sin(_HEADING)
    pose = torch.tensor([[cos, -sin, _EAST], [sin, cos, _NORTH]])
    return F.pad(pose, (0, padding - 3, 0, padding - 2)) if padding else pose


@strict_fp32
def sightings(count: int) -> tuple[Tensor, Tensor]:
    """Draw random vehicles, and return their scaled ranges to the beacons and their surveyed positions in metres."""
    points = _RADIUS * (2 * torch.rand(count, 2) - 1)
    angles = torch.arange(_BEACONS) * (2 * math.pi / _BEACONS)
    beacons = 3 * _RADIUS * torch.stack([angles.cos(), angles.sin()], dim=1)
    ranges = (points[:, None] - beacons).norm(dim=-1)
    return ranges / _RADIUS - 3, to_map(points, sensor_pose()) + _SURVEY_NOISE * torch.randn(count, 2)


class Locator(LightningModule):
    """A network that turns ranges to beacons into a position on the map."""

    pose: Tensor

    def __init__(self, marked: bool = False, padding: int = 0) -> None:
        super().__init__()
        self.marked = marked
        self.network = nn.Sequential(nn.Linear(_BEACONS, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2))
        self.register_buffer("pose", sensor_pose(padding))

    def forward(self, ranges: Tensor) -> Tensor:
        transform = to_map_marked if self.marked else to_map
        return transform(_RADIUS * self.network(ranges), self.pose)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        ranges, surveyed = batch
        loss = F.mse_loss(self(ranges), surveyed)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.Adam(self.parameters(), 3e-3)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}
