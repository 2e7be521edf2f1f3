"""A Shampoo variant whitens each Kronecker factor by the other's eigenvalues, which it estimates by
matmuls in a stale basis. With ill-conditioned factors the small ones are TF32's noise, or negative.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

SOURCE = "https://github.com/NVIDIA-NeMo/Emerging-Optimizers/pull/218"
FORMAT = "tf32"
CULPRIT = "step"
FIX = {"strict_stages": "optimizer"}
SHOWS_IN = "weights"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class Whitened(torch.optim.Optimizer):
    def step(self, closure):
        loss = closure()
        for p in self.param_groups[0]["params"]:
            self.update(p.data, p.grad, self.state[p], self.param_groups[0]["lr"])
        return loss

    def update(self, w, g, state, lr):
        if not state:
            state.update(m=0 * g, factor=[1e-2 * torch.eye(n) for n in g.shape], basis=[torch.eye(n) for n in g.shape])
        factor, basis = state["factor"], state["basis"]
        values = [(q.T @ f @ q).diagonal().clamp(min=1e-12) for f, q in zip(factor, basis, strict=True)]
        for side, view in enumerate((g, g.T)):
            white = view @ basis[1 - side] * values[1 - side].rsqrt()
            factor[side].lerp_(white @ white.T / view.shape[1], 0.05)
        inner = basis[0].T @ state["m"].lerp_(g, 0.1) @ basis[1] * torch.outer(*values).rsqrt()
        w -= lr * basis[0] @ inner @ basis[1].T
        order = [v.argsort(descending=True) for v in values]
        state["basis"] = [torch.linalg.qr(f @ q[:, o]).Q for f, q, o in zip(factor, basis, order, strict=True)]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return Whitened(self.parameters(), {"lr": 0.1})


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    causes = torch.randn(4096, 16)
    x = causes * torch.logspace(0, -2.5, 16) @ torch.linalg.qr(torch.randn(16, 16)).Q
    y = (causes @ torch.randn(16, 4) / 4).tanh() + 0.05 * torch.randn(4096, 4)
    return Model(), *loaders((x, y), 512, 64, seed)
