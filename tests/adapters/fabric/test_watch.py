"""What the shadow sees of a Fabric loop, and that it leaves the loop alone."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_precision_guard import PrecisionDivergenceWarning, PrecisionGuardPlugin, in_shadow, keep_writes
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
    train,
)
from tests.helpers import FragileModule, Variance, batch, guard_warnings, tf32_plugin, variance_by_moments

LOOP = SimpleNamespace()


@pytest.fixture
def guard():
    with tf32_plugin(emulate=True) as guard:
        yield guard


def test_a_module_that_is_not_trained_has_its_outputs_compared(guard):
    model = make_fabric(guard).setup(FragileNetwork())
    with pytest.warns(PrecisionDivergenceWarning, match="output error") as told:
        model(batch()[0])
    assert len(told) == 1
    assert [culprit.name for culprit in guard.report.culprits] == ["variance"]
    assert guard.report.checks[0].grad_error is None


@pytest.mark.parametrize("watch", [True, False])
def test_a_fault_in_the_loss_is_found(watch):
    with pytest.warns(PrecisionDivergenceWarning, match=r"cause: helpers\.py:\d+, in variance_by_moments"):
        guard, _ = run(fragile_loss, watch=watch, policy="tf32")
    assert guard.report.checks[0].grad_error > 1


def test_watch_decorates_functions_and_methods(guard):
    class Loop:
        @guard.watch
        def loss(self, model, x, *, y):
            """The loss."""
            return healthy_loss(model, x, y)

    x, y = batch()
    model = make_fabric(guard).setup(network().eval())
    loss = Loop().loss(model, x, y=y)
    assert (Loop.loss.__name__, Loop.loss.__doc__) == ("loss", "The loss.")
    assert [check.loss for check in guard.report.checks] == [loss.item()]


def test_watch_takes_a_loss_of_predictions(guard):
    model = make_fabric(guard).setup(network())
    x, y = batch()
    with pytest.warns(PrecisionDivergenceWarning):
        loss = guard.watch(lambda prediction: variance_by_moments(prediction - y).square().mean())(model(x))
    loss.backward()
    assert model.module[0].weight.grad.any()


def test_watch_takes_a_module(guard):
    fabric = make_fabric(guard)
    criterion = guard.watch(nn.MSELoss())
    train(fabric, *set_up(fabric, network()), lambda model, x, y: criterion(model(x), y), steps=1)
    assert guard.report.checks[-1].grad_error < 0.01


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_all_that_is_returned_is_compared(guard, mode):
    model = make_fabric(guard).setup(network().eval())

    @guard.watch
    def evaluate(x, y):
        return {"mse": healthy_loss(model, x, y), "spread": variance_by_moments(model(x)).mean().item()}

    with mode(), pytest.warns(PrecisionDivergenceWarning, match="validation under TF32.*\n.*spread"):
        evaluate(*batch())
    (check,) = guard.report.checks
    assert (check.stage, check.grad_error) == ("validate", None)
    assert check.metric_errors["output.mse"] < 0.01 < 1 < check.metric_errors["output.spread"]


def by_closure(fabric, model, optimizer):
    return lambda x, y: healthy_loss(model, x, y)


def by_global(fabric, model, optimizer):
    LOOP.model = model
    return lambda x, y: healthy_loss(LOOP.model, x, y)


def with_plain_backward(fabric, model, optimizer):
    def step(x, y):
        loss = healthy_loss(model, x, y)
        loss.backward()
        return loss.detach()

    return step


def whole_step(fabric, model, optimizer):
    LOOP.parts = fabric, model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scheduler = LOOP.parts[3]

    def step(x, y):
        fabric, model, optimizer, _ = LOOP.parts
        optimizer.zero_grad()
        loss = healthy_loss(model, x, y)
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=0.1)
        optimizer.step()
        scheduler.step()
        fabric.log("loss", loss)
        return loss.item()

    return step


@pytest.mark.parametrize("make_step", [by_closure, by_global, with_plain_backward, whole_step])
def test_any_shape_of_step_is_checked_and_left_alone(make_step):
    outcomes = []
    for shadow in (False, True):
        with PrecisionGuardPlugin(emulate=True, shadow=shadow, check_every_n_steps=1) as guard:
            logger = Rows()
            fabric = make_fabric(guard, loggers=logger)
            model, optimizer = set_up(fabric, network())
            step = guard.watch(make_step(fabric, model, optimizer))
            for number in range(3):
                loss = step(*batch(seed=number))
                if make_step is not whole_step:
                    if loss.requires_grad:
                        fabric.backward(loss)
                    optimizer.step()
        outcomes.append((fingerprint(model, optimizer), [row["loss"] for row in logger.rows if "loss" in row]))
    vars(LOOP).clear()
    assert outcomes[0] == outcomes[1]
    assert [(check.step, 0 < check.grad_error < 0.01) for check in guard.report.checks] == [(n, True) for n in range(3)]


def test_in_shadow_tells_replays_from_the_real_call():
    calls = []

    def loss_of(model, x, y):
        with keep_writes():
            calls.append(in_shadow())
        return healthy_loss(model, x, y)

    run(loss_of, steps=1)
    assert calls == [True, True, False]


def test_accumulated_batches_count_as_one_step(guard):
    fabric = make_fabric(guard)
    model, optimizer = set_up(fabric, network())
    for number in range(18):
        fabric.backward(guard.watch(healthy_loss)(model, *batch(seed=number)))
        if number % 3 == 2:
            optimizer.step()
    assert [check.step for check in guard.report.checks] == [0, 1, 2, 4]


def test_two_optimizers_count_as_one_step(guard):
    fabric = make_fabric(guard)
    pairs = [set_up(fabric, network()) for _ in range(2)]
    for _ in range(4):
        for model, optimizer in pairs:
            train(fabric, model, optimizer, steps=1)
    assert guard.state_dict()["step"] == 4


def test_without_a_set_up_optimizer_each_call_is_a_step(guard):
    fabric = make_fabric(guard)
    model = fabric.setup(network())
    train(fabric, model, torch.optim.SGD(model.parameters()), steps=6)
    assert [check.step for check in guard.report.checks if check.loss is not None] == [0, 1, 2, 4]


def test_a_closure_of_lbfgs_is_checked_once_a_step():
    outcomes = []
    for shadow in (False, True):
        with PrecisionGuardPlugin(emulate=True, shadow=shadow) as guard:
            fabric, model = make_fabric(guard), network()
            model, optimizer = fabric.setup(model, torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3))

            @guard.watch
            def closure(fabric=fabric, model=model, optimizer=optimizer):
                optimizer.zero_grad()
                loss = healthy_loss(model, *batch())
                fabric.backward(loss)
                return loss

            for _ in range(2):
                optimizer.step(closure)
        outcomes.append(fingerprint(model))
    assert outcomes[0] == outcomes[1]
    assert [check.step for check in guard.report.checks] == [0, 1]


def test_each_validation_is_checked_once_and_a_teacher_by_the_schedule(guard):
    fabric = make_fabric(guard)
    model, optimizer = set_up(fabric, network())
    teacher = fabric.setup(network())
    evaluate = guard.watch(healthy_loss)
    for step in range(10):
        with torch.no_grad():
            teacher(batch()[0])
            for _ in range(3 if step in (5, 9) else 0):
                evaluate(model, *batch())
        train(fabric, model, optimizer, steps=1)
    validations = [check for check in guard.report.checks if check.stage == "validate"]
    assert [check.step for check in validations if check.loss is None] == [0, 1, 2, 4, 8]
    assert [check.step for check in validations if check.loss is not None] == [5, 9]


def test_a_lightning_module_is_checked_through_its_training_step(guard):
    class Logging(FragileModule):
        def training_step(self, batch, batch_idx):
            self.log("seen", 1.0)
            return super().training_step(batch, batch_idx)

    logger = Rows()
    model = make_fabric(guard, loggers=logger).setup(Logging())
    with pytest.warns(PrecisionDivergenceWarning, match=r'strict_modules=\["variance"\]'):
        guard.watch(model.training_step)(batch(), 0)
    assert sum("seen" in row for row in logger.rows) == 1


def test_the_users_own_autocast_around_the_call_is_shadowed():
    with PrecisionGuardPlugin("fp32") as guard:
        model = make_fabric(guard).setup(network())
        with torch.autocast("cpu"), pytest.warns(PrecisionDivergenceWarning, match="under bf16"):
            guard.watch(fragile_loss)(model, *batch())


def test_watch_works_before_the_guard_has_met_its_fabric(guard):
    logger = Rows()
    fabric = make_fabric(guard, loggers=logger)
    guard.watch(healthy_loss)(network(), *batch())
    assert len(guard.report.checks) == 1
    train(fabric, *set_up(fabric, network()), guard.watch(healthy_loss))
    assert logger.values("loss")


def test_an_exception_that_precision_causes_is_explained_and_propagates():
    class Checked(Variance):
        def forward(self, x):
            variance = super().forward(x)
            if x.shape[0] == 64 and not (variance - x.var(1, correction=0, keepdim=True)).abs().max() < 1:
                raise ArithmeticError("far off")
            return x

    with tf32_plugin(emulate=True, check_every_n_steps=100) as guard, guard_warnings() as told:
        fabric = make_fabric(guard)
        model, optimizer = set_up(fabric, nn.Sequential(network(), Checked()))
        train(fabric, model, optimizer, guard.watch(healthy_loss))
        with pytest.raises(ArithmeticError, match="far off"):
            guard.watch(healthy_loss)(model, *batch(64))
    assert ["precision is the cause" in str(warning) for warning in told] == [True]


def test_a_function_whose_replay_raises_is_recorded():
    def loss_of(model, x, y):
        if in_shadow():
            raise OSError("no replays")
        return healthy_loss(model, x, y)

    with guard_warnings() as told:
        guard, _ = run(loss_of)
    assert (told, guard.report.skipped, len(guard.report.checks)) == ([], [], 3)
