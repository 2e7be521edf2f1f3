"""No lack of memory, at any point of a check, touches the real run."""

import gc
from contextlib import ExitStack

import lightning as L
import pytest
import torch
from torch import nn

from lightning_precision_guard import in_shadow, keep_writes
from tests.cuda_stand_in import fail_allocation, is_active
from tests.gpu import training
from tests.gpu.training import WIDTH, assert_same_bits, fit
from tests.helpers import tf32_guard

pytestmark = pytest.mark.gpu
MB = 2**20
SCALE = 1 if is_active() else 4
"""CUDA's allocator reserves 20 MB for any request of 1 to 10 MB, so on a GPU the activations have to be larger."""


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    """Each retry after running out of memory collects garbage, which takes long in a test process."""
    gc.collect()
    monkeypatch.setattr(gc, "collect", lambda: 0)


class Banked(training.Stateful):
    """Writes to a buffer in place, as MoCo does, for which the real step needs no memory."""

    def __init__(self, size=2**13):
        super().__init__()
        self.register_buffer("bank", torch.ones(size))

    def training_step(self, batch):
        self.bank[:WIDTH] += batch[0][0]
        return super().training_step(batch)


class Room(L.Callback):
    """Leaves this much free memory from the second step on."""

    def __init__(self, free):
        self.free = free

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 1:
            torch.cuda.empty_cache()
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + self.free) / total)

    def on_train_end(self, trainer, module):
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_row_of_a_large_buffer_needs_room_for_that_row_only():
    fit(lambda: Banked(32 * MB), guard := tf32_guard(), Room(64 * MB))
    assert (len(guard.report.checks), guard.report.skipped) == (4, [])


class Decaying(Banked):
    def training_step(self, batch):
        self.bank.mul_(0.99)
        return super().training_step(batch)


def test_a_buffer_whose_copy_does_not_fit_is_a_skip():
    def run(guard):
        return fit(lambda: Decaying(32 * MB), guard, Room(64 * MB)).state

    guard = tf32_guard()
    assert_same_bits(run(guard), run(tf32_guard(shadow=False)))
    assert [check.step for check in guard.report.checks] == [0]
    assert ["out of memory" in reason for reason in guard.report.skipped] == [True]


class FragileAndBanked(Banked):
    def residual(self, x, y):
        return training.variance_by_matmuls(self.net(x) - y)


@pytest.mark.stand_in_only
@pytest.mark.parametrize(("make", "stride"), [(Banked, 7), (FragileAndBanked, 59)])
def test_any_allocation_of_a_check_or_a_search_may_fail(make, stride):
    class Failing(make):
        """The failure is armed just before the check, and disarmed by the real step."""

        def on_train_batch_start(self, batch, index):
            self.plan = armed.enter_context(fail_allocation(number))

        def training_step(self, batch):
            if not in_shadow():
                fired.append(self.plan.fired)
                armed.close()
            return super().training_step(batch)

    expected, armed, fired = fit(make, tf32_guard(shadow=False), max_steps=1).state, ExitStack(), []
    for number in range(1, 10**4, stride):  # noqa: B007  The module reads it.
        with armed:
            assert_same_bits(fit(Failing, guard := tf32_guard(), max_steps=1).state, expected)
        assert guard.report.checks or guard.report.skipped
        if not fired[-1]:
            break
    assert fired.count(True) >= 10


class Wide(training.Healthy):
    """Its activations are nearly all of its memory, and twice as large in the FP32 reference."""

    batch_shape = (1024 * SCALE, WIDTH)

    def network(self):
        return nn.Sequential(nn.Linear(WIDTH, 2**13), nn.ReLU(), nn.Linear(2**13, WIDTH))


def test_a_reference_that_does_not_fit_takes_a_part_of_the_batch_and_remembers_it():
    sizes = []

    class Counting(Wide):
        def training_step(self, batch):
            if in_shadow():
                with keep_writes():
                    sizes.append(len(batch[0]))
            return super().training_step(batch)

    guard = tf32_guard()
    run = fit(Counting, guard, Room(90 * SCALE * MB), precision="bf16-mixed")
    shares = [check.batch_share for check in guard.report.checks]
    assert (run.warnings, len(shares), shares[0]) == ([], 4, 1)
    assert shares[1] == shares[2] == shares[3] < 1
    assert sizes[-6:] == [1024 * SCALE * shares[1]] * 6


def test_a_check_gives_its_memory_back_to_the_device():
    reserved = []

    class Watching(Wide):
        def on_train_batch_start(self, batch, index):
            torch.cuda.empty_cache()
            reserved.append(torch.cuda.memory_reserved())

        def training_step(self, batch):
            if not in_shadow():
                reserved.append(torch.cuda.memory_reserved())
            return super().training_step(batch)

    fit(Watching, guard := tf32_guard(), max_steps=2)
    assert len(guard.report.checks) == 2
    activation = 32 * SCALE * MB
    assert reserved[3] - reserved[2] < 0.75 * activation  # The first step makes cuBLAS's workspace.
