"""LoopGuard, in loops of plain PyTorch."""

import copy
import io
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_precision_guard import LoopGuard, PrecisionDivergenceError, PrecisionDivergenceWarning, Report
from tests.adapters.fabric.loops import FragileNetwork, fingerprint, fragile_loss, healthy_loss, network, tf32_allowed
from tests.helpers import batch, factorised, guard_warnings, nan_if_rounded


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-4)


def train(model, optimizer, loss_of, steps=4, first=0):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        loss_of(model, *batch(seed=step)).backward()
        optimizer.step()


def run(loss_of=healthy_loss, make_model=network, *, watch=True, steps=4, **options):
    """Returns the guard, the fingerprint of the trained model, and the guard's warnings."""
    model = make_model()
    optimizer = adam(model)
    with guard_warnings() as told, LoopGuard(model, optimizer, **{"emulate": True, **options}) as guard:
        train(model, optimizer, guard.watch(loss_of) if watch else loss_of, steps)
    return guard, fingerprint(model, optimizer), told


def test_a_healthy_loop_is_checked_in_silence_and_keeps_its_bits(capsys):
    guard, bits, told = run(steps=5)
    assert told == []
    assert [check.step for check in guard.report.checks] == [0, 1, 2, 4]
    assert all(0 < check.grad_error < 0.01 for check in guard.report.checks)
    start, closing = capsys.readouterr().err.splitlines()
    assert "shadow on" in start
    assert "no divergence" in closing
    assert bits == run(steps=5, shadow=False)[1]
    assert bits != run(steps=5, policy="fp32")[1]


def test_the_default_policy_allows_tf32_in_the_step_and_its_backward_only():
    model = network()
    optimizer = adam(model)
    seen = {}
    model[0].weight.register_hook(lambda gradient: seen.update(backward=tf32_allowed()))
    model[0].register_forward_hook(lambda *_: seen.update({torch.is_grad_enabled(): tf32_allowed()}))
    optimizer.register_step_pre_hook(lambda *_: seen.update(optimizer=tf32_allowed()))
    with LoopGuard(model, optimizer, shadow=False):
        train(model, optimizer, healthy_loss, steps=1)
        seen.update(between=tf32_allowed())
        with torch.no_grad():
            model(batch()[0])
    assert seen == {True: True, "backward": True, "optimizer": False, "between": False, False: False}


def test_the_default_reaction_names_the_line_and_ends_as_fp32():
    guard, bits, [warning] = run(fragile_loss)
    assert isinstance(warning, PrecisionDivergenceWarning)
    assert [culprit.name for culprit in guard.report.culprits] == ["variance_by_moments"]
    assert "@ average" in guard.report.sites[0].source
    assert bits == run(fragile_loss, policy="fp32")[1]
    assert Report.load("precision_report.json").diverged


@pytest.mark.parametrize(
    "marks", [{"strict_modules": "variance"}, {"strict_functions": "tests.helpers.Variance.forward"}]
)
def test_a_mark_by_name_ends_the_fault(marks):
    assert run(make_model=FragileNetwork)[0].report.diverged
    guard, _, told = run(make_model=FragileNetwork, **marks)
    assert (told, len(guard.report.checks)) == ([], 3)


def test_a_pin_cures_and_the_log_function_gets_both_curves():
    rows = []
    guard, _, [warning] = run(fragile_loss, on_divergence="pin", log=lambda values, step: rows.append((step, values)))
    assert "pinned variance_by_moments" in str(warning)
    assert [check.suspicious for check in guard.report.checks] == [True, False, False]
    step, last = rows[-1]
    assert (step, last["precision/pinned"], last["precision/tf32_active"]) == (2, 1, 1)
    assert last["precision/loss"] == pytest.approx(last["precision/loss_fp32"], rel=0.05)


def test_raise_stops_the_loop():
    with pytest.raises(PrecisionDivergenceError, match="variance_by_moments"):
        run(fragile_loss, on_divergence="raise")


def test_a_step_that_tf32_makes_raise_is_taken_again():
    def loss_of(model, x, y):
        loss_of.calls += 1
        return healthy_loss(model, x, y) + factorised(model(x), 30 if loss_of.calls > 3 else 0)

    loss_of.calls = 0
    _, _, [warning] = run(loss_of, steps=5)
    assert "The step is taken again" in str(warning)


