import csv
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.tuner import Tuner

from lightning_precision_guard import Report
from tests.helpers import FragileFunction, Healthy, fit, guard_warnings, loader, make_trainer, tf32_guard

STATE = ("tf32_matmul", "tf32_conv", "tf32_active", "emulated", "diverged")
READINGS = ("loss", "loss_fp32", "loss_error", "grad_error", "metric_error")


def read_csv(logger):
    series = defaultdict(list)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        for row in csv.DictReader(file):
            for key in filter(row.get, row):
                series[key].append((int(row["step"]), float(row[key])))
    return series


def read_tensorboard(logger):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(logger.log_dir).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def read_mlflow(logger):
    client, run = logger.experiment, logger.run_id
    histories = {key: client.get_metric_history(run, key) for key in client.get_run(run).data.metrics}
    return {key: sorted((entry.step, entry.value) for entry in history) for key, history in histories.items()}


def read_wandb(logger):
    import json
    import struct

    from wandb.proto.wandb_internal_pb2 import Record

    folder = Path(logger.experiment.dir).parent
    logger.experiment.finish()
    data, position, payload, series = next(folder.glob("*.wandb")).read_bytes(), 7, b"", defaultdict(list)
    while position + 7 <= len(data):  # LevelDB's log format: blocks of 32 KiB, holding records or their fragments.
        if (room := 32768 - position % 32768) < 7:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        payload, position = payload + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):
            items, payload = Record.FromString(payload).history.item, b""
            row = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}
            for key, value in row.items():
                series[key].append((row["trainer/global_step"], value))
    return series


LOGGERS = {
    "csv": (CSVLogger, read_csv),
    "tensorboard": (TensorBoardLogger, read_tensorboard),
    "mlflow": (lambda folder: MLFlowLogger(tracking_uri=f"file:{folder}/mlruns"), read_mlflow),
    "wandb": (lambda folder: WandbLogger(save_dir=folder, offline=True), read_wandb),
}


@pytest.mark.parametrize("name", LOGGERS)
def test_values_can_be_read_back(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    make, read = LOGGERS[name]
    logger, guard = make(tmp_path), tf32_guard(emulate=True)
    fit(FragileFunction(), guard, validate=True, logger=logger)
    series = read(logger)
    assert {key for key in series if key.startswith("precision/")} == {f"precision/{key}" for key in STATE + READINGS}
    for key in READINGS[:4]:
        steps, values = zip(*series[f"precision/{key}"], strict=True)
        assert steps == (0, 1, 2)
        assert values == pytest.approx([getattr(check, key) for check in guard.report.checks[:3]])
    assert [value for _, value in series["precision/diverged"]] == [0, 1, 1, 1, 1]
    (saved,) = tmp_path.rglob("*precision_report.json")
    assert Report.load(saved).diverged


def test_users_metrics_and_hyperparameters_are_untouched(tmp_path):
    class Logging(Healthy):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()

        def loss(self, x, y):
            self.log("some_loss", loss := super().loss(x, y), on_step=True, on_epoch=True)
            return loss

    logged = []
    for guard in (tf32_guard(enabled=False), tf32_guard()):
        logger = CSVLogger(tmp_path)
        fit(Logging(), guard, validate=True, logger=logger, log_every_n_steps=1, max_epochs=2, precision="bf16-mixed")
        series = {key: rows for key, rows in read_csv(logger).items() if key != "step" and "precision/" not in key}
        logged.append((series, Path(logger.log_dir, "hparams.yaml").read_text()))
    assert guard.report.checks
    assert logged[0] == logged[1]


def test_state_is_logged_when_it_changes(tmp_path):
    logger, guard = CSVLogger(tmp_path), tf32_guard(schedule={1: "fp32"}, shadow=False, emulate=True)
    fit(Healthy(), guard, logger=logger, max_epochs=3)
    for key in STATE[:3]:
        assert read_csv(logger)[f"precision/{key}"] == [(0, 1), (4, 0)]


@pytest.mark.parametrize(("reaction", "key"), [("pin", "pinned"), ("fallback", "fallback")])
def test_cure_is_logged(tmp_path, reaction, key):
    logger = CSVLogger(tmp_path)
    fit(FragileFunction(), tf32_guard(emulate=True, on_divergence=reaction), logger=logger)
    series = read_csv(logger)
    assert (series[f"precision/{key}"][0][1], series[f"precision/{key}"][-1][1]) == (0, 1)
    assert series["precision/tf32_matmul"][-1][1] == (reaction == "pin")


@pytest.mark.parametrize(("model", "epochs"), [(FragileFunction, 1), (Healthy, 3)])
@pytest.mark.parametrize("key", ["diverged", "grad_error", "metric_error"])
def test_early_stopping_can_monitor_the_keys(model, epochs, key):
    stopper = EarlyStopping(f"precision/{key}", mode="max", stopping_threshold=0.5, patience=9)
    trainer = make_trainer(stopper, tf32_guard(emulate=True), max_epochs=3, num_sanity_val_steps=1)
    with guard_warnings():
        trainer.fit(model(), loader(), loader(1))
    assert trainer.current_epoch == epochs


def test_logger_that_raises_does_not_stop_training(tmp_path):
    class Picky(CSVLogger):
        def log_metrics(self, metrics, step=None):
            raise OSError("disk full")

    (warning,) = fit(Healthy(), tf32_guard(emulate=True), logger=Picky(tmp_path))
    assert "disk full" in str(warning)


@pytest.mark.parametrize("options", [{"barebones": True, "num_sanity_val_steps": None}, {"fast_dev_run": True}])
def test_bare_trainers_are_guarded(options):
    (warning,) = fit(FragileFunction(), tf32_guard(emulate=True), validate=True, **options)
    assert "differs from FP32" in str(warning)


def test_tuner_is_not_checked_and_the_fit_after_it_is():
    model, guard = Healthy(), tf32_guard(emulate=True)
    model.lr, model.batch_size = 1e-3, 4
    model.train_dataloader = lambda: loader(4, model.batch_size)
    model.validation_step = None
    trainer = make_trainer(guard)
    Tuner(trainer).lr_find(model, num_training=4, update_attr=False)
    Tuner(trainer).scale_batch_size(model, max_trials=2)
    assert guard.report.checks == []
    trainer.fit(model)
    assert [check.step for check in guard.report.checks] == [0, 1, 2]


def test_weight_averaging_is_unchanged_by_the_shadow():
    weights = []
    for shadow in (False, True):
        model, guard = Healthy(), tf32_guard(emulate=True, shadow=shadow, check_every_n_steps=1)
        model.net.append(torch.nn.BatchNorm1d(8))
        assert fit(model, guard, StochasticWeightAveraging(1e-2, swa_epoch_start=1), max_epochs=3) == []
        weights.append(model.state_dict())
    assert guard.report.checks
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_second_fit_goes_on_with_the_same_report():
    model, guard = Healthy(), tf32_guard(emulate=True)
    trainer = make_trainer(guard)
    trainer.fit(model, loader())
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, loader())
    assert [check.step for check in guard.report.checks] == [0, 1, 2, 4, 8]
