"""Short guarded runs of a sharded model on two ranks, under a Trainer or a Fabric."""

from types import SimpleNamespace

import lightning as L
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
from tests.adapters.fabric.loops import Rows, fingerprint, healthy_loss, tf32_allowed
from tests.distributed.stage import ONLY_WARNS, Model, outcome, rank
from tests.distributed.strategies import ZERO, shard, strategy_for
from tests.helpers import batch, guard_warnings, loader, make_trainer

STEPS = 4


class Layers(nn.Sequential):
    """Layers that may be computed again in backward. ``reentrant`` is None for no checkpoint."""

    reentrant = None

    def forward(self, x):
        first, *others = self
        x = first(x)
        for layer in others:
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


def layers(activation=nn.Tanh, reentrant=None):
    """An odd width, so that the shards are padded, and random draws, which a careless replay would disturb."""
    torch.manual_seed(0)
    model = Layers(nn.Linear(8, 33), nn.LayerNorm(33), activation(), nn.Dropout(0.1), nn.Linear(33, 8))
    model.reentrant = reentrant
    return model


class ShardedModel(Model):
    def __init__(self, loss_of, net, gathers):
        super().__init__(loss_of)
        self.net = net
        self.gathers = gathers

    def configure_model(self):
        if self.device_mesh is not None:
            shard(self.net, self.device_mesh, mp_policy=MixedPrecisionPolicy(self.gathers))

    def configure_optimizers(self):
        return torch.optim.Adam(self.trainer.model.parameters(), lr=1e-3)


def end_state(optimizer):
    """DeepSpeed's optimizer keeps the master weights, and wraps the one that has the state."""
    inner = getattr(optimizer, "optimizer", optimizer)
    weights = [weight.detach() for group in inner.param_groups for weight in group["params"]]
    shards = nn.ParameterList(weight.to_local() if hasattr(weight, "to_local") else weight for weight in weights)
    return {"bits": fingerprint(shards, inner), "norm": sum(shard.norm().item() for shard in shards)}


def on_trainer(kind, loss_of, make_model, precision, accumulates, strategy, options, saves=None, resumes=None):
    guard = PrecisionGuard(**options)
    logger = Rows()
    model = ShardedModel(loss_of, make_model(), strategy.get("gathers"))
    settings = {"precision": precision, "accumulate_grad_batches": accumulates, "devices": 2}
    settings["max_epochs"] = 2 if resumes else 1
    trainer = make_trainer(guard, strategy=strategy_for("trainer", kind, **strategy), logger=logger, **settings)
    with guard_warnings() as told:
        trainer.fit(model, loader(2 * STEPS * accumulates), loader(4), ckpt_path=resumes)
    if saves:
        trainer.save_checkpoint(saves)
    return outcome(guard, logger, told, tf32=model.tf32_at_end, **end_state(trainer.optimizers[0]))


def on_fabric(kind, loss_of, make_model, precision, accumulates, strategy, options, watch=True, body=None):
    logger = Rows()
    if kind in ZERO:
        strategy = {**strategy, "config": {"gradient_accumulation_steps": accumulates, **strategy.get("config", {})}}
    settings = {"strategy": strategy_for("fabric", kind, **strategy), "precision": precision, "loggers": logger}
    fabric = L.Fabric(accelerator="cpu", devices=2, **settings)
    fabric.launch()
    with guard_warnings() as told, PrecisionGuardPlugin(**options).attach(fabric) as guard:
        model = make_model()
        if kind in ZERO:
            model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=1e-3))
        else:
            model = fabric.setup_module(model)
            optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters(), lr=1e-3))
        run = SimpleNamespace(guard=guard, fabric=fabric, model=model, optimizer=optimizer, kind=kind)
        run.train = lambda: _train(run, guard.watch(loss_of) if watch else loss_of, accumulates)
        value = body(run) if body else run.train()
        tf32 = tf32_allowed()
    return outcome(guard, logger, told, tf32=tf32, value=value, **end_state(optimizer))


def _train(run, loss_of, accumulates):
    for index in range(STEPS * accumulates):
        is_last = (index + 1) % accumulates == 0
        with run.fabric.no_backward_sync(run.model, enabled=not is_last and run.kind not in ZERO):
            run.fabric.backward(loss_of(run.model, *batch(seed=100 * rank() + index)))
        if run.kind in ZERO and accumulates > 1:
            run.fabric.strategy.model.step()  # The engine counts the accumulated batches itself.
        elif is_last:
            run.optimizer.step()
            run.optimizer.zero_grad()


def train(road, kind, loss_of=healthy_loss, make_model=layers, precision="32-true", accumulates=1, strategy=(), **more):
    """``strategy`` has the options of ``strategy_for``, and ``more`` those of the guard and of the run."""
    strategy = dict(strategy)
    of_run = {name: more.pop(name) for name in ("watch", "body", "saves", "resumes") if name in more}
    options = {**ONLY_WARNS, "emulate": precision == "32-true" and not strategy.get("gathers"), **more}
    run = on_trainer if road == "trainer" else on_fabric
    return run(kind, loss_of, make_model, precision, accumulates, strategy, options, **of_run)
