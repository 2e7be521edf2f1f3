"""A signal's handler runs after the check, on the real Trainer and module."""

import builtins
import signal
import sys
import threading
import time
import types
from contextlib import suppress

import pytest
import torch

from lightning_precision_guard import PrecisionGuard, in_shadow, keep_writes
from lightning_precision_guard._replay.journal import Journal
from tests.helpers import Healthy, fit, loader, make_trainer
from tests.replay.harness import frozen


class Signalled(Healthy):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def loss(self, x, y):
        if in_shadow() and not self.trainer.global_step:
            with keep_writes():
                signal.raise_signal(self.number)
        return super().loss(x, y)


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")
def test_a_handler_can_save_a_checkpoint_and_stop_the_run(tmp_path):
    trainer = make_trainer(PrecisionGuard(emulate=True))

    def preempt(number, frame):
        trainer.save_checkpoint("preempted.ckpt")
        trainer.should_stop = True

    previous = signal.signal(signal.SIGUSR1, preempt)
    try:
        trainer.fit(Signalled(signal.SIGUSR1), loader())
        assert signal.getsignal(signal.SIGUSR1) is preempt
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (tmp_path / "preempted.ckpt").exists()
    assert trainer.global_step == 1


@pytest.fixture
def ctrl_c_handler():
    """Python's own handler, which a test process may lack. The test may set another."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def spin():
    while True:
        pass


def call_functions():
    while True:
        (lambda: None)()


def compute():
    while True:
        torch.ones(2).sum()


def catch_everything():
    while True:
        with suppress(Exception):
            time.sleep(600)


ENDLESS = [spin, call_functions, compute, catch_everything]


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs pthread_kill")
@pytest.mark.usefixtures("ctrl_c_handler")
@pytest.mark.parametrize("go_on_forever", ENDLESS, ids=lambda function: function.__name__)
def test_one_ctrl_c_ends_a_replay_with_everything_put_back(go_on_forever):
    press = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))

    class Endless(Healthy):
        def loss(self, x, y):
            self.steps.append(1)
            self.net[0].bias.data.add_(1)
            with keep_writes():
                press.start()
            go_on_forever()

    def hooks():
        return sys.gettrace(), sys.getprofile(), builtins.open, time.sleep

    module = Endless()
    module.steps = []
    before = frozen(module.net.state_dict()), hooks()
    with pytest.raises(SystemExit):
        make_trainer(PrecisionGuard(emulate=True)).fit(module, loader())
    press.join()
    assert (frozen(module.net.state_dict()), hooks()) == before
    assert module.steps == []


@pytest.mark.usefixtures("ctrl_c_handler")
def test_one_ctrl_c_ends_a_long_walk(monkeypatch):
    class Link(types.SimpleNamespace):
        pass

    class Linked(Healthy):
        def loss(self, x, y):
            return super().loss(x, y) * bool(self.chain.next_link)

    def save_and_press(journal, snapshot):
        if type(snapshot.target) is dict and "next_link" in snapshot.target:
            saved_links.append(snapshot)
            if len(saved_links) == 100:
                signal.raise_signal(signal.SIGINT)
        return save(journal, snapshot)

    module = Linked()
    module.chain = None
    for _ in range(1000):
        module.chain = Link(next_link=module.chain)
    saved_links = []
    save = Journal.save
    monkeypatch.setattr(Journal, "save", save_and_press)
    with pytest.raises(SystemExit):
        make_trainer(PrecisionGuard(emulate=True)).fit(module, loader())
    assert len(saved_links) == 100


@pytest.mark.usefixtures("ctrl_c_handler")
def test_a_handler_of_ctrl_c_that_returns_sees_the_real_objects_and_training_goes_on():
    seen = []
    signal.signal(signal.SIGINT, lambda number, frame: seen.append(in_shadow()))
    module = Signalled(signal.SIGINT)
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    fit(module, guard)
    assert seen == [False]
    assert module.global_step == 4
    assert guard.report.skipped == []
