"""What the scenes of a job share. A scene is a function whose result a test reads."""

import os
import pickle
import re
import time
import traceback
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from lightning.fabric.strategies import DDPStrategy as FabricDDP
from lightning.pytorch.strategies import DDPStrategy

from lightning_precision_guard import PrecisionDivergenceError, PrecisionGuard, PrecisionGuardPlugin
from tests.adapters.fabric.loops import (
    Rows,
    fingerprint,
    healthy_loss,
    make_fabric,
    network,
    set_up,
    tf32_allowed,
    train,
)
from tests.helpers import Healthy, guard_warnings, loader, make_trainer, variance_by_moments

TIMEOUT = timedelta(seconds=120)
ONLY_WARNS = {"policy": "tf32", "on_divergence": "warn", "emulate": True}
BARE = {"policy": "auto", "on_divergence": "auto"}


def perform(scenes):
    """The variable SCENES, a regular expression, picks some of them."""
    for name, scene in scenes.items():
        if not re.match(os.environ.get("SCENES", ""), name):
            continue
        start = time.monotonic()
        try:
            result = scene()
        except Exception:
            result = traceback.format_exc()
        Path(f"{name}.{rank()}.pickle").write_bytes(pickle.dumps(result))
        print(f"{name} took {time.monotonic() - start:.1f} s", flush=True)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def fragile_on_rank_1(model, x, y):
    difference = model(x) - y
    return (variance_by_moments(difference) if rank() == 1 else difference).square().mean()


class Model(Healthy):
    def __init__(self, loss_of=healthy_loss):
        super().__init__()
        self.net, self.loss_of = network(), loss_of

    def loss(self, x, y):
        return self.loss_of(self, x, y)

    def on_train_end(self):
        self.tf32_at_end = tf32_allowed()


def fit(model, *, trainer=(), ckpt_path=None, validate=False, **options):
    """Four steps of a Trainer on two ranks."""
    guard, logger, error = PrecisionGuard(**{**ONLY_WARNS, **options}), Rows(), None
    settings = {"strategy": DDPStrategy(timeout=TIMEOUT), "devices": 2, "logger": logger, **dict(trainer)}
    trainer = make_trainer(guard, *settings.pop("callbacks", ()), **settings)
    with guard_warnings() as told:
        try:
            trainer.fit(model, loader(8), loader(4) if validate else None, ckpt_path=ckpt_path)
        except PrecisionDivergenceError as raised:
            error = str(raised)
    bits = fingerprint(model, trainer.optimizers[0])
    return outcome(guard, logger, told, error=error, bits=bits, tf32=getattr(model, "tf32_at_end", None))


def loop(loss_of=healthy_loss, *, body=None, make_model=network, strategy=None, watch=True, **options):
    """The same for Fabric. ``body(run)`` takes the place of the four steps."""
    logger, error = Rows(), None
    with guard_warnings() as told, PrecisionGuardPlugin(**{**ONLY_WARNS, **options}) as guard:
        fabric = make_fabric(guard, strategy=strategy or FabricDDP(timeout=TIMEOUT), devices=2, loggers=logger)
        fabric.launch()
        if strategy:
            model = fabric.setup_module(make_model())
            optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters()))
        else:
            model, optimizer = set_up(fabric, make_model())
        run = SimpleNamespace(guard=guard, fabric=fabric, model=model, optimizer=optimizer)
        run.train = lambda steps=4: train(fabric, model, optimizer, guard.watch(loss_of) if watch else loss_of, steps)
        try:
            value = body(run) if body else run.train()
        except PrecisionDivergenceError as raised:
            value, error = None, str(raised)
        tf32 = tf32_allowed()
    return outcome(guard, logger, told, error=error, bits=fingerprint(model, optimizer), tf32=tf32, value=value)


def outcome(guard, logger, told, **more):
    assert not tf32_allowed()
    return SimpleNamespace(report=guard.report, logger=logger, told=[str(warning) for warning in told], **more)


def off_and_on(run):
    """A scene played without the shadow, and with a check at every step."""

    def scene():
        off, on = run(shadow=False), run(check_every_n_steps=1)
        on.is_unchanged = off.bits == on.bits and off.logger.users_rows == on.logger.users_rows
        return on

    return scene
