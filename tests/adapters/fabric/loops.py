"""Small Fabric loops, shared by the tests of one process and of several."""

import hashlib

import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from torch import nn

from lightning_precision_guard import PrecisionGuardPlugin
from tests.helpers import Variance, batch, variance_by_moments


class Rows(Logger):
    name = version = "rows"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, params, *args, **kwargs):
        pass

    @property
    def users_rows(self):
        return [row for row in self.rows if "precision/diverged" not in row]

    def values(self, name):
        return [row[f"precision/{name}"] for row in self.rows if f"precision/{name}" in row]


def network():
    """It has state and random draws, which a careless replay would disturb."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 8))


class FragileNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.variance = network(), Variance()

    def forward(self, x):
        return self.variance(self.net(x))


def healthy_loss(model, x, y):
    return (model(x) - y).square().mean()


def fragile_loss(model, x, y):
    return variance_by_moments(model(x) - y).square().mean()


def make_fabric(guard=None, **options):
    return L.Fabric(accelerator="cpu", plugins=guard and [guard], **options)


def set_up(fabric, model):
    return fabric.setup(model, torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-4))


def train(fabric, model, optimizer, loss_of=healthy_loss, steps=4, first=0):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        fabric.backward(loss_of(model, *batch(seed=100 * fabric.global_rank + step)))
        optimizer.step()


def run(loss_of=healthy_loss, make_model=network, *, watch=True, steps=4, loggers=None, **options):
    """A whole guarded run on emulated TF32. Returns the guard and the model."""
    with PrecisionGuardPlugin(**{"emulate": True, **options}) as guard:
        fabric = make_fabric(guard, loggers=loggers)
        model, optimizer = set_up(fabric, make_model())
        train(fabric, model, optimizer, guard.watch(loss_of) if watch else loss_of, steps)
    return guard, model


def fingerprint(model, optimizer=None):
    """A digest of the bits of the weights, the buffers, the optimizer's state and torch's random stream."""
    states = optimizer.state.values() if optimizer else ()
    tensors = [*model.state_dict().values(), *(item for state in states for item in state.values())]
    digest = hashlib.sha256()
    for tensor in (*tensors, torch.get_rng_state()):
        if isinstance(tensor, torch.Tensor):
            local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            digest.update(local.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def tf32_allowed():
    return torch.backends.cuda.matmul.allow_tf32
