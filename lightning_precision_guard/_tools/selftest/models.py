"""Small networks that no rounding harms. Their sizes are multiples of 8, as tensor cores prefer."""

import random
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn

BATCH = 8
LENGTH = 16
WIDTH = 64


def sequences() -> Tensor:
    """Draw a batch. Every network here takes and returns this shape."""
    return torch.randn(BATCH, LENGTH, WIDTH)


class Convolution(nn.Module):
    """A network that applies two-dimensional layers to a sequence, as to a square image."""

    def __init__(self, *more: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False), *more)

    def forward(self, x: Tensor) -> Tensor:
        image = x.mT.contiguous().unflatten(2, (4, -1))
        features: Tensor = self.layers(image)
        return features.flatten(2).mT


class Recurrent(nn.Module):
    """A GRU, since an LSTM has no bfloat16 kernel on some CPUs."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.gru = nn.GRU(WIDTH, WIDTH, num_layers=2, dropout=dropout)

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.gru(x)[0]
        return outputs


class Regression(LightningModule):
    """A module that trains a network to remove noise from its input."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: Tensor) -> Tensor:
        # A draw from every stream, so that a replay has to restore each one.
        gain = 1 + (random.random() + np.random.rand() + torch.rand(()).item()) / 10
        inputs = gain * batch + torch.randn_like(batch) / 10
        return F.mse_loss(self.network(inputs).float(), batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


class Perceptron(LightningModule):
    """A stack of square linear layers, whose time goes to matmuls."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.network = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.GELU())))

    def training_step(self, batch: Tensor) -> Tensor:
        error: Tensor = self.network(batch) - batch
        return error.square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "convolution": lambda: Convolution(nn.BatchNorm2d(WIDTH), nn.GELU(), nn.Conv2d(WIDTH, WIDTH, 1)),
    "attention": lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.1, activation="gelu", batch_first=True),
    "RNN": lambda: Recurrent(dropout=0.25),
    "dropout": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(), nn.Linear(WIDTH, WIDTH)),
}
