"""Steps with one kind of fault each. Comments mark the lines that the guard has to name."""

import math

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.helpers import Healthy

AVERAGE = torch.full((8, 1), 1 / 8)


class Cancellation(Healthy):
    def training_step(self, batch, batch_idx):
        residual = self(batch[0]) - batch[1]
        shifted = residual + 30007
        mean = shifted @ AVERAGE  # at fault
        variance = (shifted - mean).square().mean()  # magnifies
        return variance + 0.01 * residual.tanh().mean()


class AfterHarmlessLines(Healthy):
    """For bf16. To upcast any of the lines before the fault would cure it too, as float32 spreads from there."""

    def training_step(self, batch, batch_idx):
        prediction = self(batch[0])
        scaled = prediction * 2
        bounded = scaled.tanh()
        rounded = (bounded + 300) * 0.5 * 2 - 300  # at fault
        return (rounded - batch[1]).square().mean()


class SeveralLines(Healthy):
    def training_step(self, batch, batch_idx):
        shifted = self(batch[0]) - batch[1] + 300
        squares = (shifted * shifted) @ AVERAGE  # at fault
        scale = batch[0].abs().mean()
        mean = shifted @ AVERAGE  # at fault
        return scale * (squares - mean**2).square().mean()  # rounds too in 16 bits


class InAComprehension(Healthy):
    def training_step(self, batch, batch_idx):
        shifted = self(batch[0]) - batch[1] + 300
        squares, mean = [(shifted**power) @ AVERAGE for power in (2, 1)]  # at fault
        return (squares - mean**2).square().mean()


class InACheckpoint(Healthy):
    def spread(self, shifted):
        scale = shifted.new_ones(())
        return scale * ((shifted * shifted) @ AVERAGE - (shifted @ AVERAGE) ** 2)  # at fault

    def training_step(self, batch, batch_idx):
        return checkpoint(self.spread, self(batch[0]) - batch[1] + 300, use_reentrant=False).square().mean()


class OnlyInBackward(Healthy):
    """The forward pass of the line is exact. In its backward, large gradients of both signs cancel."""

    def training_step(self, batch, batch_idx):
        prediction = self(batch[0])
        copies = prediction.mean(1, keepdim=True) @ torch.ones(1, 2)  # at fault
        difference = 3000.1 * copies[:, 0] - 2999.1 * copies[:, 1]  # rounds too in 16 bits
        return (difference - difference.detach()).sum() + (prediction - batch[1]).square().mean()


class _Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(1, keepdim=True)

    @staticmethod
    def backward(ctx, gradient):
        shifted = gradient + 300
        return shifted - shifted @ AVERAGE  # at fault


class InACustomBackward(Healthy):
    def training_step(self, batch, batch_idx):
        return (_Centre.apply(self(batch[0])) - batch[1]).square().mean()


class InALibrary(Healthy):
    def training_step(self, batch, batch_idx):
        points, targets = self(batch[0]) + 300, batch[1] + 300
        similarity = torchmetrics.functional.pairwise_linear_similarity(points, torch.eye(8))  # at fault
        return (similarity - targets).square().mean() + 300 * (similarity - points).abs().mean()


class IllConditioned(Healthy):
    def training_step(self, batch, batch_idx):
        x = self(batch[0])[:, :1] + 1.5
        design = torch.cat([x**0, x, x**2], 1)
        gram = design.T @ design  # at fault
        solution = torch.linalg.solve(gram, (design * batch[1][:, :1]).sum(0))  # magnifies
        return solution.square().sum()


class WholeNumbers(Healthy):
    def training_step(self, batch, batch_idx):
        positions = torch.arange(16.0)[:, None] * 613 + 5001
        angles = positions @ torch.ones(1, 8)  # at fault
        return (self(batch[0]) - 3 * angles.cos()).square().mean()


class Ties(Healthy):
    def training_step(self, batch, batch_idx):
        scores = (1000 + 0.1 * batch[1]) @ torch.eye(8)  # at fault
        return F.cross_entropy(self(batch[0]), scores.argmax(1))


class Overflow(Healthy):
    def training_step(self, batch, batch_idx):
        residual = 1000 * (self(batch[0]) - batch[1])
        with torch.autocast("cpu", torch.float16):
            gram = residual.T @ residual  # at fault
        return gram.float().trace() / 1e8


class Underflow(Healthy):
    def training_step(self, batch, batch_idx):
        weights = (1e-9 * batch[1].abs()).half()  # at fault
        return (1e9 * weights.float() * (self(batch[0]) - batch[1]).square()).mean()


class OwnCast(Healthy):
    def training_step(self, batch, batch_idx):
        times = (1000 * batch[1]).bfloat16()  # at fault
        return (self(batch[0]) - 3 * times.float().sin()).square().mean()


class OwnFactory(Healthy):
    def training_step(self, batch, batch_idx):
        positions = torch.arange(1001, 1017, dtype=torch.bfloat16)  # at fault
        return (self(batch[0]) - 3 * positions.float().sin()[:, None]).square().mean()


class OwnLiteral(Healthy):
    def training_step(self, batch, batch_idx):
        period = torch.tensor(2 * math.pi, dtype=torch.bfloat16)  # at fault
        return (self(batch[0]) - 3 * (500 * period.float()).sin() - batch[1]).square().mean()


class OwnAutocast(Healthy):
    def training_step(self, batch, batch_idx):
        with torch.autocast("cpu", torch.bfloat16):
            shifted = self(batch[0]).float() - batch[1] + 300
            mean = shifted @ AVERAGE  # at fault
        return (shifted - mean.float()).square().mean()


class CastToOwnType(Healthy):
    """For precision="bf16-true"."""

    def training_step(self, batch, batch_idx):
        positions = torch.arange(1001, 1017)[:, None]
        angles = positions.to(self.dtype).float()  # at fault
        return (self(batch[0]) - 3 * angles.sin()).square().mean()


class CastBetweenLayers(Healthy):
    """For precision="bf16-true". The layer after the line takes only 16 bits."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 8)

    def training_step(self, batch, batch_idx):
        positions = torch.arange(1001, 1129).view(16, 8)
        waves = 3 * positions.type_as(batch[0]).sin()  # at fault
        return (self(batch[0]) - self.head(waves)).square().mean()


class NarrowedLater(Healthy):
    """For precision="bf16-true". Only the line after the fault may give 16 bits again."""

    def training_step(self, batch, batch_idx):
        angles = torch.arange(1001, 1129).view(16, 8) * torch.tensor(0.5)  # at fault
        waves = 3 * angles.sin()  # rounds too in 16 bits
        return (self(waves) - batch[1]).square().mean()