@pytest.mark.parametrize("watch", [True, False])
def test_a_loss_that_tf32_makes_nan_is_not_applied(watch):
    model = network()
    optimizer = adam(model)
    steps = []

    def loss_of(model, x, y):
        return healthy_loss(model, x, y) + nan_if_rounded(model(x), is_fragile=len(steps) == 3).sum()

    optimizer.register_step_post_hook(lambda *_: steps.append(None))
    with guard_warnings() as told, LoopGuard(model, optimizer, policy="tf32", emulate=True) as guard:
        train(model, optimizer, guard.watch(loss_of) if watch else loss_of, steps=6)
    assert "The batch is left out of the update" in str(told[0])
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_loop_that_calls_only_submodules_is_told_to_watch():
    _, _, [warning] = run(lambda model, x, y: model[0](x).sum(), watch=False)
    assert "guard.watch" in str(warning)


def test_several_models_and_optimizers_count_one_step():
    models = [network(), network()]
    optimizers = [adam(model) for model in models]
    with LoopGuard(models, optimizers, emulate=True) as guard:
        loss_of = guard.watch(healthy_loss)
        for _ in range(3):
            for model, optimizer in zip(models, optimizers, strict=True):
                train(model, optimizer, loss_of, steps=1)
    assert guard.state_dict()["step"] == 3


