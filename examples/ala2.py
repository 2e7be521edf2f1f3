"""Molecular dynamics of alanine dipeptide: five backbone atoms, frames 10 ps apart.

The data is in examples/data of https://github.com/coarse-graining/cgnet (Wang et al., ACS Central Science, 2019).
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.data import DataLoader, Dataset

FEATURES = 14


def load(folder: str | Path, what: str) -> Tensor:
    """The "coordinates" or the "forces", of shape (frames, 5, 3)."""
    return torch.from_numpy(np.load(Path(folder) / f"ala2_{what}.npy"))


def featurize(positions: Tensor) -> Tensor:
    """Ten pair distances, and the cosine and sine of both dihedrals. None changes when the molecule drifts or turns."""
    first, second = torch.triu_indices(5, 5, offset=1, device=positions.device)
    distances = (positions[:, first] - positions[:, second]).norm(dim=-1)
    bonds = positions.diff(dim=1)
    normals = normalize(torch.linalg.cross(bonds[:, :-1], bonds[:, 1:]), dim=-1)
    cosines = (normals[:, :-1] * normals[:, 1:]).sum(-1)
    sines = (torch.linalg.cross(normals[:, :-1], normals[:, 1:]) * normalize(bonds[:, 1:-1], dim=-1)).sum(-1)
    return torch.cat([distances, cosines, sines], dim=1)


class Frames(Dataset):
    """Tensors with a row per frame. A batch is fetched by one index, since frame by frame takes longer than a step."""

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, ...]:
        return tuple(tensor[indices] for tensor in self.tensors)


def loaders(*tensors: Tensor, batch_size: int) -> tuple[DataLoader, DataLoader]:
    """The first four fifths of the trajectory for training, and the rest for validation."""
    split = len(tensors[0]) * 4 // 5
    train, held_out = Frames(*(t[:split] for t in tensors)), Frames(*(t[split:] for t in tensors))
    return (
        DataLoader(train, batch_size, shuffle=True, collate_fn=tuple),
        DataLoader(held_out, len(held_out), collate_fn=tuple),
    )
