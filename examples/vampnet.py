"""A VAMPnet learns the slow states of a molecule. TF32 suits its network, and ruins its score.

python vampnet.py DATA                       warns, and turns TF32 off
python vampnet.py DATA --marked              is silent
python vampnet.py DATA --on-divergence pin   finds the score, and keeps it in FP32
"""

import argparse

import ala2
import lightning as L
import torch
from common import QUIET, hardware, summarize
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_precision_guard import PrecisionGuard, Report, strict_fp32


def vamp_score(now: Tensor, later: Tensor, epsilon: float = 1e-6) -> Tensor:
    """The VAMP-2 score of state memberships at two times. It lies between 1 and the number of states."""

    def whitener(covariance: Tensor) -> Tensor:
        # Memberships sum to 1, so one eigenvalue is 0. Whatever rounding puts there is magnified a thousandfold.
        values, vectors = torch.linalg.eigh(covariance)
        return (vectors * (values.abs() + epsilon).rsqrt()) @ vectors.T

    now, later, n = now - now.mean(0), later - later.mean(0), len(now) - 1
    koopman = whitener(now.T @ now / n) @ (now.T @ later / n) @ whitener(later.T @ later / n)
    return 1 + koopman.square().sum()


# The whole fix. In your own code, write @strict_fp32 above the function.
marked_vamp_score = strict_fp32(vamp_score)


class VAMPnet(L.LightningModule):
    """A batch is a pair of tensors of shape (frames, features): the same frames now, and one lag later."""

    def __init__(
        self, features: int = ala2.FEATURES, states: int = 6, width: int = 20, lr: float = 5e-3, marked: bool = False
    ) -> None:
        super().__init__()
        self.lr, self.marked = lr, marked
        layers: list[nn.Module] = []
        for inputs in (features, width, width, width, width):
            layers += [nn.Linear(inputs, width), nn.ELU()]
        self.network = nn.Sequential(*layers, nn.Linear(width, states), nn.Softmax(dim=1))

    def score(self, now: Tensor, later: Tensor) -> Tensor:
        score = marked_vamp_score if self.marked else vamp_score
        return score(self.network(now), self.network(later))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return -self.score(*batch)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("val_score", self.score(*batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)


class LaggedFrames(L.LightningDataModule):
    def __init__(self, folder: str, lag: int = 1, batch_size: int = 2000) -> None:
        super().__init__()
        features = ala2.featurize(ala2.load(folder, "coordinates"))
        features = (features - features.mean(0)) / features.std(0)
        self.train, self.held_out = ala2.loaders(features[:-lag], features[lag:], batch_size=batch_size)

    def train_dataloader(self) -> DataLoader:
        return self.train

    def val_dataloader(self) -> DataLoader:
        return self.held_out


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the folder that holds ala2_coordinates.npy")
    parser.add_argument("--marked", action="store_true", help="compute the score in strict FP32")
    parser.add_argument("--policy", default="auto", choices=["auto", "tf32", "fp32"])
    parser.add_argument("--on-divergence", default="auto", choices=["auto", "warn", "raise", "fallback", "pin"])
    parser.add_argument("--devices", type=int, default=1, help="number of DDP processes")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main(argv: list[str] | None = None) -> Report:
    args = arguments(__doc__).parse_args(argv)
    L.seed_everything(args.seed)
    accelerator, emulate = hardware(args.devices)

    guard = PrecisionGuard(args.policy, on_divergence=args.on_divergence, emulate=emulate)
    trainer = L.Trainer(
        callbacks=[guard],
        accelerator=accelerator,
        devices=args.devices,
        max_steps=args.steps,
        check_val_every_n_epoch=10,
        **QUIET,
    )
    trainer.fit(VAMPnet(marked=args.marked), datamodule=LaggedFrames(args.data))
    if trainer.is_global_zero:
        summarize(guard.report)
        if "val_score" in trainer.callback_metrics:
            print(f"Score on held-out frames: {trainer.callback_metrics['val_score']:.3f}.")
    return guard.report


if __name__ == "__main__":
    main()
