"""chemprop's message-passing network on small molecules, through its Python interface."""

import lightning as L
import numpy as np
import torch
from chemprop import data, models, nn

ENDS = ["O", "N", "Cl", "C(=O)O", "c1ccccc1", "C#N"]
MOLECULES = {"C" * size + end: 0.3 * size - index for size in range(1, 9) for index, end in enumerate(ENDS)}


def loader(part, **options):
    points = [data.MoleculeDatapoint.from_smi(smiles, np.array([y])) for smiles, y in MOLECULES.items()]
    return data.build_dataloader(data.MoleculeDataset(points[part]), batch_size=10, **options)


def train(**options):
    L.seed_everything(0)
    head = nn.RegressionFFN(input_dim=32, hidden_dim=32)
    model = models.MPNN(nn.BondMessagePassing(d_h=32), nn.MeanAggregation(), head, batch_norm=True)
    trainer = L.Trainer(accelerator="cpu", max_epochs=3, **options)
    trainer.fit(model, loader(slice(40), seed=0), loader(slice(40, None), shuffle=False))
    models.save_model("model.pt", model)
    return model


def load():
    return models.load_model("model.pt")


def predict(model):
    return torch.cat(L.Trainer(accelerator="cpu").predict(model, loader(slice(40, None), shuffle=False)))


if __name__ == "__main__":
    predict(train())
