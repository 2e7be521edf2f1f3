"""A few long vectors are multiplied into a Gram matrix whose largest directions they are orthogonal to, so
the sums nearly cancel. The score is the relative distance from float64.
"""

import lightning as L
import torch
from torch.utils.data import DataLoader

SOURCE = "https://github.com/pytorch/pytorch/issues/67185"
FORMAT = "tf32"
CULPRIT = "project"
FIX = {"strict_functions": "tests.zoo.cancelling_product.project"}
SHOWS_IN = "output"
VAL_METRIC = "relative_error"
HIGHER_IS_BETTER = False
STAGE = "predict"
STEPS = 0
TOP = 182.0  # gives the reported error of 74%. From 300 on it is over 200%


def project(vectors, gram):
    return vectors.T @ gram


class Model(L.LightningModule):
    def predict_step(self, batch, batch_idx):
        return *batch, project(*batch)


def score(outputs):
    vectors, gram, got = outputs[0]
    exact = project(vectors.double(), gram.double())
    return (got - exact).norm() / exact.norm()


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(1200, 40, dtype=torch.float64)).Q
    factor = basis * torch.tensor([TOP] * 8 + [1.0] * 32)
    vectors = basis[:, 8:] @ torch.randn(32, 5, dtype=torch.float64)
    loader = DataLoader([(vectors.float(), (factor @ factor.T).float())], None)
    return Model(), loader, loader
