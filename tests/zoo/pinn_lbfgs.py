"""A convection PINN trained full-batch with L-BFGS and a Wolfe line search.

Rounding makes the loss jagged, so the search stalls. Wave speed is 5 to keep the run short. No single op is at fault.
"""

import math

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders, mlp

SOURCE = "https://github.com/miniHuiHui/PINN_FP64/issues/2"
FORMAT = "tf32"
CULPRIT = "net"
SHOWS_IN = "gradient"
VAL_METRIC = "val_rel_l2"
HIGHER_IS_BETTER = False
# L-BFGS is chaotic, so machines differ: from weights 2 ulp away, FP32 itself ends 0.5 to 1.9 times as far off.
MARGIN = 1.9


SPEED = 5.0


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(2, 24, 24, 1, act=nn.Tanh)

    def u(self, x, t):
        return self.net(torch.stack([x / math.pi - 1, 2 * t - 1], -1))[..., 0]

    def loss(self, x, t):
        x, t = x[0].clone().requires_grad_(), t[0].clone().requires_grad_()
        zero = torch.zeros_like(x)
        inside, start, left, right = self.u(torch.stack([x, x, zero, zero + 2 * math.pi]), torch.stack([t, zero, t, t]))
        u_x, u_t = torch.autograd.grad(inside.sum(), (x, t), create_graph=True)
        return ((u_t + SPEED * u_x) ** 2 + (start - x.sin()) ** 2 + (left - right) ** 2).mean()

    def validation_step(self, batch, batch_idx):
        x, t = batch
        exact = (x - SPEED * t).sin()
        self.log("val_rel_l2", (self.u(x, t) - exact).norm() / exact.norm())

    def configure_optimizers(self):
        return torch.optim.LBFGS(
            self.parameters(), max_iter=2, max_eval=4, history_size=20, line_search_fn="strong_wolfe"
        )

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    return Model(), *loaders((2 * math.pi * torch.rand(5, 128), torch.rand(5, 128)), 4, 1, seed)
