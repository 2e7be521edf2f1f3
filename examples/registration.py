"""A network learns to align MRI volumes, with MONAI's local normalised cross-correlation as its loss.

The loss lies in [-1, 0]. It takes a variance as the difference of two convolutions, and PyTorch runs those in TF32
by default. Needs monai and nibabel: pip install ".[examples]"

python registration.py                       warns of a huge negative loss, and turns TF32 off
python registration.py --marked              keeps the loss in [-1, 0]
python registration.py --on-divergence pin   finds the loss, and keeps it in FP32
"""

import argparse
from pathlib import Path
from statistics import fmean

import lightning as L
import nibabel
import torch
import torch.nn.functional as F
from common import QUIET, hardware, summarize
from monai.losses import LocalNormalizedCrossCorrelationLoss
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_precision_guard import PrecisionGuard, Report

PAIRS = 4


def warp(volume: Tensor, displacement: Tensor) -> Tensor:
    """Resample a volume along a coarse field of displacements, in units of half the volume's size."""
    axes = [torch.linspace(-1, 1, size, device=volume.device) for size in volume.shape[2:]]
    identity = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], dim=-1)
    field = F.interpolate(displacement, volume.shape[2:], mode="trilinear", align_corners=True).movedim(1, -1)
    return F.grid_sample(volume, identity + field, padding_mode="reflection", align_corners=True)


def pairs() -> DataLoader:
    """The scan that ships with nibabel, in the scanner's own intensities, beside smooth random deformations of it."""
    scan = nibabel.load(Path(nibabel.__file__).parent / "tests" / "data" / "anatomical.nii")
    fixed = torch.from_numpy(scan.get_fdata(dtype="float32"))[None, None]
    moved = [warp(fixed, 0.05 * torch.randn(1, 3, 2, 2, 2)) for _ in range(PAIRS)]
    return DataLoader([(moving[0], fixed[0]) for moving in moved], shuffle=True)


class Registration(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.InstanceNorm3d(2),
            nn.Conv3d(2, 8, 3, stride=2, padding=1),
            nn.GELU(),
            nn.Conv3d(8, 16, 3, stride=2, padding=1),
            nn.GELU(),
            nn.Conv3d(16, 3, 3, padding=1),
        )
        self.similarity = LocalNormalizedCrossCorrelationLoss(spatial_dims=3)
        self.losses: list[float] = []

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        moving, fixed = batch
        displacement = 0.1 * self.network(torch.cat([moving, fixed], dim=1))
        loss = self.similarity(warp(moving, displacement), fixed)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-2)


def main(argv: list[str] | None = None) -> tuple[Report, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--marked", action="store_true", help="compute the loss in strict FP32")
    parser.add_argument("--policy", default="auto", choices=["auto", "tf32", "fp32"])
    parser.add_argument("--on-divergence", default="auto", choices=["auto", "warn", "raise", "fallback", "pin"])
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    L.seed_everything(args.seed)
    accelerator, emulate = hardware()

    guard = PrecisionGuard(
        args.policy,
        strict_modules=["similarity"] if args.marked else [],  # The whole fix, with no edit to MONAI.
        on_divergence=args.on_divergence,
        emulate=emulate,
    )
    model = Registration()
    trainer = L.Trainer(callbacks=[guard], accelerator=accelerator, devices=1, max_steps=args.steps, **QUIET)
    trainer.fit(model, pairs())
    summarize(guard.report)
    losses = model.losses
    print(f"Loss: {fmean(losses[:PAIRS]):.3g} in the first epoch, {fmean(losses[-PAIRS:]):.3g} in the last.")
    print(f"Over all steps it lay in [{min(losses):.3g}, {max(losses):.3g}].")
    return guard.report, losses


if __name__ == "__main__":
    main()
