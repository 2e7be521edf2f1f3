"""``policy="auto"`` allows TF32 in the training step, except where the program has turned it off."""

import inspect
import pickle
import warnings
from contextlib import contextmanager
from multiprocessing import context

import pytest
import torch
from torch._inductor import compile_fx

from lightning_precision_guard import (
    Policy,
    PrecisionGuard,
    PrecisionGuardPlugin,
    _flags,
    precision_policy,
    strict_fp32,
)
from tests.adapters.fabric import loops
from tests.helpers import Healthy, batch, fit, loader, make_trainer

pytestmark = [pytest.mark.usefixtures("free_flags"), pytest.mark.filterwarnings("ignore:You defined a `validation_")]
needs_tree = pytest.mark.skipif(not _flags.HAS_TREE, reason="torch before 2.9 does not show this choice")
BOTH, NEITHER = {"matmul", "conv"}, set()


def allowed():
    flags = _flags.read()
    return {switch for switch in BOTH if getattr(flags, switch) == "tf32"}


class Witness(Healthy):
    """Notes where TF32 is allowed in each part of its last batch."""

    def __init__(self, **hooks):
        super().__init__()
        self.seen, self.in_step = {}, hooks.pop("in_step", lambda: None)
        for name, hook in hooks.items():
            setattr(self, name, lambda *args, hook=hook, **kwargs: hook())

    def forward(self, x):
        output = self.net(x)
        self.seen["step" if output.requires_grad else "validate"] = allowed()
        if output.requires_grad:
            output.register_hook(lambda gradient: self.seen.update(backward=allowed()))
        return output

    def training_step(self, batch, batch_idx):
        self.in_step()
        return self.loss(*batch)

    def on_before_optimizer_step(self, optimizer):
        self.seen["optimizer"] = allowed()


def training_with(switches):
    return {"step": switches, "backward": switches, "optimizer": NEITHER, "validate": NEITHER}


def run(statement):
    return lambda: exec(statement, {"torch": torch, "__name__": "program"})


TURNS_OFF = [
    pytest.param("torch.set_float32_matmul_precision('highest')", {"conv"}, marks=needs_tree),
    pytest.param("torch.backends.cuda.matmul.allow_tf32 = False", {"conv"}, marks=needs_tree),
    pytest.param("torch.backends.cuda.matmul.fp32_precision = 'ieee'", {"conv"}, marks=needs_tree),
    pytest.param("torch.backends.cudnn.conv.fp32_precision = 'ieee'", {"matmul"}, marks=needs_tree),
    ("torch.backends.cudnn.allow_tf32 = False", {"matmul"}),
]


@pytest.mark.parametrize("statement", ["pass", "torch.set_float32_matmul_precision('high')"])
def test_tf32_is_for_the_training_step_alone(statement):
    run(statement)()
    before, model = _flags.snapshot(), Witness()
    assert fit(model, PrecisionGuard(), validate=True) == []
    assert (model.seen, _flags.snapshot()) == (training_with(BOTH), before)


@pytest.mark.parametrize(("statement", "left"), TURNS_OFF)
def test_a_switch_that_is_off_at_the_start_stays_off_and_the_start_line_says_so(statement, left, caplog):
    run(statement)()
    with caplog.at_level("INFO"):
        assert fit(model := Witness(), PrecisionGuard(), validate=True) == []
    assert model.seen == training_with(left)
    name = "matmuls" if left == {"conv"} else "convolutions"
    assert f"TF32 stays off for {name}, as the program has turned it off" in caplog.text


@pytest.mark.parametrize("hook", ["setup", "on_train_start", "on_train_epoch_start", "in_step"])
@pytest.mark.parametrize(("statement", "left"), TURNS_OFF)
def test_so_does_one_that_is_turned_off_during_the_run(statement, left, hook, caplog):
    with caplog.at_level("INFO"):
        assert fit(model := Witness(**{hook: run(statement)}), PrecisionGuard(), validate=True) == []
    assert model.seen == training_with(left)
    assert caplog.text.count("as the program has turned it off") == 1


