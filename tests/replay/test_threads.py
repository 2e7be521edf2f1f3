"""Other threads go on undisturbed while a check runs."""

import builtins
import logging
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_precision_guard import PrecisionGuard, in_shadow
from tests.helpers import FragileFunction, Healthy, fit, guard_warnings, loader, make_trainer
from tests.replay.harness import frozen


def during_each_replay(work, base=Healthy, **options):
    """Has another thread call ``work(module)`` in the middle of each replay. Returns the module and the results."""
    results, turns = [], threading.Barrier(2, timeout=60)

    class Pausing(base):
        def loss(self, x, y):
            self.look_around()
            if in_shadow():
                turns.wait(), turns.wait()
            return super().loss(x, y)

        def look_around(self):
            return len(self.frames), self.trainer.should_stop

    def serve():
        try:
            while turns.wait() is not None:
                results.append(work(module))
                turns.wait()
        except threading.BrokenBarrierError:
            pass

    module, thread = Pausing(), threading.Thread(target=serve)
    module.frames = []
    thread.start()
    try:
        fit(module, guard := PrecisionGuard(emulate="precision" not in options), **{"max_steps": 1, **options})
    finally:
        turns.abort()
        thread.join()
    assert guard.report.checks
    return module, results


def test_should_stop_is_not_lost():
    module, _ = during_each_replay(lambda module: setattr(module.trainer, "should_stop", True), max_steps=4)
    assert module.global_step == 1


def test_an_attribute_and_an_appended_item_are_not_lost():
    def produce(module):
        module.frames.append(1)
        module.produced = len(module.frames)

    module, _ = during_each_replay(produce)
    assert (module.frames, module.produced) == ([1, 1], 2)


def test_a_gradient_is_not_lost():
    other = nn.Linear(1, 1)
    during_each_replay(lambda module: other(torch.ones(1)).backward())
    assert other.bias.grad == 2


def test_files_and_logs_are_written(caplog):
    def write(module):
        os.makedirs("folder", exist_ok=True)
        with open("folder/file", "a") as file:
            print("x", file=file, end="")
        logging.getLogger("a user's").warning("written")

    during_each_replay(write)
    assert (Path("folder/file").read_text(), caplog.messages.count("written")) == ("xx", 2)


def test_draws_are_not_repeated():
    _, draws = during_each_replay(lambda module: (random.random(), np.random.rand(), torch.rand(()).item()))
    assert len({number for draw in draws for number in draw}) == 6


def test_the_weights_and_the_default_type_look_the_same_through_a_whole_search():
    def look(module):
        return frozen(module.net.state_dict()), torch.get_default_dtype()

    _, seen = during_each_replay(look, FragileFunction)
    assert len(seen) > 8
    assert seen == [look(FragileFunction())] * len(seen)


def test_compiled_code_stays_compiled():
    runs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: lambda x: runs.append(1) or graph(x))
    during_each_replay(lambda module: compiled(torch.ones(1)), precision="bf16-mixed")
    assert len(runs) == 2


def patched_places():
    in_mode = torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    return builtins.open, os.mkdir, threading.Thread.start, torch.autograd._engine_run_backward, in_mode


@pytest.mark.parametrize("overlaps", [False, True])
def test_two_trainers_train_as_they_do_alone_and_leave_nothing_behind(overlaps, monkeypatch):
    monkeypatch.setattr(
        "lightning_precision_guard._replay.replayer._SECONDS_TO_WAIT_FOR_A_TURN", 0.01 if overlaps else 60
    )
    both = threading.Barrier(2, timeout=60)

    class Meeting(Healthy):
        def loss(self, x, y):
            if in_shadow() and overlaps:
                both.wait()
            return super().loss(x, y)

    def train(model, shadow=True):
        guard = PrecisionGuard(shadow=shadow, check_every_n_steps=1)
        make_trainer(guard, precision="bf16-mixed").fit(model, loader())
        return frozen(model.net.state_dict()), len(guard.report.checks)

    before, (alone, _) = patched_places(), train(Meeting(), shadow=False)
    with guard_warnings() as told, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, [Meeting(), Meeting()])) == [(alone, 4)] * 2
    assert told == []
    assert patched_places() == before
    assert "__new__" not in vars(torch.Tensor)
