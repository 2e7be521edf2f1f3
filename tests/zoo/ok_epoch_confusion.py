"""The epoch's end builds a confusion matrix from collected fp16 outputs and appends one row to a CSV file.
A few near ties change class. The file must end with one row for each validation run, and no more.
"""

from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from tests.zoo.parts import loaders

FORMAT = "16-mixed"
VAL_METRIC = "val_macro_f1"
HIGHER_IS_BETTER = True


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 8))
        self.confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=8)
        self.probabilities, self.labels = [], []

    def on_fit_start(self):
        self.history = Path(self.trainer.default_root_dir) / "confusion_history.csv"
        self.history.parent.mkdir(parents=True, exist_ok=True)
        self.history.write_text("step," + ",".join(f"recall_{c}" for c in range(8)) + "\n")

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.probabilities.append(logits.softmax(1).cpu())
        self.labels.append(batch[1].cpu())

    def on_validation_epoch_end(self):
        self.confusion.update(torch.cat(self.probabilities).to(self.device), torch.cat(self.labels).to(self.device))
        matrix = self.confusion.compute()
        self.confusion.reset()
        self.probabilities, self.labels = [], []
        recall = matrix.diag() / matrix.sum(1).clamp(min=1)
        self.log("val_macro_f1", (2 * matrix.diag() / (matrix.sum(0) + matrix.sum(1)).clamp(min=1)).mean())
        self.log("val_worst_recall", recall.min())
        if self.trainer.is_global_zero and not self.trainer.sanity_checking:
            with self.history.open("a") as file:
                print(self.global_step, *(f"{r:.4f}" for r in recall.tolist()), sep=",", file=file)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


def build(seed: int = 0) -> tuple[L.LightningModule, DataLoader, DataLoader]:
    torch.manual_seed(seed)
    y = torch.multinomial(0.7 ** torch.arange(8), 12288, replacement=True)
    x = 0.55 * torch.randn(8, 16)[y] + torch.randn(12288, 16)
    return Model(), *loaders((x, y), 3000, 64, seed, val_batch_size=512)
