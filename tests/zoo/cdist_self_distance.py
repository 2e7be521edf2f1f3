"""All pairwise distances within one set of features. The hidden matmul leaves each point far from itself,
while the matrix as a whole barely moves.
"""

import lightning as L
import torch
from torch.utils.data import DataLoader

SOURCE = "https://github.com/pytorch/pytorch/issues/57690"
FORMAT = "tf32"
CULPRIT = "pairwise"
SHOWS_IN = "output"
VAL_METRIC = "self_distance"
HIGHER_IS_BETTER = False
STAGE = "predict"
STEPS = 0


def pairwise(features):
    return torch.cdist(features, features)


class Model(L.LightningModule):
    def predict_step(self, batch, batch_idx):
        return pairwise(batch)


def score(outputs):
    return torch.cat(outputs).diagonal(dim1=-2, dim2=-1).max()


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    loader = DataLoader(torch.randn(4, 256, 64).relu() * 2, batch_size=2)
    return Model(), loader, loader
