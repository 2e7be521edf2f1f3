"""A signal's handler runs after the check, on the real Trainer and module."""

import signal

import pytest

from lightning_precision_guard import PrecisionGuard, in_shadow, keep_writes
from tests.helpers import Healthy, loader, make_trainer


class Signalled(Healthy):
    def __init__(self, number, times=1):
        super().__init__()
        self.signals = [number] * times

    def loss(self, x, y):
        if in_shadow() and not self.trainer.global_step:
            for number in self.signals:
                signal.raise_signal(number)
            with keep_writes():
                REPLAYS_FINISHED.append(1)
        return super().loss(x, y)


REPLAYS_FINISHED = []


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


@pytest.mark.parametrize(("presses", "replays"), [(1, 1), (2, 0)])
def test_ctrl_c_waits_for_the_running_replay_unless_it_is_pressed_again(presses, replays):
    REPLAYS_FINISHED.clear()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit):
            make_trainer(PrecisionGuard(emulate=True)).fit(Signalled(signal.SIGINT, presses), loader())
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(REPLAYS_FINISHED) == replays
