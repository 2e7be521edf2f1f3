"""A neural force field: the network gives an energy, and is trained on that energy's gradient.

So each step goes through backward twice. The script shows what the guard finds, then trains again with the shadow
off and compares the weights bit for bit.

python force_field.py DATA
precision-guard compare force_field.py:build --data DATA
"""

import argparse

import ala2
import lightning as L
import torch
import torch.nn.functional as F
from common import QUIET, hardware, summarize
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_precision_guard import PrecisionGuard, Report


class ForceField(L.LightningModule):
    def __init__(self, mean: Tensor, std: Tensor, width: int = 64) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)
        self.energy = nn.Sequential(
            nn.Linear(len(mean), width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1, bias=False)
        )

    def forward(self, positions: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():  # Validation needs this gradient too.
            positions = positions.clone().requires_grad_()
            energy = self.energy((ala2.featurize(positions) - self.mean) / self.std)
            return -torch.autograd.grad(energy.sum(), positions, create_graph=self.training)[0]

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        positions, forces = batch
        return F.mse_loss(self(positions), forces)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        positions, forces = batch
        error = self(positions) - forces
        self.log_dict({"val_force_rmse": error.square().mean().sqrt(), "val_force_mae": error.abs().mean()})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def build(data: str) -> tuple[ForceField, DataLoader, DataLoader]:
    positions, forces = ala2.load(data, "coordinates"), ala2.load(data, "forces")
    features = ala2.featurize(positions)
    return ForceField(features.mean(0), features.std(0)), *ala2.loaders(positions, forces, batch_size=256)


def train(data: str, steps: int, seed: int, shadow: bool) -> tuple[ForceField, Report]:
    L.seed_everything(seed)
    accelerator, emulate = hardware()
    guard = PrecisionGuard("tf32", on_divergence="warn", shadow=shadow, emulate=emulate)
    trainer = L.Trainer(
        callbacks=[guard], accelerator=accelerator, devices=1, max_steps=steps, deterministic=True, **QUIET
    )
    model, *loaders = build(data)
    trainer.fit(model, *loaders)
    return model, guard.report


def main(argv: list[str] | None = None) -> tuple[Report, bool]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the folder that holds ala2_coordinates.npy and ala2_forces.npy")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    watched, report = train(args.data, args.steps, args.seed, shadow=True)
    unwatched, _ = train(args.data, args.steps, args.seed, shadow=False)
    identical = all(map(torch.equal, watched.parameters(), unwatched.parameters()))
    print(report)
    summarize(report)
    print(f"With the shadow off, the weights are {'bit-identical' if identical else 'DIFFERENT'}.")
    return report, identical


if __name__ == "__main__":
    main()
