"""The plugin's life: the policy, Fabric's precisions, logging, bad input and what is left behind."""

import copy
import csv
import gc
import io
import logging
import weakref

import lightning as L
import pytest
import torch
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.utilities.throughput import _plugin_to_compute_dtype

from lightning_precision_guard import (
    PrecisionDivergenceWarning,
    PrecisionGuardPlugin,
    PrecisionGuardWarning,
    strict_fp32,
)
from tests.adapters.fabric.loops import (
    FragileNetwork,
    Rows,
    fingerprint,
    fragile_loss,
    healthy_loss,
    make_fabric,
    network,
    run,
    set_up,
    tf32_allowed,
    train,
)
from tests.helpers import batch, guard_warnings, tf32_plugin

PRECISIONS = ["32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true"]


def test_the_policy_holds_from_setup_until_restore():
    guard = PrecisionGuardPlugin("tf32")
    fabric = make_fabric(guard)
    assert not tf32_allowed()
    fabric.setup(network())
    assert tf32_allowed()
    guard.restore()
    guard.restore()
    assert not tf32_allowed()


def test_a_with_block_gives_the_flags_back_after_an_exception():
    with pytest.raises(KeyError), PrecisionGuardPlugin("tf32"):  # noqa: PT012
        assert tf32_allowed()
        raise KeyError
    assert not tf32_allowed()


def test_a_model_used_after_restore_does_not_start_the_guard_again():
    guard, model = run()
    checks = len(guard.report.checks)
    guard.watch(healthy_loss)(model, *batch())
    assert not tf32_allowed()
    assert len(guard.report.checks) == checks


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_training_is_bit_identical_to_stock_fabric(precision, watch):
    fabric = make_fabric(precision=precision)
    stock = set_up(fabric, network())
    train(fabric, *stock)
    expected = fingerprint(*stock)
    with PrecisionGuardPlugin("inherit", precision, check_every_n_steps=1) as guard:
        fabric = make_fabric(guard)
        parts = set_up(fabric, network())
        train(fabric, *parts, guard.watch(healthy_loss) if watch else healthy_loss)
    assert fingerprint(*parts) == expected
    assert [check.step for check in guard.report.checks] == ([0, 1, 2, 3] if "16" in precision else [])


def test_the_shadow_does_not_change_a_run_on_tf32():
    with guard_warnings():
        off, on = (fingerprint(run(fragile_loss, shadow=shadow, on_divergence="warn")[1]) for shadow in (False, True))
    assert off == on


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true"])
def test_plain_backward_works_where_it_does_in_stock_fabric(precision):
    with PrecisionGuardPlugin(precision=precision, emulate=True) as guard:
        model = make_fabric(guard).setup(network())
        guard.watch(healthy_loss)(model, *batch()).backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize(("word", "dtype"), [("bf16-true", torch.bfloat16), (64, torch.float64), (32, torch.float32)])
def test_fabrics_helpers_see_the_precision(word, dtype):
    with PrecisionGuardPlugin(precision=word) as guard:
        fabric = make_fabric(guard)
        with fabric.init_module():
            assert network()[0].weight.dtype == dtype
        with fabric.init_tensor():
            assert torch.ones(1).dtype == dtype
        assert _plugin_to_compute_dtype(fabric.strategy.precision) == dtype


def scaled_fabric():
    return L.Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024.0)))


def test_a_gradient_scaler_is_used_in_checks_and_left_alone():
    def tiny_loss(model, x, y):
        return healthy_loss(model, x, y) * 1e-5

    fabric = scaled_fabric()
    stock = set_up(fabric, network())
    train(fabric, *stock, tiny_loss)
    expected = fingerprint(*stock), fabric.strategy.precision.state_dict()
    fabric = scaled_fabric()
    with PrecisionGuardPlugin("inherit").attach(fabric) as guard:
        parts = set_up(fabric, network())
        train(fabric, *parts, guard.watch(tiny_loss))
    assert (fingerprint(*parts), guard.scaler.state_dict()) == expected
    assert max(check.grad_error for check in guard.report.checks) < 0.05

    fabric.save("state.ckpt", {"guard": guard})
    resumed, fabric = PrecisionGuardPlugin("inherit"), scaled_fabric()
    fabric.load("state.ckpt", {"guard": resumed})
    with resumed.attach(fabric):
        assert resumed.scaler.state_dict() == expected[1]


