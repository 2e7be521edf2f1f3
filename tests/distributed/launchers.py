"""A script that spawns and forks. The scenes run in the parent, and test_launchers.py reads them."""

import csv
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from lightning.fabric.strategies import DDPStrategy as FabricDDP
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from torch.multiprocessing import ProcessRaisedException
from torch.utils.data import DataLoader, TensorDataset

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
from tests.adapters.fabric.loops import make_fabric, network, set_up, tf32_allowed, train
from tests.distributed.stage import TIMEOUT, Model, fragile_on_rank_1, perform
from tests.helpers import batch, make_trainer

TOP_LEVEL = PrecisionGuardPlugin(emulate=True, on_divergence="pin")
UNCHECKED = {"shadow": False, "strict_functions": "tests.helpers.variance_by_moments"}


@TOP_LEVEL.watch
def top_level_loss(model, x, y):
    return fragile_on_rank_1(model, x, y)


def loader(batches):
    """With no generator of its own, which torch cannot send to a spawned process."""
    return DataLoader(TensorDataset(*batch(16 * batches)), batch_size=16)


def weights(model):
    return [tensor.tolist() for tensor in model.state_dict().values()]


def make_logger():
    return CSVLogger(tempfile.mkdtemp(), version=0, flush_logs_every_n_steps=1)


def launched(guard, logger, launch):
    value = error = None
    try:
        value = launch()
    except ProcessRaisedException as raised:
        error = str(raised)
    files = Path(logger.save_dir).rglob("metrics.csv")
    rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    return SimpleNamespace(report=guard.report, rows=rows, value=value, error=error, tf32=tf32_allowed())


def on_trainer(method, **options):
    guard, model = PrecisionGuard(emulate=True, **options), Model(fragile_on_rank_1)
    trainer = make_trainer(
        guard, strategy=DDPStrategy(start_method=method, timeout=TIMEOUT), devices=2, logger=make_logger()
    )
    return launched(guard, trainer.logger, lambda: trainer.fit(model, loader(8)) or weights(model))


def main(fabric, guard):
    model, optimizer = set_up(fabric, network())
    train(fabric, model, optimizer, guard.watch(fragile_on_rank_1) if guard else top_level_loss)
    return weights(model)


def on_fabric(method, attach=False, **options):
    guard = PrecisionGuardPlugin(emulate=True, **options) if options else TOP_LEVEL
    fabric = make_fabric(
        None if attach else guard,
        strategy=FabricDDP(start_method=method, timeout=TIMEOUT),
        devices=2,
        loggers=make_logger(),
    )

    def launch():
        with guard.attach(fabric) if attach else guard:
            return fabric.launch(main, guard if options else None)

    return launched(guard, fabric.logger, launch)


def fit_then_validate():
    guard, model = PrecisionGuard("tf32", emulate=True), Model()
    trainer = make_trainer(guard, strategy=DDPStrategy(start_method="fork", timeout=TIMEOUT), devices=2)
    trainer.fit(model, loader(8))
    return launched(guard, make_logger(), lambda: trainer.validate(model, loader(4), verbose=False))


SCENES = {
    "trainer-fork-unchecked": partial(on_trainer, "fork", **UNCHECKED),
    "trainer-fork": partial(on_trainer, "fork", on_divergence="pin"),
    "trainer-fork-raise": partial(on_trainer, "fork", on_divergence="raise"),
    "trainer-fork-twice": fit_then_validate,
    "fabric-fork-unchecked": partial(on_fabric, "fork", **UNCHECKED),
    "fabric-fork": partial(on_fabric, "fork", on_divergence="pin"),
    "fabric-fork-raise": partial(on_fabric, "fork", on_divergence="raise"),
    "trainer-spawn": partial(on_trainer, "spawn", on_divergence="pin"),
    "trainer-spawn-raise": partial(on_trainer, "spawn", on_divergence="raise"),
    "fabric-spawn": partial(on_fabric, "spawn"),
    "fabric-spawn-raise": partial(on_fabric, "spawn", attach=True, on_divergence="raise"),
}

if __name__ == "__main__":
    perform(SCENES)
