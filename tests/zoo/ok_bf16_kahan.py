"""A pretrained regressor is fine-tuned wholly in bf16 with steps far under the spacing of its weights.
Most weights stand still on any one step, but the optimizer carries the remainder by Kahan summation.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

FORMAT = "bf16-true"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False


class KahanAdam(torch.optim.Optimizer):
    def __init__(self, params, lr, betas=(0.9, 0.95)):
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        for group in self.param_groups:
            b1, b2 = group["betas"]
            for p in group["params"]:
                s = self.state[p]
                if not s:
                    s.update(step=0, m=torch.zeros_like(p), v=torch.zeros_like(p), carry=torch.zeros_like(p))
                s["step"] += 1
                s["m"].lerp_(p.grad, 1 - b1)
                s["v"].lerp_(p.grad.square(), 1 - b2)
                denom = (s["v"] / (1 - b2 ** s["step"])).sqrt() + 1e-8
                s["carry"].addcdiv_(s["m"], denom, value=-group["lr"] / (1 - b1 ** s["step"]))
                before = p.clone()
                p.add_(s["carry"])
                s["carry"].add_(before - p)
        return loss


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 4))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]).float(), batch[1].float())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return KahanAdam(self.parameters(), lr=1e-4)


@torch.no_grad()
def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    model, x = Model(), torch.randn(8192, 12)
    for p in model.parameters():
        p.normal_(std=0.3)
    y = model.net(x) + 0.05 * torch.randn(8192, 4)
    for p in model.parameters():  # the checkpoint comes from a nearby task
        p.add_(torch.randn_like(p), alpha=0.02)
    return model, *loaders((x, y), 1024, 64, seed)
