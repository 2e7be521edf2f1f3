"""Runs a module with the shadow on and off, and takes down everything that either run could have changed."""

import dataclasses
import random
from collections import deque
from collections.abc import Mapping

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_precision_guard import in_shadow, keep_writes
from lightning_precision_guard._replay.replayer import Replayer
from lightning_precision_guard._replay.step import Call, Position, Step, StepPrecision
from lightning_precision_guard._utils.distributed import RankGroup
from tests.helpers import Healthy, guard_warnings, loader, make_trainer, tf32_guard, variance_by_moments

STEPS = 3


class Subject(Healthy):
    """With ``fragile`` set its loss diverges, so that the second opinions and the search replay it too."""

    fragile = False

    def loss(self, x, y):
        error = self(x) - y
        return (variance_by_moments(error) if self.fragile else error).square().mean()


class ListLogger(Logger):
    name, version = "list", 0

    def __init__(self):
        super().__init__()
        self.rows, self.experiment = [], []

    def log_metrics(self, metrics, step=None):
        if row := {name: value for name, value in metrics.items() if not name.startswith("precision/")}:
            self.rows.append((step, row))

    def log_hyperparams(self, params):
        pass


def frozen(value, seen=None):
    """A description of a value and all that it holds, equal only for equal bits."""
    seen = {} if seen is None else seen
    if isinstance(value, (type(None), bool, int, float, str, bytes)):
        return repr(value)
    if id(value) in seen:
        return "seen"
    seen[id(value)] = value
    if isinstance(value, torch.Tensor):
        if nn.parameter.is_lazy(value):
            return "lazy"
        data = value.detach().to_dense().resolve_conj().cpu().clone(memory_format=torch.contiguous_format)
        gradient = frozen(value.grad, seen) if value.is_leaf else "inner"
        bits = data.reshape(-1).view(torch.uint8).numpy().tobytes()
        return str(value.dtype), tuple(value.shape), bits, value.requires_grad, gradient, frozen(vars(value), seen)
    if isinstance(value, np.ndarray):
        return value.shape, frozen(value.tolist(), seen)
    if isinstance(value, torch.Generator):
        return frozen(value.get_state(), seen)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, Mapping):
        return [(key if isinstance(key, str) else None, frozen(item, seen)) for key, item in value.items()]
    if isinstance(value, (list, tuple, deque)):
        return [frozen(item, seen) for item in value]
    if isinstance(value, set):
        return sorted(map(repr, value))
    if dataclasses.is_dataclass(value):
        return [frozen(getattr(value, field.name), seen) for field in dataclasses.fields(value)]
    if isinstance(value, (L.Trainer, RemovableHandle, type)) or not hasattr(value, "__dict__"):
        return type(value).__name__
    return frozen(vars(value), seen)


def random_streams():
    return frozen((torch.get_rng_state(), np.random.get_state(), random.getstate()))


@dataclasses.dataclass
class Run:
    module: L.LightningModule
    report: object
    warnings: list
    state: dict


def run(make_module, *, shadow, fragile=False, datamodule=None, callbacks=list, data=None, **options):
    """Without ``precision`` it runs under emulated TF32."""
    module, logger = make_module(), ListLogger()
    module.fragile = fragile
    L.seed_everything(0, verbose=False)
    guard = tf32_guard(shadow=shadow, check_every_n_steps=1, emulate="precision" not in options)
    if options.get("plugins"):
        del options["precision"]
        options["plugins"] = options["plugins"]()
    others, datamodule = callbacks(), datamodule and datamodule()
    options = {"max_epochs": 1, "limit_train_batches": STEPS, "limit_val_batches": 1, "log_every_n_steps": 1, **options}
    trainer = make_trainer(guard, *others, logger=logger, **options)
    loaders = () if datamodule else (data or loader(8), data or loader(2))
    with guard_warnings() as told:
        trainer.fit(module, *loaders, datamodule=datamodule)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    state = {
        "module": module,
        "class": {name: value for name, value in vars(type(module)).items() if isinstance(value, list)},
        "outside": getattr(module, "outside", dict)(),
        "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "scaler": scaler and scaler.state_dict(),
        "logged": (logger.rows, logger.experiment),
        "metrics": {name: value for name, value in trainer.callback_metrics.items() if "precision/" not in name},
        "progress": (trainer.global_step, trainer.should_stop, trainer.fit_loop.state_dict()),
        "company": (datamodule, others),
    }
    state = {name: frozen(value) for name, value in state.items()}
    return Run(module, guard.report, told, {**state, "random": random_streams()})


def run_without_trace(make_module, **options):
    """Returns the run that had the shadow on, having found it bit-identical with one that had it off."""
    off, on = run(make_module, shadow=False, **options), run(make_module, shadow=True, **options)
    changed = [name for name in off.state if on.state[name] != off.state[name]]
    assert not changed, f"the checks changed {changed}"
    return on


def counting_replays(act):
    """Returns ``act`` with a list, which gets an item each time that a replay has run it to its end."""
    finished = []

    def counted(*args):
        result = act(*args)
        if in_shadow():
            with keep_writes():
                finished.append(1)
        return result

    return counted, finished


def replayer(function, *args, modules=(), device="cpu", half=None, **call_options):
    call = Call(function, args, **call_options)
    step = Step(call, Position("train"), list(modules), torch.device(device), StepPrecision(half))
    return Replayer(step, RankGroup())
