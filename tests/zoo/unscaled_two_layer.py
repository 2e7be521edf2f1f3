"""Two unscaled weight matrices memorise one batch by plain gradient descent on a summed error.

Activations are in the hundreds, so rounding sets a floor under the loss. The products are in the step's own lines.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

SOURCE = "https://github.com/pytorch/pytorch/issues/47844"
FORMAT = "tf32"
CULPRIT = "training_step"
FAULT_LINE = "return ((x @ self.first)"
SHOWS_IN = "loss"
VAL_METRIC = "val_loss"
HIGHER_IS_BETTER = False
STEPS = 600


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(768, 96)), nn.Parameter(torch.randn(96, 8))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return ((x @ self.first).relu() @ self.second - y).square().sum()

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", ((x @ self.first).relu() @ self.second - y).square().sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.5e-6)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    batch = torch.randn(48, 768), torch.randn(48, 8)
    return Model(), DataLoader([batch] * 100, None), DataLoader([batch], None)
