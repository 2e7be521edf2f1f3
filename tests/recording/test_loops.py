"""A loop of the user's own has its loss checked from a recording, with no watched function."""

import copy
import gc
import itertools
import os
import runpy
import threading
import weakref
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_precision_guard import LoopGuard, PrecisionDivergenceWarning, strict_fp32
from lightning_precision_guard._recording.recorder import Recorder
from lightning_precision_guard._report.summary import passes
from tests.adapters.fabric.loops import Rows, fingerprint, make_fabric, network, set_up
from tests.helpers import (
    FragileFunction,
    Healthy,
    Variance,
    batch,
    guard_warnings,
    nan_if_rounded,
    needs_torchscript,
    tf32_plugin,
    variance_by_moments,
)


def square(x):
    return x.square().mean()


def fragile(x):
    return variance_by_moments(x).square().mean()


def train(iteration, make_model=network, steps=3, loggers=None, **options):
    """Runs ``iteration(fabric, model, x, y)``, which calls backward. Returns the report, the warnings and the bits."""
    with guard_warnings() as told, tf32_plugin(**{"emulate": True, **options}) as guard:
        fabric = make_fabric(guard, loggers=loggers)
        model, optimizer = set_up(fabric, make_model())
        for step in range(steps):
            optimizer.zero_grad()
            iteration(fabric, model, *batch(seed=step))
            optimizer.step()
    return guard.report, told, fingerprint(model, optimizer)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class ReversedWithoutACopy(Reversed):
    @staticmethod
    def forward(x, unused=None):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


reverse = Reversed.apply
reverse_without_a_copy = ReversedWithoutACopy.apply


def plain(finish):
    return lambda fabric, model, x, y: fabric.backward(finish(model(x) - y))


def with_random_draws(finish):
    def iteration(fabric, model, x, y):
        error = nn.functional.dropout(model(x) - y, 0.2)
        own = torch.Generator().manual_seed(int(torch.randint(100, ())))
        fabric.backward(finish(error + torch.randn(error.shape, generator=own) + torch.rand_like(error)))

    return iteration


def with_writes(finish):
    def iteration(fabric, model, x, y):
        error = model(x).clone()
        error[:, :4] -= y[:, :4]
        y.mul_(0.5)
        error.sub_(y)
        fabric.backward(finish(error))

    return iteration


def with_accumulation(finish):
    def iteration(fabric, model, x, y):
        for part, target in zip(x.chunk(2), y.chunk(2), strict=True):
            fabric.backward(finish(model(part) - target) / 2)

    return iteration


def with_two_backward_passes(finish):
    def iteration(fabric, model, x, y):
        fabric.backward(square(model(x) - y))
        fabric.backward(finish(model(y) - x))

    return iteration


def with_a_given_gradient(finish):
    def iteration(fabric, model, x, y):
        error = model(x) - y
        fabric.backward(error, gradient=(finish(error) * error).detach())

    return iteration


def with_a_gradient_penalty(finish):
    def iteration(fabric, model, x, y):
        x.requires_grad_()
        error = model(x) - y
        [slope] = torch.autograd.grad(error.sum(), x, create_graph=True)
        fabric.backward(finish(error) + square(slope))

    return iteration


def with_a_custom_function(finish):
    return lambda fabric, model, x, y: fabric.backward(finish(Reversed.apply(model(x)) - y))


def with_a_custom_function_bound_earlier(finish):
    return lambda fabric, model, x, y: fabric.backward(finish(reverse(model(x)) - y))


def with_a_custom_function_that_returns_its_input(finish):
    return lambda fabric, model, x, y: fabric.backward(finish(reverse_without_a_copy(model(x)) - y))


def with_a_checkpoint(finish, reentrant=False):
    return lambda fabric, model, x, y: fabric.backward(checkpoint(finish, model(x) - y, use_reentrant=reentrant))


def with_a_reentrant_checkpoint(finish):
    return with_a_checkpoint(finish, reentrant=True)


class Image(torch.Tensor):
    pass


def with_a_tensor_subclass(finish):
    return lambda fabric, model, x, y: fabric.backward(finish(model(x).as_subclass(Image) - y))


def with_a_call_in_evaluation_mode(finish):
    def iteration(fabric, model, x, y):
        first = model.eval()(x)
        second = model.train()(3 * y + 1)
        fabric.backward(finish(first - second))

    return iteration


