"""Small networks that no rounding harms. Their sizes are multiples of 8, as tensor cores prefer."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

BATCH, LENGTH, WIDTH = 8, 16, 64


def sequences() -> Tensor:
    """Draw a batch. Every network here takes and returns this shape."""
    return torch.randn(BATCH, LENGTH, WIDTH)


class Convolution(nn.Module):
    """Applies two-dimensional layers to a sequence, as to a square image."""

    def __init__(self, *more: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False), *more)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.mT.contiguous().unflatten(2, (4, -1))).flatten(2).mT


class Recurrent(nn.Module):
    """A GRU, since an LSTM has no bfloat16 kernel on some CPUs."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.gru = nn.GRU(WIDTH, WIDTH, num_layers=2, dropout=dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.gru(x)[0]


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "convolution": lambda: Convolution(nn.BatchNorm2d(WIDTH), nn.GELU(), nn.Conv2d(WIDTH, WIDTH, 1)),
    "attention": lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.1, activation="gelu", batch_first=True),
    "RNN": lambda: Recurrent(dropout=0.25),
    "dropout": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(), nn.Linear(WIDTH, WIDTH)),
}
