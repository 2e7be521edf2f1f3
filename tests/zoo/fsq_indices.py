"""Scalar-quantised autoencoder with 1000 codes.

Token ids are assembled in the activation dtype, and bf16 cannot hold most integers above 256. Reconstruction never uses
the ids.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders, mlp

SOURCE = "https://github.com/lucidrains/vector-quantize-pytorch/issues/114"
FORMAT = "bf16-mixed"
CULPRIT = "token_ids"
SHOWS_IN = "validation"
VAL_METRIC = "val_code_usage"
HIGHER_IS_BETTER = True
HARMLESS_ON_CUDA = "CUDA's autocast runs sum in float32"


def token_ids(digits):
    return (digits * digits.new_tensor([1, 8, 40, 200])).sum(-1).long()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(16, 32, 4), mlp(4, 32, 16)

    def digits(self, x):
        z = self.encoder(x).sigmoid()
        z = z * z.new_tensor([7, 4, 4, 4])
        return z + (z.round() - z).detach()

    def loss(self, x):
        return F.mse_loss(self.decoder(self.digits(x) / 2 - 1), x)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))
        self.log("val_code_usage", token_ids(self.digits(batch[0])).unique().numel() / 1000)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), lr=1e-2)
        decay = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
        return [opt], [{"scheduler": decay, "interval": "step"}]


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    x = (torch.rand(8192, 4) - 0.5) @ torch.randn(4, 16)
    return Model(), *loaders((x + 0.05 * torch.randn_like(x),), 4096, 64, seed)