def test_attach_serves_after_setup_and_restore_takes_it_off():
    fabric = make_fabric()
    model, optimizer = set_up(fabric, FragileNetwork())
    before = dict(vars(fabric.strategy.precision)), dict(vars(fabric.strategy))
    guard = tf32_plugin(emulate=True, strict_modules="variance").attach(fabric)
    assert tf32_allowed()
    train(fabric, model, optimizer, guard.watch(healthy_loss))
    guard.restore()
    assert [check.step for check in guard.report.checks] == [0, 1, 2]
    assert (vars(fabric.strategy.precision), vars(fabric.strategy)) == before
    with guard:
        train(fabric, model, optimizer, steps=1)
    assert guard.report.checks[-1].step == 4


def test_the_plugin_alone_logs_its_state_to_a_csv_file():
    logger = CSVLogger(".")
    run(watch=False, loggers=logger)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        first = next(csv.DictReader(file))
    expected = {"tf32_matmul": 1, "tf32_conv": 1, "tf32_active": 1, "emulated": 1, "diverged": 0}
    assert {name: float(first[f"precision/{name}"]) for name in expected} == expected


def test_watch_logs_both_curves():
    logger = Rows()
    guard, _ = run(loggers=logger)
    for name in ("loss", "loss_fp32", "loss_error", "grad_error"):
        assert logger.values(name) == [getattr(check, name) for check in guard.report.checks]


def test_a_healthy_run_prints_a_start_line_and_a_closing_line(caplog, monkeypatch):
    for name in ("lightning", "lightning.pytorch"):
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    with caplog.at_level(logging.INFO):
        run()
    line, closing = dict.fromkeys(message for message in caplog.messages if "PrecisionGuard" in message)
    assert line.endswith("shadow on")
    assert "done, no divergence; 3 checks (3 train)" in closing


def test_a_disabled_guard_gives_only_the_precision():
    with PrecisionGuardPlugin(precision="bf16-true", enabled=False, strict_stages="train") as guard:
        fabric = make_fabric(guard)
        model, optimizer = set_up(fabric, network())
        train(fabric, model, optimizer, guard.watch(fragile_loss))
        assert not tf32_allowed()
    assert next(model.parameters()).dtype == torch.bfloat16
    assert not guard.report.checks


def test_the_standalone_fabric_takes_the_plugin():
    standalone = pytest.importorskip("lightning_fabric")
    with PrecisionGuardPlugin(precision="bf16-mixed") as guard:
        fabric = standalone.Fabric(accelerator="cpu", plugins=[guard])
        with pytest.warns(PrecisionDivergenceWarning):
            train(fabric, *set_up(fabric, FragileNetwork()), guard.watch(healthy_loss))
    assert [culprit.name for culprit in guard.report.culprits] == ["variance"]


def test_a_deep_copy_of_the_model_stays_in_the_run():
    with tf32_plugin(emulate=True) as guard:
        average = copy.deepcopy(make_fabric(guard).setup(network()))
        with torch.no_grad():
            average(batch()[0])
    assert [check.stage for check in guard.report.checks] == ["validate"]


def test_a_saved_model_holds_nothing_of_the_guard():
    file = io.BytesIO()
    with PrecisionGuardPlugin(precision="bf16-mixed") as guard:
        model = make_fabric(guard).setup(network()).eval()
        torch.save(model, file)
    assert b"precision_guard" not in file.getvalue()
    file.seek(0)
    assert torch.load(file, weights_only=False)(batch()[0]).equal(model(batch()[0]))