def with_plain_backward(finish):
    return lambda fabric, model, x, y: finish(model(x) - y).backward()


def with_a_default_device(finish):
    def iteration(fabric, model, x, y):
        with torch.device("cpu"):
            error = model(x) - y
        fabric.backward(finish(error))

    return iteration


def with_operators_that_a_dispatch_mode_changes(finish):
    def iteration(fabric, model, x, y):
        error = model(x) - y
        fabric.backward(finish(error) + 0.01 * torch.linalg.svdvals(error).sum() + error.tanh().prod(1).mean())

    return iteration


ITERATIONS = [
    plain,
    with_random_draws,
    with_writes,
    with_accumulation,
    with_two_backward_passes,
    with_a_given_gradient,
    with_a_gradient_penalty,
    with_a_custom_function,
    with_a_custom_function_bound_earlier,
    with_a_custom_function_that_returns_its_input,
    with_a_checkpoint,
    with_a_reentrant_checkpoint,
    with_a_tensor_subclass,
    with_a_call_in_evaluation_mode,
    with_plain_backward,
    with_a_default_device,
    with_operators_that_a_dispatch_mode_changes,
]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("make_iteration", ITERATIONS)
def test_a_healthy_loop_is_checked_in_silence_and_keeps_its_bits(make_iteration, precision):
    if precision != "32-true" and make_iteration in (with_a_gradient_penalty, with_plain_backward):
        pytest.skip("Fabric itself refuses such a backward pass under mixed precision")
    report, told, bits = train(make_iteration(square), precision=precision)
    assert (told, report.skipped, report.unchecked) == ([], [], [])
    assert {check.step for check in report.checks} == {0, 1, 2}
    assert all(check.grad_error > 0 for check in report.checks)
    assert bits == train(make_iteration(square), precision=precision, shadow=False)[2]


@pytest.mark.parametrize("make_iteration", ITERATIONS)
def test_a_fault_in_the_loss_has_its_line_named_and_pinned(make_iteration):
    report, [warning], _ = train(make_iteration(fragile), steps=5, on_divergence="pin")
    assert "pinned variance_by_moments" in str(warning)
    assert "@ average" in report.sites[0].source
    assert (report.checks[-1].step, report.checks[-1].suspicious) == (4, False)


def test_both_curves_are_logged():
    logger = Rows()
    train(plain(fragile), steps=1, loggers=logger, on_divergence="pin")
    assert logger.values("loss")[0] > 10 * logger.values("loss_fp32")[0]


def test_no_code_of_the_loop_runs_twice():
    calls = []
    train(lambda fabric, model, x, y: fabric.backward(square(calls.append(None) or model(x) - y)))
    assert len(calls) == 3


def test_the_default_policy_judges_the_loss_as_it_ran_in_fp32():
    def iteration(fabric, model, x, y):
        error = model(x) - y
        fabric.backward(square(error) * variance_by_moments(error.detach()).mean())

    assert train(iteration, policy="auto")[1] == []
    assert train(iteration, policy="tf32")[0].diverged


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_marked_code_is_strict_in_the_recording_too(precision):
    marked = strict_fp32(fragile)

    def iteration(fabric, model, x, y):
        with fabric.autocast():
            loss = marked(model(x) - y)
        fabric.backward(loss)

    report, told, _ = train(iteration, precision=precision)
    assert (told, report.unchecked, len(report.checks)) == ([], [], 3)


