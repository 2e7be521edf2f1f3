"""A force model is asked for the forces on slightly displaced structures, and the force constants are
their finite differences, taken afterwards. Each prediction is good to 0.1%; their differences are not.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/facebookresearch/fairchem/pull/1283"
FORMAT = "tf32"
CULPRIT = "net"
SHOWS_IN = "prediction"
VAL_METRIC = "stiffness_error"
HIGHER_IS_BETTER = False
STAGE = "predict"
STEPS = 50


def true_force(r):
    decay = (-1.2 * (r - 2.5)).exp()
    return decay * decay - decay


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.register_buffer("centres", torch.linspace(1.5, 5.5, 12))
        self.net = nn.Sequential(nn.Linear(12, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, r):
        return self.net((-2 * (r[..., None] - self.centres) ** 2).exp())[..., 0]

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def _displaced():
    return torch.linspace(2.4, 4.5, 256) + torch.tensor([[0.01], [-0.01]])


def score(predictions):
    (more, less), exact = predictions, true_force(_displaced().double())
    return ((more - less) - (exact[0] - exact[1])).abs().mean() / (exact[0] - exact[1]).abs().mean()


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    r = torch.cat([_displaced().flatten(), 2.2 + 2.8 * torch.rand(4096)])
    model, some = Model(), r[512:1024]  # A pretrained potential, which the run only fine-tunes.
    opt = torch.optim.LBFGS(model.parameters(), max_iter=300, history_size=20, line_search_fn="strong_wolfe")

    def closure():
        opt.zero_grad()
        (loss := 1e4 * F.mse_loss(model(some), true_force(some))).backward()
        return loss

    opt.step(closure)
    return model, *loaders((r, true_force(r) + 0.005 * torch.randn_like(r)), 512, 64, seed, val_batch_size=256)
