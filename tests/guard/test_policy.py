import copy
import logging
import pickle
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.tuner import Tuner

from lightning_precision_guard import Policy, PrecisionGuard, _flags, precision_state
from tests.helpers import FragileFunction, Healthy, fit, guard_warnings, loader, make_trainer, tf32_guard


class Spy(Healthy):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append((self.trainer.state.stage.value, self.current_epoch, str(_flags.read().policy)))
        return super().forward(x)


def start_lines(caplog):
    return list({id(r): r.getMessage() for r in caplog.records if r.getMessage().startswith("PrecisionGuard")}.values())


@pytest.fixture
def lines(caplog):
    loggers = [logging.getLogger(name) for name in ("lightning", "pytorch_lightning", "lightning_fabric")]
    loggers += [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    for logger in loggers:
        logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO):
        yield lambda: start_lines(caplog)
    for logger in loggers:
        logger.removeHandler(caplog.handler)


@pytest.mark.parametrize("entry", ["fit", "validate", "test", "predict"])
@pytest.mark.parametrize(
    ("policy", "expected"),
    [("tf32", "tf32"), ("HIGHEST", "fp32"), ("medium", "medium"), (Policy("tf32", "fp32"), "matmul=tf32, conv=fp32")],
)
def test_policy_holds_during_each_entry_point_only(entry, policy, expected):
    model, before = Spy(), _flags.snapshot()
    getattr(make_trainer(PrecisionGuard(policy)), entry)(model, loader())
    assert {policy for *_, policy in model.seen} == {expected}
    assert _flags.snapshot() == before


def test_disabled_guard_does_nothing(lines):
    model, guard = Spy(), PrecisionGuard(enabled=False, emulate=True)
    fit(model, guard)
    assert {policy for *_, policy in model.seen} == {str(_flags.read().policy)}
    assert (guard.report.checks, guard.state_dict(), lines()) == ([], {}, [])


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_batch_end", "on_before_backward", "on_fit_end"])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_flags_come_back_on_every_way_out(hook, error):
    model, before = Healthy(), _flags.snapshot()
    setattr(model, hook, mock.Mock(side_effect=error))
    with mock.patch("signal.signal"), pytest.raises((error, SystemExit)):
        fit(model, PrecisionGuard(emulate=True, strict_stages="train", strict_modules="net"))
    assert _flags.snapshot() == before
    assert "forward" not in vars(model.net)


def test_flags_come_back_when_another_callback_raises_in_on_exception():
    class Rude(L.Callback):
        def on_train_batch_end(self, *args):
            raise ValueError

        def on_exception(self, *args):
            raise KeyError

    before = _flags.snapshot()
    with pytest.raises(KeyError):
        fit(Healthy(), Rude(), PrecisionGuard())
    assert _flags.snapshot() == before


def test_flags_come_back_when_the_tuner_fails():
    model, before = Healthy(), _flags.snapshot()
    model.lr, model.on_before_backward = 1e-3, mock.Mock(side_effect=ValueError)
    with pytest.raises(ValueError):  # noqa: PT011
        Tuner(make_trainer(PrecisionGuard(emulate=True))).lr_find(model, loader(), num_training=3)
    assert _flags.snapshot() == before


def test_trainer_is_left_unpatched():
    trainer = make_trainer(PrecisionGuard(emulate=True, strict_stages="validate"))
    trainer.fit(Healthy(), loader(), loader())
    assert not {"_run_stage", "_teardown"} & vars(trainer).keys()
    assert "training_step" not in vars(trainer.strategy)
    assert "forward_context" not in vars(trainer.precision_plugin)


def test_healthy_run_prints_a_start_line_and_a_closing_line(lines):
    assert fit(Healthy(), tf32_guard(emulate=True), validate=True, num_sanity_val_steps=1) == []
    line, closing = lines()
    assert "done, no divergence; 4 checks (3 train, 1 validate)" in closing
    for part in ("policy 'tf32'", f"was '{_flags.read().policy}'", "cpu", "TF32 measured", "emulated", "shadow on"):
        assert part in line


def test_shadow_costs_nothing_where_nothing_rounds(lines):
    guard = PrecisionGuard("fp32", emulate=True)
    assert fit(FragileFunction(), guard) == []
    assert guard.report.checks == []
    assert "shadow off: nothing runs in reduced precision" in lines()[0]


def test_shadow_runs_on_tf32_hardware_even_if_the_probe_sees_none():
    guard = PrecisionGuard()
    with mock.patch("lightning_precision_guard._flags.device_state.has_tf32", return_value=True):
        fit(Healthy(), guard)
    assert guard.report.checks