def test_without_an_optimizer_the_guard_finds_the_one_that_trains_the_model():
    class Subclassed(torch.optim.SGD):
        def step(self):
            return super().step()

    model = network()
    other = nn.Linear(8, 8)
    with LoopGuard(model, emulate=True) as guard:
        train(other, torch.optim.SGD(other.parameters()), healthy_loss, steps=2)
        optimizer = Subclassed(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        train(model, optimizer, guard.watch(healthy_loss), steps=3)
        scheduler.step()
    assert guard.state_dict()["step"] == 3


def test_lbfgs_and_checkpointing_keep_their_bits():
    def trained(shadow):
        model = network()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        x, y = batch()

        def closure():
            optimizer.zero_grad()
            loss = (checkpoint(model, x.clone().requires_grad_(), use_reentrant=True) - y).square().mean()
            loss.backward()
            return loss

        with LoopGuard(model, optimizer, emulate=True, shadow=shadow) as guard:
            for _ in range(2):
                optimizer.step(guard.watch(closure))
        return fingerprint(model), len(guard.report.checks)

    assert trained(shadow=True) == (trained(shadow=False)[0], 2)


@pytest.mark.parametrize("has_scaler", [True, False])
def test_fp16_gradients_are_judged_with_the_loops_own_scaler(has_scaler):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    optimizer = adam(model)
    scaler = torch.amp.GradScaler("cpu", enabled=has_scaler)
    with guard_warnings(), LoopGuard(model, optimizer) as guard:
        loss_of = guard.watch(lambda x, y: 1e-7 * (model(x).float() - y).square().mean())
        for step in range(5):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(*batch(seed=step))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert not guard.report.checks[0].suspicious
    assert guard.report.diverged is not has_scaler


def test_a_compiled_model_is_checked():
    guard, _, [warning] = run(make_model=lambda: torch.compile(FragileNetwork(), backend="eager"), watch=False)
    assert isinstance(warning, PrecisionDivergenceWarning)
    assert [culprit.target for culprit in guard.report.culprits] == ["variance"]


def test_the_schedule_and_a_cure_outlast_a_checkpoint():
    guard, _, _ = run(fragile_loss, on_divergence="pin")
    torch.save(guard.state_dict(), file := io.BytesIO())
    model = network()
    optimizer = adam(model)
    resumed = LoopGuard(model, optimizer, emulate=True, on_divergence="pin", schedule={0: "tf32", 1: "fp32"})
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    with guard_warnings() as told, resumed:
        train(model, optimizer, resumed.watch(fragile_loss), steps=1, first=4)
        assert tf32_allowed()
        resumed.set_epoch(1)
        assert not tf32_allowed()
    assert told == []
    assert (resumed.report.checks[-1].step, resumed.report.checks[-1].suspicious) == (4, False)


def test_it_leaves_nothing_in_the_model_its_copies_or_torch():
    model = network()
    optimizer = adam(model)
    patched = (type(model).__call__, torch.autograd.backward, torch.amp.GradScaler.scale)
    with LoopGuard(model, optimizer, emulate=True) as guard:
        loss_of = guard.watch(healthy_loss)
        train(model, optimizer, loss_of, steps=1)
        assert b"precision_guard" not in pickle.dumps((copy.deepcopy(model), optimizer))
    assert (type(model).__call__, torch.autograd.backward, torch.amp.GradScaler.scale) == patched
    assert "__call__" not in vars(type(model))
    train(model, optimizer, loss_of, steps=2)
    assert (guard.state_dict()["step"], len(guard.report.checks)) == (1, 1)


def test_a_disabled_guard_does_nothing(capsys):
    guard, bits, _ = run(fragile_loss, enabled=False)
    assert (guard.report.checks, capsys.readouterr().err) == ([], "")
    assert bits == run(fragile_loss, policy="fp32")[1]


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: LoopGuard("net"), TypeError, "model='net' is not valid"),
        (lambda: LoopGuard([]), TypeError, r"model=\[\] is not valid"),
        (lambda: LoopGuard(network(), "adam"), TypeError, "optimizer='adam' is not valid"),
        (lambda: LoopGuard(network(), log="wandb"), TypeError, "log='wandb' is not valid"),
        (lambda: LoopGuard(network(), policy="fast"), ValueError, "'tf32-train'"),
        (lambda: run(strict_modules="missing"), ValueError, "missing"),
    ],
)
def test_bad_input_is_named(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_it_cannot_be_entered_twice():
    with LoopGuard(network()) as guard, pytest.raises(RuntimeError, match="already"):
        guard.__enter__()


def test_a_second_guard_is_refused_while_the_first_is_open():
    model = network()
    second = LoopGuard(network())
    with LoopGuard(model, emulate=True) as first:
        with pytest.raises(RuntimeError, match="Another LoopGuard is open"), second:
            pass
        train(model, adam(model), first.watch(healthy_loss), steps=3)
    assert len(first.report.checks) == 3
    with second:
        pass


def test_an_optimizer_that_takes_over_in_the_block_is_followed():
    model = network()
    first = adam(model)
    with LoopGuard(model, first, emulate=True) as guard:
        loss_of = guard.watch(healthy_loss)
        train(model, first, loss_of, steps=1)
        train(model, torch.optim.SGD(model.parameters()), loss_of, steps=9)
    assert [check.step for check in guard.report.checks] == [0, 1, 2, 4, 8]


def test_a_guard_that_was_given_the_wrong_model_says_that_it_saw_nothing(capsys):
    model = network()
    with LoopGuard(network(), emulate=True):
        train(model, adam(model), healthy_loss)
    assert "neither the model nor a watched function was called" in capsys.readouterr().err


def test_a_model_whose_parent_class_is_guarded_too_takes_one_step_in_a_call():
    class Parent(nn.Linear):
        pass

    class Child(Parent):
        def __call__(self, x):
            return super().__call__(x)

    model = Child(8, 1)
    with LoopGuard([Parent(8, 1), model], emulate=True) as guard:
        model(torch.randn(16, 8)).sum().backward()
    assert {check.step for check in guard.report.checks} == {0}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_made_in_the_block_goes_on_with_the_copied_model(clone):
    model = network()
    optimizer = adam(model)
    with LoopGuard(model, optimizer, emulate=True) as guard:
        train(model, optimizer, guard.watch(healthy_loss), steps=3)
        model, optimizer, copied = clone((model, optimizer, guard))
    with copied:
        train(model, optimizer, healthy_loss, steps=2, first=3)
    assert [check.step for check in copied.report.checks] == [0, 1, 2, 4]
    assert len(guard.report.checks) == 3


SCRIPT = Path(__file__).with_name("plain_script.py")


def test_lightning_is_never_imported():
    done = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["rank=0", "culprit=spread", "pins=1", "same_bits=True", "lightning=False"]
    assert done.stderr.count("lightning_precision_guard:0: PrecisionDivergenceWarning") == 1


def test_under_torchrun_a_fault_on_one_rank_is_cured_on_all():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*command, "--nproc-per-node=2", SCRIPT], capture_output=True, text=True, check=True)
    lines = sorted(re.findall(r"rank=.*", done.stdout))  # Some releases of gloo print there too.
    assert lines == [f"rank={rank} culprit=spread pins=1 same_bits=True lightning=False" for rank in (0, 1)]
    assert done.stderr.count("differs from FP32 at step 0 on rank 1") == 1


def test_the_run_command_sums_it_up():
    command = [sys.executable, "-m", "lightning_precision_guard", "run", "--check", SCRIPT]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert Report.load("precision_report.json").culprits[0].name == "spread"
