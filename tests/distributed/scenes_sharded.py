"""The scenes that test_sharded.py reads."""

from functools import partial

import torch
from lightning.fabric.strategies import ModelParallelStrategy as FabricModelParallel
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_precision_guard import in_shadow, strict_fp32
from tests.adapters.fabric.loops import fragile_loss, healthy_loss, network
from tests.distributed.stage import TIMEOUT, Model, fit, fragile_on_rank_1, loop, off_and_on, rank
from tests.helpers import batch, variance_by_moments

SIZES = {"data_parallel_size": 2, "tensor_parallel_size": 1, "timeout": TIMEOUT}


def shard(model, mesh, **options):
    """The batch norm and the last layer stay with the root, which FSDP2 leaves gathered after a forward pass."""
    fully_shard(model[0], mesh=mesh["data_parallel"], **options)
    return fully_shard(model, mesh=mesh["data_parallel"], **options)


class Sharded(Model):
    def configure_model(self):
        shard(self.net, self.device_mesh)


def on_trainer(loss_of, make_model=network, precision="32-true", **options):
    model = Sharded(loss_of)
    model.net = make_model()
    settings = {"strategy": ModelParallelStrategy(**SIZES), "precision": precision, "max_epochs": 2}
    return fit(model, trainer=settings, validate=True, **options)


def on_fabric(loss_of, **options):
    return loop(loss_of, strategy=FabricModelParallel(shard, **SIZES), **options)


class FailsInReplays(nn.Tanh):
    def forward(self, x):
        if in_shadow() and rank() == 1:
            raise OSError("no replays here")
        return super().forward(x)


def failing_network():
    model = network()
    model[2] = FailsInReplays()
    return model


def marked_loss(model, x, y):
    return strict_fp32(variance_by_moments)(model(x) - y).square().mean()


def two_views(model, x, y):
    return (model(x) - model(y)).square().mean()


def with_a_teacher_call(model, x, y):
    """A check falls between a forward pass and its backward."""
    prediction = model(x)
    with torch.no_grad():
        target = model(y)
    return (prediction - target).square().mean()


def gathering_in_bf16(**options):
    def body(run):
        run.train()
        x = batch()[0].bfloat16()
        with torch.no_grad():
            return (strict_fp32(lambda: run.model.eval()(x))() - run.model(x)).abs().max().item()

    def make_model():
        model = network()
        model[1] = nn.LayerNorm(32)
        return model

    strategy = FabricModelParallel(partial(shard, mp_policy=MixedPrecisionPolicy(torch.bfloat16)), **SIZES)
    return loop(make_model=make_model, strategy=strategy, body=body, emulate=False, **options)


def split_layers(model, mesh):
    return parallelize_module(model, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})


def tensor_parallel(**options):
    def make_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))

    strategy = FabricModelParallel(split_layers, data_parallel_size=1, tensor_parallel_size=2, timeout=TIMEOUT)
    return loop(lambda model, x, y: healthy_loss(model, *batch()), make_model=make_model, strategy=strategy, **options)


def accumulating_by_hand(**options):
    def body(run):
        @run.guard.watch
        def last(x, y):
            run.fabric.backward(healthy_loss(run.model, x, y))
            run.optimizer.step()
            run.model.zero_grad()

        for step in range(3):
            run.fabric.backward(healthy_loss(run.model, *batch(seed=step)))
            last(*batch(seed=step + 10))

    return on_fabric(healthy_loss, body=body, **options)


def resumed_from_a_sharded_checkpoint():
    def save(run):
        run.train()
        run.fabric.save("sharded", {"model": run.model, "guard": run.guard})

    def load(run):
        state = {"model": run.model, "guard": run.guard}
        run.fabric.load("sharded", state)
        run.guard.load_state_dict(state["guard"])
        run.train()

    return [on_fabric(fragile_loss, body=body, on_divergence="pin") for body in (save, load)]


SCENES = {
    "sharded-fabric-accumulating": off_and_on(accumulating_by_hand),
    "sharded-fabric-resumed": resumed_from_a_sharded_checkpoint,
    "sharded-fabric-mid_step": off_and_on(partial(on_fabric, with_a_teacher_call, watch=False)),
    "sharded-gathering_in_bf16": off_and_on(gathering_in_bf16),
    "sharded-tensor_parallel": off_and_on(tensor_parallel),
}
for name, run in {"sharded-trainer": on_trainer, "sharded-fabric": on_fabric}.items():
    SCENES |= {
        f"{name}-tf32": off_and_on(partial(run, two_views)),
        f"{name}-bf16-mixed": off_and_on(partial(run, healthy_loss, emulate=False, precision="bf16-mixed")),
        f"{name}-bf16-true": off_and_on(partial(run, healthy_loss, emulate=False, precision="bf16-true")),
        f"{name}-failing": off_and_on(partial(run, healthy_loss, make_model=failing_network)),
        f"{name}-fault": off_and_on(partial(run, fragile_on_rank_1)),
        f"{name}-pin": partial(run, fragile_loss, on_divergence="pin"),
        f"{name}-marked": partial(run, marked_loss),
    }