def test_turning_it_on_during_the_run_does_not_reach_what_is_unchecked():
    model = Witness(on_train_batch_start=run("torch.set_float32_matmul_precision('high')"))
    assert fit(model, PrecisionGuard(), validate=True) == []
    assert model.seen == training_with(BOTH)


def test_a_policy_that_the_user_gives_keeps_its_meaning():
    torch.set_float32_matmul_precision("highest")
    fit(model := Witness(), PrecisionGuard("tf32-train"), validate=True)
    assert model.seen == training_with(BOTH)


@contextmanager
def exact_matmuls():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    yield
    torch.set_float32_matmul_precision(before)


@contextmanager
def restores_more_than_it_sets():
    matmul, cudnn = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    yield
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = cudnn


@pytest.mark.parametrize(
    "block", [exact_matmuls, restores_more_than_it_sets, lambda: torch.backends.cudnn.flags(enabled=False)]
)
def test_a_block_that_puts_the_flags_back_is_no_choice(block):
    def use_block():
        with block():
            pass

    fit(model := Witness(on_train_epoch_start=use_block), PrecisionGuard(), validate=True)
    assert model.seen == training_with(BOTH)


def saves_and_restores():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("hook", ["on_validation_start", "in_step"])
def test_nor_is_a_function_that_does(hook, caplog):
    with caplog.at_level("INFO"):
        fit(model := Witness(**{hook: saves_and_restores}), PrecisionGuard(), validate=True, max_epochs=2)
    assert model.seen == training_with(BOTH)
    assert "from step" not in caplog.text


@contextmanager
def without_tf32():
    with exact_matmuls(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("block", [lambda: precision_policy("fp32"), strict_fp32, without_tf32])
def test_a_strict_block_around_the_step_and_backward_holds(block):
    with PrecisionGuardPlugin() as guard:
        fabric = loops.make_fabric(guard)
        with block():
            model, _ = loops.set_up(fabric, witness := Witness())
            fabric.backward(loops.healthy_loss(model, *batch()))
        assert witness.seen == {"step": NEITHER, "backward": NEITHER}
        fabric.backward(loops.healthy_loss(model, *batch()))
        assert witness.seen == {"step": BOTH, "backward": BOTH}


def test_the_flags_of_another_guard_are_not_the_programs_choice():
    torch.backends.cudnn.allow_tf32 = False
    with PrecisionGuardPlugin():
        fit(model := Witness(), PrecisionGuard(), validate=True)
    assert model.seen == training_with({"matmul"})


def test_a_spawned_process_keeps_the_choice_of_its_parent():
    with precision_policy(Policy(conv="fp32")):
        context.set_spawning_popen(object())
        try:
            sent = pickle.dumps(PrecisionGuard())
        finally:
            context.set_spawning_popen(None)
    fit(model := Witness(), pickle.loads(sent), validate=True)
    assert model.seen == training_with({"matmul"})


def test_a_block_cannot_have_the_policy():
    with pytest.raises(ValueError, match="'auto' needs a PrecisionGuard"):
        precision_policy("auto")


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_optimizer_step_keeps_the_flags_and_the_checks():
    class Compiled(Witness):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
            return optimizer

        forward = torch.compiler.disable(Witness.forward)
        on_before_optimizer_step = torch.compiler.disable(Witness.on_before_optimizer_step)

    try:
        fit(model := Compiled(), guard := PrecisionGuard(), validate=True, precision="bf16-mixed")
    finally:
        torch.compiler.reset()
    assert model.seen == training_with(BOTH)
    assert [check.step for check in guard.report.checks if check.stage == "train"] == [0, 1, 2]
    assert guard.report.skipped == []


@pytest.mark.skipif("warnings.warn" not in inspect.getsource(compile_fx._warn_tf32_disabled), reason="it only logs")
def test_inductors_advice_to_turn_tf32_on_is_hidden_during_the_run(monkeypatch):
    def advise():
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
            compile_fx._warn_tf32_disabled.__wrapped__()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(PrecisionGuard()).fit(Witness(on_validation_start=advise), loader(), loader())
        assert not any("TensorFloat32" in str(item.message) for item in caught)
        advise()
    assert "TensorFloat32" in str(caught[-1].message)