@pytest.mark.usefixtures("free_flags")
@pytest.mark.parametrize(
    ("name", "value", "policy", "warns"),
    [
        ("NVIDIA_TF32_OVERRIDE", "0", "tf32", True),
        ("NVIDIA_TF32_OVERRIDE", "0", "fp32", False),
        ("NVIDIA_TF32_OVERRIDE", "1", "fp32", True),
        ("ONEDNN_DEFAULT_FPMATH_MODE", "BF16", "tf32", True),
        ("ONEDNN_DEFAULT_FPMATH_MODE", "strict", "tf32", False),
        ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1", "inherit", True),
        ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1", "fp32", False),
    ],
)
def test_environment_variables_are_told_once(monkeypatch, name, value, policy, warns):
    precision_state()  # oneDNN reads its variables at its first use, and would keep them for later tests.
    torch.set_float32_matmul_precision("high")
    monkeypatch.setenv(name, value)
    told = fit(Healthy(), PrecisionGuard(policy), validate=True)
    assert [name in str(warning) for warning in told] == [True] * warns


def test_flag_changed_by_other_code_is_told_with_its_line_and_then_watched():
    class Meddler(FragileFunction):
        def on_train_batch_end(self, *args):
            torch.set_float32_matmul_precision("high")

    guard, line = PrecisionGuard("fp32", emulate=True), Meddler.on_train_batch_end.__code__.co_firstlineno + 1
    told = fit(Meddler(), guard)
    assert f"{__file__}:{line} changed matmul from ieee to tf32" in str(told[0])
    assert len(told) == 2
    assert guard.report.diverged


def test_flag_changed_in_setup_under_a_strict_stage_is_told():
    class Meddler(Healthy):
        def setup(self, stage):
            torch.backends.cudnn.allow_tf32 = False

    (warning,) = fit(Meddler(), tf32_guard(strict_stages="validate"), validate=True)
    assert "conv from tf32 to ieee" in str(warning)


def test_schedule_changes_the_policy_by_epoch():
    model, guard = Spy(), PrecisionGuard("medium", schedule={1: "fp32", 3: "tf32"}, shadow=False)
    assert fit(model, guard, validate=True, max_epochs=4, num_sanity_val_steps=1) == []
    assert {(epoch, policy) for _, epoch, policy in model.seen} == {
        (0, "medium"),
        (1, "fp32"),
        (2, "fp32"),
        (3, "tf32"),
    }
    assert [(event.step, event.kind) for event in guard.report.events] == [
        (0, "start"),
        (4, "schedule"),
        (12, "schedule"),
    ]


@pytest.mark.parametrize("steps", [4, 6, 8])
def test_schedule_is_right_after_a_resume(steps):
    schedule = {0: "tf32", 1: "fp32", 2: "medium"}
    trainer = make_trainer(PrecisionGuard(schedule=schedule, shadow=False), max_steps=steps)
    trainer.fit(Spy(), loader())
    trainer.save_checkpoint("last.ckpt")
    model, guard = Spy(), PrecisionGuard(schedule=schedule, shadow=False)
    assert fit(model, guard, validate=True, ckpt_path="last.ckpt", max_epochs=3, num_sanity_val_steps=1) == []
    assert model.seen
    assert all(policy == schedule[epoch] for _, epoch, policy in model.seen)


def test_test_follows_the_policy_that_training_ended_with():
    model, trainer = Spy(), make_trainer(PrecisionGuard(schedule={1: "fp32", 2: "medium"}), max_epochs=2)
    with guard_warnings() as told:
        trainer.fit(model, loader())
        trainer.test(model, loader(), verbose=False)
    assert ({policy for stage, _, policy in model.seen if stage == "test"}, told) == ({"fp32"}, [])


def test_two_guards_fail_before_training():
    model = Spy()
    with pytest.raises(ValueError, match="2 PrecisionGuard callbacks"):
        fit(model, PrecisionGuard(), PrecisionGuard("fp32"))
    assert model.seen == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda guard: pickle.loads(pickle.dumps(guard))])
def test_used_guard_can_be_copied_without_its_model(duplicate):
    guard = PrecisionGuard(emulate=True)
    fit(Healthy(), guard)
    assert duplicate(guard).report.checks == guard.report.checks
    assert b"Linear" not in pickle.dumps(guard)


def test_costly_checks_are_told_once_in_a_long_run(lines):
    guard = PrecisionGuard(emulate=True, check_every_n_steps=1)
    with mock.patch("lightning_precision_guard._guard.cost._LONG_RUN_STEPS", 5):
        fit(Healthy(), guard, max_steps=12)
    assert ["check_every_n_steps" in line for line in lines()] == [False, True, False]
    assert 0.05 < guard.report.time_share < 1
