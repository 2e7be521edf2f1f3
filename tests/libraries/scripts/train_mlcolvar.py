"""mlcolvar's Deep-TICA on a synthetic trajectory, saved as TorchScript, as PLUMED reads it."""

import lightning as L
import numpy as np
import torch
from mlcolvar.cvs import DeepTICA
from mlcolvar.data import DictModule
from mlcolvar.utils.timelagged import create_timelagged_dataset
from scipy.signal import lfilter


def trajectory():
    """Four coordinates, each of which forgets its past at its own rate."""
    generator = np.random.default_rng(0)
    modes = [lfilter([1], [1, -memory], generator.normal(size=1000)) for memory in (0.98, 0.9, 0.5, 0.1)]
    return torch.tensor(np.stack(modes, axis=1), dtype=torch.float32)


def train(**options):
    L.seed_everything(0)
    model = DeepTICA([4, 16, 2], options={"nn": {"activation": "tanh"}})
    data = DictModule(create_timelagged_dataset(trajectory(), lag_time=1), lengths=[0.8, 0.2])
    L.Trainer(accelerator="cpu", max_epochs=5, **options).fit(model, data)
    model.to_torchscript("model.ptc", method="trace")
    return model


def load():
    return torch.jit.load("model.ptc")


@torch.no_grad()
def predict(model):
    return model.eval()(trajectory())


if __name__ == "__main__":
    train()
