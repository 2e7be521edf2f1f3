"""Trains three healthy transformers in torchao's emulated float8, and prints the largest errors of their checks.

The tolerances for float8 are set from these errors. No run may raise an alarm or have a check skipped.
"""

import dataclasses
import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from benchmarks.measuring import make_trainer
from lightning_precision_guard import PrecisionGuard

WIDTH = 64
HEADS = 4
VOCABULARY = 32
LENGTH = 16
STEPS = 130
HELD_OUT = 64


@dataclasses.dataclass(frozen=True)
class Run:
    layers: int
    precision: str
    recipe: str
    noise: float
    """The share of the tokens that are random."""


RUNS = (
    Run(layers=2, precision="32-true", recipe="tensorwise", noise=0.1),
    Run(layers=4, precision="bf16-mixed", recipe="tensorwise", noise=0.0),
    Run(layers=3, precision="32-true", recipe="rowwise", noise=0.4),
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(L.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(run.layers)))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        config = dataclasses.replace(Float8LinearConfig.from_recipe_name(run.recipe), emulate=True)
        convert_to_float8_training(self, config=config)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens[:, :-1]) + self.positions))

    def training_step(self, tokens):
        return F.cross_entropy(self(tokens).flatten(0, 1), tokens[:, 1:].flatten())

    def validation_step(self, tokens):
        self.log("loss", self.training_step(tokens))
        self.log("accuracy", (self(tokens).argmax(-1) == tokens[:, 1:]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def sequences(noise, count=4096):
    """Returns sequences that count up by 1, 2 or 3, with some tokens replaced at random."""
    start = torch.randint(VOCABULARY, (count, 1))
    stride = torch.randint(1, 4, (count, 1))
    tokens = (start + stride * torch.arange(LENGTH + 1)) % VOCABULARY
    return torch.where(torch.rand(tokens.shape) < noise, torch.randint(VOCABULARY, tokens.shape), tokens)


def passes(run, seed):
    torch.manual_seed(seed)
    tokens = sequences(run.noise)
    held_out = DataLoader(tokens[:HELD_OUT], 32)
    guard = PrecisionGuard()
    trainer = make_trainer(
        [guard], "cpu", max_steps=STEPS, val_check_interval=64, precision=run.precision, inference_mode=False
    )
    model = Transformer(run)
    trainer.fit(model, DataLoader(tokens[HELD_OUT:], 16), held_out)
    trainer.predict(model, held_out)

    report = guard.report
    gradient = max(check.grad_error or 0 for check in report.checks)
    outputs = max(error for check in report.checks for error in (check.metric_errors or {}).values())
    print(f"{run}: {len(report.checks)} checks; largest errors: gradient {gradient:.1%}, outputs {outputs:.1%}")
    return not (report.diverged or report.skipped)


if __name__ == "__main__":
    results = [passes(run, seed) for seed, run in enumerate(RUNS)]
    sys.exit(0 if all(results) else 1)
