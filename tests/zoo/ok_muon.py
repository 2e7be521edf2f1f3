"""Muon orthogonalises each matrix's momentum by five Newton-Schulz steps. The iteration blows up the small
singular directions, rounding included, so updates differ under TF32, and they serve just as well.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

FORMAT = "tf32"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False
STEPS = 200


def orthogonalise(g, steps=5):
    x = g.T if g.shape[0] > g.shape[1] else g
    x = x / (x.norm() + 1e-7)
    for _ in range(steps):
        a = x @ x.T
        x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
    return x.T if g.shape[0] > g.shape[1] else x


class Muon(torch.optim.Optimizer):
    def __init__(self, params, lr, momentum=0.9):
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        for group in self.param_groups:
            for p in group["params"]:
                buffer = self.state[p].setdefault("momentum", torch.zeros_like(p))
                buffer.lerp_(p.grad, 1 - group["momentum"])
                update = p.grad.lerp(buffer, group["momentum"])
                p.sub_(orthogonalise(update) if p.ndim == 2 else update, alpha=group["lr"])
        return loss


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 48), nn.GELU(), nn.Linear(48, 4))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        opt = Muon(self.parameters(), lr=0.04)
        decay = torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.02, STEPS)
        return [opt], [{"scheduler": decay, "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    x = torch.randn(8192, 16)
    y = (x @ torch.randn(16, 6) / 4).tanh() @ torch.randn(6, 4) + 0.3 * torch.randn(8192, 4)
    return Model(), *loaders((x, y), 1024, 32, seed)
