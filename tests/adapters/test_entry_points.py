"""The guard's whole job, through each way in that the other tests touch only in part."""

import sys

import lightning_fabric
import pytest
import pytorch_lightning
import torch

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
from lightning_precision_guard.cli import PrecisionGuardCLI
from tests.adapters.fabric.loops import Rows, healthy_loss, set_up, train
from tests.helpers import FragileModule, guard_warnings, loader, make_trainer
from tests.test_cli import QUIET, Model, StandaloneModel

pytestmark = [
    pytest.mark.filterwarnings("ignore:You defined a `validation_step`"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:(pytorch_)?lightning"),
]


class StandaloneRows(Rows, pytorch_lightning.loggers.Logger):
    pass


def through_cli(logger, **options):
    flags = [f"--precision_guard.{name}={value}" for name, value in options.items()]
    settings = {"trainer_defaults": QUIET, "seed_everything_default": False, "save_config_callback": None}
    cli = PrecisionGuardCLI(Model, args=flags, run=False, **settings)
    cli.trainer.logger = logger
    cli.trainer.fit(cli.model)
    return next(callback for callback in cli.trainer.callbacks if isinstance(callback, PrecisionGuard)), cli.model


def through_standalone_trainer(logger, **options):
    guard, model = PrecisionGuard(**options), StandaloneModel()
    pytorch_lightning.Trainer(callbacks=guard, **{**QUIET, "logger": logger}).fit(model)
    return guard, model


def through_standalone_fabric(logger, **options):
    with PrecisionGuardPlugin(**options) as guard:
        fabric = lightning_fabric.Fabric(accelerator="cpu", plugins=[guard], loggers=logger)
        inner = FragileModule()
        model = torch.nn.Sequential()
        model.net, model.variance = inner.net, inner.variance
        train(fabric, *set_up(fabric, model), guard.watch(healthy_loss))
    return guard, model


def through_compile(logger, **options):
    torch.compiler.reset()
    guard, model = PrecisionGuard(**options), FragileModule()
    make_trainer(guard, logger=logger).fit(torch.compile(model, backend="aot_eager"), loader())
    return guard, model


@pytest.fixture(params=[through_cli, through_standalone_trainer, through_standalone_fabric, through_compile])
def run(request, monkeypatch, free_flags):
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def run(**options):
        logger = StandaloneRows()
        with guard_warnings() as told:
            guard, model = request.param(logger, emulate=True, check_every_n_steps=1, **options)
        return guard.report, logger, told, [weight.tolist() for weight in model.parameters()]

    return run


def test_each_entry_point_sets_the_policy_and_logs_it(run):
    logged = {policy: run(policy=policy, shadow=False)[1].values("tf32_active") for policy in ("tf32", "fp32")}
    assert logged == {"tf32": [1], "fp32": [0]}


def test_each_entry_point_warns_unmarked_and_is_silent_marked(run):
    report, logger, told, _ = run()
    assert (len(told), [culprit.name for culprit in report.culprits]) == (1, ["variance"])
    assert min(logger.values("loss_error")) > 0.1
    report, logger, told, _ = run(strict_modules="variance")
    assert (told, len(report.checks)) == ([], 4)
    assert 0 < max(logger.values("loss_error")) < 0.1


def test_each_entry_point_pins_the_culprit(run):
    _, logger, told, weights = run(on_divergence="pin")
    assert (len(told), logger.values("pinned")[-1]) == (1, 1)
    assert weights == run(strict_modules="variance", shadow=False)[3] != run(shadow=False)[3]
