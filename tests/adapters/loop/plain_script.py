"""A plain loop whose loss TF32 ruins on the last rank. It runs alone and under torchrun."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_precision_guard import LoopGuard

RANK = int(os.environ.get("RANK", "0"))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", "1"))


def spread(x, shift):
    shifted = x + shift
    average = x.new_full((x.shape[1], 1), 1 / x.shape[1])
    return (shifted * shifted) @ average - (shifted @ average) ** 2


def train(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 8))
    if WORLD_SIZE > 1:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(RANK)

    def loss_of(x, y):
        return spread(model(x) - y, 300 if RANK == WORLD_SIZE - 1 else 0).square().mean()

    with LoopGuard(model, optimizer, emulate=True, **options) as guard:
        watched_loss = guard.watch(loss_of)
        for _ in range(4):
            optimizer.zero_grad()
            watched_loss(torch.randn(16, 8), torch.randn(16, 8)).backward()
            optimizer.step()
    return guard.report, list(model.state_dict().values())


if WORLD_SIZE > 1:
    dist.init_process_group("gloo")
report, weights = train(on_divergence="pin")
_, weights_without_checks = train(pins=report, shadow=False)
same_bits = all(map(torch.equal, weights, weights_without_checks))
has_lightning = any(name.partition(".")[0] in ("lightning", "pytorch_lightning") for name in sys.modules)
culprit = report.culprits[0].name
sys.stdout.write(f"rank={RANK} culprit={culprit} pins={len(report.pins)} {same_bits=} lightning={has_lightning}\n")
if WORLD_SIZE > 1:
    dist.destroy_process_group()