def test_a_deep_copy_of_the_guard_is_a_guard_of_its_own():
    original = PrecisionGuardPlugin(emulate=True)
    with copy.deepcopy(original) as guard:
        make_fabric(guard).setup(network())(batch()[0])
    assert (len(guard.report.checks), len(original.report.checks)) == (1, 0)


def test_earlier_folds_are_freed_and_later_ones_checked():
    models = []
    with PrecisionGuardPlugin(emulate=True, check_every_n_steps=1) as guard:
        fabric = make_fabric(guard)
        for _ in range(3):
            model, optimizer = set_up(fabric, network())
            models.append(weakref.ref(model.module))
            train(fabric, model, optimizer, guard.watch(healthy_loss))
            del model, optimizer
            gc.collect()
        gc.collect()
        assert models[0]() is None
    assert len(guard.report.checks) >= 10


def test_one_guard_serves_one_fabric_after_another():
    with PrecisionGuardPlugin(emulate=True) as guard:
        for steps in (3, 2):
            fabric = make_fabric(guard)
            train(fabric, *set_up(fabric, network()), steps=steps)
    assert [check.step for check in guard.report.checks] == [0, 1]


def test_a_flag_changed_by_other_code_is_reported():
    with PrecisionGuardPlugin("fp32") as guard:
        model = make_fabric(guard).setup(network())
        torch.set_float32_matmul_precision("high")
        with pytest.warns(PrecisionGuardWarning, match=r"test_plugin\.py:\d+ changed matmul"):
            model(batch()[0])


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: PrecisionGuardPlugin(precision="bf17"), ValueError, "bf17.*bf16-mixed"),
        (lambda: PrecisionGuardPlugin("bf16-mixed"), ValueError, "bf16-mixed.*tf32"),
        (lambda: PrecisionGuardPlugin().watch(torch.ones(())), TypeError, "takes a function"),
        (lambda: PrecisionGuardPlugin().attach(network()), TypeError, "takes a Fabric"),
        (lambda: PrecisionGuardPlugin().set_epoch("1"), ValueError, "epoch='1'"),
        (lambda: PrecisionGuardPlugin().set_epoch(-1), ValueError, "epoch=-1"),
        (lambda: PrecisionGuardPlugin().load_state_dict({}), ValueError, "saved state"),
        (lambda: PrecisionGuardPlugin(precision="bf16-true").attach(make_fabric()), ValueError, "to Fabric alone"),
        (lambda: PrecisionGuardPlugin().attach(make_fabric(PrecisionGuardPlugin())), ValueError, "Keep one"),
        (lambda: run(strict_modules="nope"), ValueError, "'nope' matches no submodule"),
        (lambda: run(strict_functions="tests.helpers.nope"), ValueError, "nope"),
    ],
)
def test_a_mistake_is_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_a_second_guard_cannot_attach():
    fabric = make_fabric()
    with PrecisionGuardPlugin().attach(fabric), pytest.raises(ValueError, match="Keep one"):
        PrecisionGuardPlugin().attach(fabric)


def test_csv_rows_without_a_step_keep_their_numbers():
    logger = CSVLogger(".")
    with PrecisionGuardPlugin(emulate=True) as guard:
        fabric = make_fabric(guard, loggers=logger)
        parts = set_up(fabric, network())
        for step in range(5):
            train(fabric, *parts, steps=1, first=step)
            fabric.log("own", 1)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows if row["own"]] == list("01234")
    assert [row["step"] for row in rows if row["precision/loss_fp32"]] == list("0124")


def test_two_guards_that_end_out_of_turn_leave_marks_as_they_were():
    first = PrecisionGuardPlugin(precision="bf16-true").__enter__()
    set_up(make_fabric(first), network())
    with PrecisionGuardPlugin(precision="bf16-true") as second:
        set_up(make_fabric(second), network())
        first.restore()
    with guard_warnings() as told:
        assert strict_fp32(torch.square)(torch.ones(2)).dtype == torch.float32
    assert told == []
