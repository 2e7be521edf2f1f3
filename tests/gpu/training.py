"""Models whose shapes tensor cores take, and training runs on CUDA.

The models in tests/helpers.py have matrix-vector products, for which cuBLAS does not use TF32.
"""

from dataclasses import dataclass

import lightning as L
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_precision_guard import PrecisionDivergenceWarning, PrecisionGuardWarning
from tests.helpers import guard_warnings, make_trainer

WIDTH = 64
STEPS = 6
RIGHT, WRONG = 0.05, 0.5
"""Bounds on the relative error of a loss: with only harmless rounding left, and with a fault in it."""


def variance_by_matmuls(x):
    """Takes each row's variance as a difference of two matmuls, which cancels once the operands are rounded."""
    shifted, average = x + 300, x.new_full((WIDTH, WIDTH), 1 / WIDTH)
    return (shifted * shifted) @ average - (shifted @ average) ** 2


def variance_by_convolutions(x):
    """Takes the variance over all channels of each 2 x 2 window, with the same fault."""
    shifted, average = x + 300, x.new_full((WIDTH, WIDTH, 2, 2), 1 / (4 * WIDTH))
    return functional.conv2d(shifted * shifted, average) - functional.conv2d(shifted, average) ** 2


class Variance(nn.Module):
    def forward(self, x):
        shifted, average = x + 300, x.new_full((WIDTH, WIDTH), 1 / WIDTH)
        return (shifted * shifted) @ average - (shifted @ average) ** 2


class Healthy(L.LightningModule):
    batch_shape = (128, WIDTH)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = self.network()

    def network(self):
        return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))

    def residual(self, x, y):
        return self.net(x) - y

    def forward(self, x, y):
        return self.residual(x, y).square().mean()

    def training_step(self, batch):
        return self(*batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3, eps=1e-4)


class Stateful(Healthy):
    """Has running statistics and random draws, which a replay must leave alone."""

    def network(self):
        return nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH)
        )


class FragileFunction(Healthy):
    culprit = "variance_by_matmuls"

    def residual(self, x, y):
        return variance_by_matmuls(self.net(x) - y)


class FragileModule(Healthy):
    culprit = "variance"

    def __init__(self):
        super().__init__()
        self.variance = Variance()

    def residual(self, x, y):
        return self.variance(self.net(x) - y)


class Convolutional(Healthy):
    batch_shape = (8, WIDTH, 16, 16)

    def network(self):
        first, second = (nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(2))
        return nn.Sequential(first, nn.BatchNorm2d(WIDTH), nn.GELU(), second)


class FragileConvolution(Convolutional):
    culprit = "variance_by_convolutions"

    def residual(self, x, y):
        return variance_by_convolutions(self.net(x) - y)


def batches(model, steps=STEPS):
    size, *shape = model.batch_shape
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(*(torch.randn(steps * size, *shape, generator=generator) for _ in range(2)))
    return DataLoader(data, batch_size=size, generator=generator)


def _whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().clone()


def snapshot(model, optimizer):
    """Copies all that has to be the same with the shadow on and off. Compare with ``assert_same_bits``."""
    moments = [value for state in optimizer.state.values() for value in state.values()]
    return {
        "model": {name: _whole(value) for name, value in model.state_dict().items()},
        "optimizer": [_whole(value) for value in moments],
        "random": [torch.get_rng_state(), torch.cuda.get_rng_state()],
    }


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def float64_loss(twin, model, batch):
    """Computes the loss on the CPU in float64, with ``model``'s weights, so that it does not rest on the guard."""
    twin.double().load_state_dict({name: _whole(value) for name, value in model.state_dict().items()})
    with torch.no_grad():
        return twin(*(tensor.cpu().double() for tensor in batch)).item()


@dataclass
class Run:
    warnings: list[PrecisionGuardWarning]
    loss_errors: list[float]
    """The relative error of each real step's loss."""
    state: dict


class _Recorder(L.Callback):
    def __init__(self, twin):
        self.twin, self.errors = twin, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if self.twin is not None:
            self.exact = float64_loss(self.twin, module, batch)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if self.twin is not None:
            self.errors.append(abs(outputs["loss"].item() / self.exact - 1))

    def on_train_end(self, trainer, module):
        self.state = snapshot(module, trainer.optimizers[0])


def fit(make_model, *callbacks, prepare=lambda model: model, ckpt_path=None, **options):
    """Trains a new model, after ``prepare`` has had it. The loss errors are measured if the model has a culprit."""
    recorder = _Recorder(make_model() if hasattr(make_model, "culprit") else None)
    model = make_model()
    trainer = make_trainer(*callbacks, recorder, **{"accelerator": "cuda", "devices": 1, **options})
    with guard_warnings() as told:
        trainer.fit(prepare(model), batches(model), ckpt_path=ckpt_path)
    return Run(told, recorder.errors, recorder.state)


def fabric_loop(make_model, guard, watch=True, **options):
    """Does what ``fit`` does, in a Fabric loop."""
    twin, module, errors = make_model() if hasattr(make_model, "culprit") else None, make_model(), []

    def loss_of(model, x, y):
        return model(x, y)

    step = guard.watch(loss_of) if watch else loss_of
    with guard_warnings() as told, guard:
        fabric = L.Fabric(**{"accelerator": "cuda", "devices": 1, "plugins": [guard], **options})
        fabric.launch()
        model = fabric.setup_module(module)
        optimizer = fabric.setup_optimizers(module.configure_optimizers())
        for batch in map(fabric.to_device, batches(module)):
            optimizer.zero_grad()
            loss = step(model, *batch)
            fabric.backward(loss)
            if twin is not None:
                errors.append(abs(loss.item() / float64_loss(twin, module, batch) - 1))
            optimizer.step()
    return Run(told, errors, snapshot(module, optimizer))


def assert_checked_and_silent(run, report):
    assert (run.warnings, report.skipped) == ([], [])
    assert {0, 1, 2, 4} <= {check.step for check in report.checks}
    assert not report.emulated


def assert_named(run, report, culprit):
    assert [type(warning) for warning in run.warnings] == [PrecisionDivergenceWarning], run.warnings
    assert [found.name for found in report.culprits] == [culprit]
    assert not report.emulated


def assert_cured(run, report, reaction):
    """Asserts that the guard reacted once, and that every real step after that had the right loss."""
    (event,) = [event for event in report.events if event.kind != "start"]
    assert event.kind == reaction
    after = run.loss_errors[event.step + 1 :]
    assert after
    assert all(error < RIGHT for error in after), run.loss_errors