def test_the_loops_own_autocast_is_checked_and_pinned():
    def iteration(fabric, model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            loss = fragile(model(x) - y)
        fabric.backward(loss)

    report, [warning], _ = train(iteration, policy="fp32", on_divergence="pin")
    assert "under bf16" in str(warning)
    assert [check.suspicious for check in report.checks] == [True, False, False]


def test_a_loss_that_tf32_makes_nan_is_named_and_left_out():
    _, [warning], _ = train(plain(lambda error: square(error) + nan_if_rounded(error).sum()), on_divergence="pin")
    assert "pinned nan_if_rounded" in str(warning)


class Stateful(nn.Module):
    """Its call changes what the next one computes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8), n_power_iterations=1)
        self.register_buffer("memory", torch.zeros(8))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        result = self.calls * self.layer(x) + self.memory
        self.memory.add_(1)
        return result


class WithAThread(nn.Linear):
    def forward(self, x):
        thread = threading.Thread(target=int)
        thread.start()
        thread.join()
        return super().forward(x)


class WithASideLoss(nn.Linear):
    def forward(self, x):
        result = super().forward(x)
        self.side_loss = square(result @ self.weight)
        return result


def seeded(cls):
    return lambda: (torch.manual_seed(0), cls(8, 8))[1]


@pytest.mark.parametrize(
    ("make_model", "checked"),
    [
        (Stateful, [0, 1, 2]),
        (lambda: torch.compile(network(), backend="aot_eager"), [0, 1, 2]),
        # The first recording finds that it has to look inside the module.
        (seeded(WithAThread), [1, 2]),
        (seeded(WithASideLoss), [1, 2]),
    ],
)
def test_unusual_models_are_checked_and_keep_their_bits(make_model, checked):
    def iteration(fabric, model, x, y):
        fabric.backward(square(model(x) - y) + getattr(model, "side_loss", 0))

    report, told, bits = train(iteration, make_model)
    assert (told, report.unchecked, [check.step for check in report.checks]) == ([], [], checked)
    assert bits == train(iteration, make_model, shadow=False)[2]


def test_a_fault_inside_the_model_is_blamed_on_its_submodule():
    report, _, _ = train(plain(square), lambda: nn.Sequential(network(), Variance()), on_divergence="pin")
    assert [culprit.name for culprit in report.culprits] == ["1"]
    assert not report.checks[-1].suspicious


def scripted_fragile(x):
    shifted = x + 300
    average = x.new_full((x.shape[1], 1), 1 / x.shape[1])
    return ((shifted * shifted) @ average - (shifted @ average) ** 2).square().mean()


@needs_torchscript
def test_a_scripted_loss_is_one_entry():
    report, _, _ = train(plain(torch.jit.script(scripted_fragile)))
    assert report.diverged


def test_what_a_recording_cannot_see_is_named_with_its_line():
    def iteration(fabric, model, x, y):
        error = model(x) - y
        hidden = torch.func.vmap(lambda row: row @ row)(error)
        fabric.backward(square(error) + hidden.mean())

    report, told, _ = train(iteration)
    assert (told, len(report.checks)) == ([], 3)
    [gap] = report.unchecked
    assert f"test_loops.py:{iteration.__code__.co_firstlineno + 3}" in gap


def test_a_recording_that_does_not_give_the_real_loss_does_not_count():
    def iteration(fabric, model, x, y):
        error = model(x) - y
        weights = torch.ones(8)
        np.copyto(weights.numpy(), 5)
        fabric.backward(square(error * weights))

    report, told, _ = train(iteration)
    assert report.checks == []
    assert "does not give the step's result" in str(told[0])
    assert "training loss" in report.unchecked[0]


@pytest.mark.parametrize(("make_model", "diverges"), [(Healthy, False), (FragileFunction, True)])
def test_a_training_step_that_the_loop_calls_is_checked(make_model, diverges):
    report, _, _ = train(lambda fabric, model, x, y: fabric.backward(model.training_step((x, y), 0)), make_model)
    assert (len(report.checks), report.diverged, report.unchecked) == (3, diverges, [])


@pytest.mark.parametrize("fragile_half", ["critic", "generator", None])
def test_each_loss_of_a_gan_is_checked(fragile_half):
    def run(**options):
        with guard_warnings() as told, tf32_plugin(emulate=True, **options) as guard:
            fabric = make_fabric(guard)
            generator, generator_optimizer = set_up(fabric, network())
            critic, critic_optimizer = set_up(fabric, network())
            finish = {half: fragile if half == fragile_half else square for half in ("critic", "generator")}
            for step in range(5):
                real, noise = batch(seed=step)
                critic_optimizer.zero_grad()
                fabric.backward(square(critic(real) - 1))
                fake = generator(noise)
                fabric.backward(finish["critic"](critic(fake.detach())))
                critic_optimizer.step()
                generator_optimizer.zero_grad()
                fabric.backward(finish["generator"](critic(fake) - 1))
                generator_optimizer.step()
        return guard.report, told, fingerprint(generator) + fingerprint(critic)

    report, told, bits = run()
    assert (report.diverged, len(told), report.unchecked) == (bool(fragile_half), bool(fragile_half), [])
    assert bits == run(shadow=False)[2]


SCRIPT = """
import lightning as L, torch
from lightning_precision_guard import PrecisionGuardPlugin

with PrecisionGuardPlugin("tf32", emulate=True, on_divergence="pin") as guard:
    fabric = L.Fabric(accelerator="cpu", plugins=[guard])
    net = torch.nn.Linear(3, 3)
    net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 1e-3))
    for step in range(4):
        x = torch.rand(32, 3)
        a = 100 + net(x)
        b = 100 + x
        products = a @ b.T
        loss = (a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * products).min(1).values.mean()
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
"""


@pytest.mark.parametrize("is_in_function", [False, True])
def test_a_line_of_the_running_loop_is_named_and_the_run_falls_back(is_in_function):
    text = SCRIPT
    if is_in_function:
        text = "def main():" + SCRIPT.replace("\n", "\n    ") + "return guard, loss\nguard, loss = main()\n"
    Path("train.py").write_text(text)
    L.seed_everything(0)
    with guard_warnings() as told:
        names = runpy.run_path(str(Path("train.py").resolve()), run_name="__main__")
    report = names["guard"].report
    assert [site.source for site in report.sites] == ["products = a @ b.T"]
    assert "put the line under `with strict_fp32():`" in str(*told)
    assert "falling back" in str(*told)
    assert [pin.scope.kind for pin in report.pins] == ["model"]
    assert 0 < names["loss"] < 3


def test_loop_guard_records_too_with_its_scaler():
    def run(finish):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        with guard_warnings() as told, LoopGuard(model, optimizer, policy="tf32", emulate=True) as guard:
            for step in range(3):
                x, y = batch(seed=step)
                optimizer.zero_grad()
                scaler.scale(finish(model(x) - y)).backward()
                scaler.step(optimizer)
                scaler.update()
        return guard.report, told

    report, told = run(square)
    assert (told, report.unchecked, len(report.checks)) == ([], [], 3)
    assert report.checks[0].loss < 5
    assert isinstance(run(fragile)[1][0], PrecisionDivergenceWarning)


def test_a_step_that_is_not_due_runs_under_no_mode():
    modes = []

    def iteration(fabric, model, x, y):
        error = model(x) - y
        modes.append(torch._C._len_torch_function_stack())
        fabric.backward(square(error))

    train(iteration, steps=6)
    assert modes == [1, 1, 1, 0, 1, 0]


def test_a_loop_that_never_runs_backward_keeps_no_batches():
    batches = []
    with tf32_plugin(emulate=True) as guard:
        model, _ = set_up(make_fabric(guard), network())
        for _ in range(64):
            x = copy.deepcopy(batch()[0])
            batches.append(weakref.ref(x))
            square(model(x))
        gc.collect()
        assert sum(reference() is not None for reference in batches) <= 10


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_a_validation_that_adds_up_its_losses_does_not_have_its_batches_kept(grad_mode):
    batches = []
    most_alive = 0
    with guard_warnings() as told, tf32_plugin(emulate=True) as guard:
        fabric = make_fabric(guard)
        model = fabric.setup(network())  # The guard sees no update, which would end the recording.
        fabric.backward(square(model(batch()[0])))
        total = 0
        for _ in range(64):
            target = torch.zeros(1).expand(2**23)  # It counts as 32 MB.
            batches.append(weakref.ref(target))
            with grad_mode():
                total = total + square(model(batch()[0]) - target[:8]).detach()
            most_alive = max(most_alive, sum(reference() is not None for reference in batches))
    assert (told, guard.report.unchecked) == ([], [])
    assert most_alive <= 10


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_worker_that_is_forked_during_a_recording_records_nothing(monkeypatch):
    seen = []
    call_function = Recorder.call_function
    monkeypatch.setattr(Recorder, "call_function", lambda *args: seen.append(os.getpid()) or call_function(*args))

    def collate(items):
        torch.ones(1)
        return os.getpid() in seen

    with tf32_plugin(emulate=True) as guard:
        model, _ = set_up(make_fabric(guard), network())
        model(batch()[0])
        loader = torch.utils.data.DataLoader([0], collate_fn=collate, num_workers=1, multiprocessing_context="fork")
        assert [collate([]), *loader] == [True, False]


def test_an_optimizer_that_steps_inside_backward_leaves_no_mode_behind():
    with tf32_plugin(emulate=True) as guard:
        fabric = make_fabric(guard)
        model, optimizer = set_up(fabric, network())
        next(model.parameters()).register_post_accumulate_grad_hook(lambda weight: optimizer.step())
        for step in range(3):
            fabric.backward(square(model(batch(seed=step)[0])))
    assert torch._C._len_torch_function_stack() == 0
    assert "training loss" in guard.report.unchecked[0]


def test_a_recording_that_another_thread_ends_leaves_no_mode_behind():
    def loop():
        for step in range(3):
            fabric.backward(square(model(batch(seed=step)[0])))
            optimizer.step()

    with tf32_plugin(emulate=True) as guard:
        fabric = make_fabric(guard)
        model, optimizer = set_up(fabric, network())
        model(batch()[0])
        thread = threading.Thread(target=loop)
        thread.start()
        thread.join()
    assert torch._C._len_torch_function_stack() == 0
    assert [check.step for check in guard.report.checks] == [1, 2]


def with_a_rare_loss(finish):
    """Its second loss comes in steps 3, 7, 11 and so on, none of which is due."""
    steps = itertools.count()

    def iteration(fabric, model, x, y):
        fabric.backward(square(model(x) - y))
        if next(steps) % 4 == 3:
            fabric.backward(finish(model(y) - x))

    return iteration


def with_a_rare_branch(finish):
    steps = itertools.count()

    def iteration(fabric, model, x, y):
        if next(steps) % 4 == 3:
            error = model(y) - x
            loss = finish(error)
        else:
            loss = square(model(x) - y)
        fabric.backward(loss)

    return iteration


@pytest.mark.parametrize("make_iteration", [with_a_rare_loss, with_a_rare_branch])
def test_a_loss_that_the_schedule_misses_is_checked_when_it_next_comes(make_iteration):
    report, told, bits = train(make_iteration(square), steps=12)
    assert (told, report.unchecked, [check.step for check in report.checks]) == ([], [], [0, 1, 2, 4, 7, 8])
    assert bits == train(make_iteration(square), steps=12, shadow=False)[2]
    assert train(make_iteration(fragile), steps=12)[0].diverged


def test_a_loss_that_was_never_compared_is_named_although_another_was():
    iteration = with_a_rare_loss(square)
    report, _, _ = train(iteration, steps=4)
    line = iteration.__code__.co_firstlineno + 3
    assert report.unchecked == [f"a training loss whose backward pass is at test_loops.py:{line}"]
    assert not passes(report)


def test_a_compiled_loss_that_hides_the_model_does_not_count_as_compared():
    compiled = torch.compile(square, backend="aot_eager")
    report, told, _ = train(plain(lambda error: compiled(error) / 2), precision="bf16-mixed", emulate=False)
    assert report.checks == []
    assert "such as a compiled function" in str(told[0])
    assert "training loss" in report.unchecked[0]


@pytest.mark.parametrize("finish", [square, fragile])
def test_the_work_behind_the_weights_of_a_functional_call_is_checked(finish):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with guard_warnings(), LoopGuard(model, optimizer, policy="tf32", emulate=True) as guard:
        for step in range(3):
            x, y = batch(seed=step)
            inner_loss = finish(model(x) - y)
            [slope] = torch.autograd.grad(inner_loss, model.weight, create_graph=True)
            adapted = {"weight": model.weight - 0.05 * slope}
            optimizer.zero_grad()
            square(torch.func.functional_call(model, adapted, (y,)) - x).backward()
            optimizer.step()
    assert (guard.report.diverged, guard.report.unchecked) == (finish is fragile, [])
    assert guard.report.checks[0].step == 0


def test_the_gradient_of_an_input_may_be_used_and_then_zeroed():
    def iteration(fabric, model, x, y):
        attack = torch.zeros_like(x, requires_grad=True)
        fabric.backward(square(model(x + attack) - y))
        attack.data += 1000 * attack.grad
        attack.grad.zero_()
        fabric.backward(square(model(x + attack) - y))

    report, told, _ = train(iteration, seeded(nn.Linear))
    assert (told, [check.step for check in report.checks]) == ([], [0, 0, 1, 1, 2, 2])
