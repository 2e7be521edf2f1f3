"""Small models and a quiet Trainer, shared by the tests."""

import warnings
from contextlib import contextmanager

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin, PrecisionGuardWarning

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def import_monai():
    try:
        return pytest.importorskip("monai")
    except AttributeError as error:  # Its import needs TorchScript, which torch 2.16 no longer has.
        pytest.skip(f"MONAI does not import on this torch: {error}")


def variance_by_moments(x):
    """Each row's variance as a difference of two matmuls, which cancels once the operands are rounded."""
    shifted = x + 300
    average = x.new_full((x.shape[1], 1), 1 / x.shape[1])
    return (shifted * shifted) @ average - (shifted @ average) ** 2


class Variance(nn.Module):
    def forward(self, x):
        shifted = x + 300
        average = x.new_full((x.shape[1], 1), 1 / x.shape[1])
        return (shifted * shifted) @ average - (shifted @ average) ** 2


class Healthy(L.LightningModule):
    """A regression that no rounding harms."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))

    def forward(self, x):
        return self.net(x)

    def loss(self, x, y):
        return (self(x) - y).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(*batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(*batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


class FragileFunction(Healthy):
    """TF32 and bf16 ruin its loss from step 0, in ``variance_by_moments``."""

    def loss(self, x, y):
        return variance_by_moments(self(x) - y).square().mean()


class FragileModule(Healthy):
    """The same fault, in the submodule ``variance``."""

    def __init__(self):
        super().__init__()
        self.variance = Variance()

    def loss(self, x, y):
        return self.variance(self(x) - y).square().mean()


def batch(size=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, 8, generator=generator), torch.randn(size, 8, generator=generator)


def loader(batches=4, batch_size=16):
    return DataLoader(TensorDataset(*batch(batches * batch_size)), batch_size=batch_size, generator=torch.Generator())


def tf32_guard(policy="tf32", *, on_divergence="warn", **options):
    """A guard that allows TF32 in every stage and leaves it on, so that a test sees each fault for the whole run."""
    return PrecisionGuard(policy, on_divergence=on_divergence, **options)


def tf32_plugin(policy="tf32", precision="32-true", *, on_divergence="warn", **options):
    """The same for Fabric."""
    return PrecisionGuardPlugin(policy, precision, on_divergence=on_divergence, **options)


def make_trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    if not options.keys() & {"max_steps", "max_epochs"}:
        defaults["max_epochs"] = 1
    return L.Trainer(callbacks=list(callbacks), **{**defaults, **options})


@contextmanager
def guard_warnings():
    """Yields a list that holds the guard's warnings once the block has ended. Filters on others still hold."""
    told = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PrecisionGuardWarning)
        try:
            yield told
        finally:
            told += [item.message for item in caught if issubclass(item.category, PrecisionGuardWarning)]


def fit(model, *callbacks, validate=False, ckpt_path=None, **options):
    """Returns the guard's warnings."""
    with guard_warnings() as told:
        make_trainer(*callbacks, **options).fit(model, loader(), loader(2) if validate else None, ckpt_path=ckpt_path)
    return told


def covariance(x):
    return x.T @ x / len(x) - torch.outer(x.mean(0), x.mean(0))


def factorised(x, shift):
    """At a ``shift`` of 30, TF32 leaves the covariance indefinite, and this raises."""
    noise = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    return torch.linalg.cholesky(covariance(shift + 0.1 * noise + 0.01 * x.mean(0))).square().sum()


def nan_if_rounded(x, is_fragile=True):
    """Zeros that depend on ``x``. If ``is_fragile``, any rounding of a matmul's operand makes them NaN."""
    level = x.new_full((len(x), 64), 1 + 2**-12 * bool(is_fragile), dtype=torch.float32)
    mean = level @ torch.full((64, 64), 1 / 64, device=x.device)
    return 0 * (2**-14 - (mean - level).abs().mean(1, keepdim=True) + 0 * x).sqrt()


def hidden_factor(numbers):
    """A factor of 2 that no check can get: it reads an iterator, and is written where a recording cannot see."""
    factor = torch.ones(())
    factor.numpy()[...] = 2 + 0 * next(numbers)
    return factor
