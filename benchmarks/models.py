"""The workloads, on synthetic input. Each is a module that brings its own batch."""

import sys
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional

from benchmarks.measuring import now
from lightning_precision_guard import in_shadow, keep_writes

replays = []
"""Gains an entry at each replay of an ``Instrumented`` model. It is global, since replays cannot change a module."""


class Classifier(L.LightningModule):
    def __init__(self, network, inputs, labels):
        super().__init__()
        self.network, self.make_batch = network, lambda device: (inputs.to(device), labels.to(device))

    def training_step(self, batch):
        return functional.cross_entropy(self.network(batch[0]).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self):
        # So slow that the one batch is never learned. Its gradients would sink into denormals, which slow a CPU.
        return torch.optim.Adam(self.parameters(), 1e-6)


class Instrumented(L.LightningModule):
    """Notes when a model's replays start, and can give it a relative error of ``error`` wherever TF32 is allowed."""

    def __init__(self, make_module, error=0.0):
        super().__init__()
        self.model, self.error = make_module(), error
        self.make_batch = self.model.make_batch

    def training_step(self, batch):
        if in_shadow():
            with keep_writes():
                replays.append(now(self.device.type))
        loss = self.model.training_step(batch)
        return loss * (1 + self.error) if self.error and torch.backends.cuda.matmul.allow_tf32 else loss

    def configure_optimizers(self):
        return self.model.configure_optimizers()


class Variance(nn.Module):
    def forward(self, x):
        shifted, average = x + 300, x.new_full((x.shape[1], 1), 1 / x.shape[1])
        return (shifted * shifted) @ average - (shifted @ average) ** 2


class OneFaultAmongMany(L.LightningModule):
    """Many linear layers side by side, and one module among them that rounding ruins."""

    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(
            Variance() if index == 2 * count // 3 else nn.Linear(8, 8) for index in range(count)
        )
        self.make_batch = lambda device: torch.randn(16, 8, device=device)

    def training_step(self, batch):
        return sum(layer(batch) / (1 if type(layer) is Variance else 300) for layer in self.layers).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            *_convolution(inputs, outputs, 3, stride), nn.ReLU(), *_convolution(outputs, outputs, 3)
        )
        self.shortcut = nn.Sequential(*(_convolution(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, x):
        return functional.relu(self.body(x) + self.shortcut(x))


def _convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def mlp(small=True, width=256, depth=3, batch=None):
    batch = batch or (128 if small else 8192)
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.GELU())]
    network = nn.Sequential(*layers, nn.Linear(width, 10))
    return Classifier(network, torch.randn(batch, width), torch.randint(10, (batch,)))


def stack(width=160, depth=8):
    """Linear layers, each with a layer norm so that activations keep their size at any depth."""
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.LayerNorm(width))]
    return Classifier(nn.Sequential(*layers), torch.randn(32, width), torch.randint(width, (32,)))


def tiny():
    return mlp(width=16, depth=1, batch=16)


def resnet18(small=True):
    batch, side = (8, 64) if small else (64, 224)
    layers = [*_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [Block(inputs, outputs, outputs // inputs), Block(outputs, outputs, 1)]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
    return Classifier(network, torch.randn(batch, 3, side, side), torch.randint(1000, (batch,)))


def transformer(small=True, depth=4):
    shape, width = ((8, 64), 128) if small else ((32, 512), 512)
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True) for _ in range(depth)
    ]
    network = nn.Sequential(nn.Embedding(1000, width), *layers, nn.Linear(width, 1000))
    return Classifier(network, torch.randint(1000, shape), torch.randint(1000, shape))


def vampnet(small=True, marked=False):
    examples = str(Path(__file__).parents[1] / "examples")
    sys.path.insert(0, examples)
    try:
        from vampnet import VAMPnet
    finally:
        sys.path.remove(examples)
    module = VAMPnet(lr=1e-6, marked=marked)
    now = torch.randn(2000, module.network[0].in_features)
    later = now + torch.randn_like(now)
    module.make_batch = lambda device: (now.to(device), later.to(device))
    return module


MODELS = {"MLP": mlp, "ResNet-18": resnet18, "transformer": transformer, "VAMPnet": vampnet}
