"""Other threads go on undisturbed while a check runs."""

import builtins
import logging
import os
import queue
import random
import sys
import threading
import time
import types
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_precision_guard import PrecisionGuard, in_shadow
from lightning_precision_guard._replay import journal
from lightning_precision_guard._replay.snapshots import Items
from lightning_precision_guard._replay.thread_state import unwatched
from tests.helpers import FragileFunction, Healthy, fit, guard_warnings, loader, make_trainer
from tests.replay.harness import STEPS, Subject, frozen, run_without_trace
from tests.replay.test_side_effects import EFFECTS, assert_no_trace


def let_the_other_thread_work(turns):
    with unwatched():  # A replay would refuse to wait at a barrier.
        turns.wait()
        turns.wait()


def during_each_replay(work, base=Healthy, **options):
    """Has another thread call ``work(module)`` in the middle of each replay. Returns the module and the results."""
    results, turns = [], threading.Barrier(2, timeout=60)

    class Pausing(base):
        def loss(self, x, y):
            self.look_around()
            if in_shadow():
                let_the_other_thread_work(turns)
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


class Accumulating(Healthy):
    """Uses ``+=`` on other things than the list that the other thread writes."""

    def loss(self, x, y):
        loss = super().loss(x, y)
        loss += 0 * len(self.frames)
        return loss


def test_an_appended_item_is_not_lost_beside_a_steps_own_sums():
    module, _ = during_each_replay(lambda module: module.frames.append(1), Accumulating)
    assert module.frames == [1, 1]


def test_a_list_that_both_append_to_keeps_the_threads_items_and_the_real_steps():
    class Logging(Healthy):
        def loss(self, x, y):
            self.frames.append("step")
            return super().loss(x, y)

    module, _ = during_each_replay(lambda module: module.frames.append("thread"), Logging)
    assert module.frames == ["thread", "thread", "step"]


def test_a_step_takes_each_prefetched_item_once():
    class Consuming(Healthy):
        def on_train_start(self):
            self.frames = deque([0, 1])
            self.taken = []

        def loss(self, x, y):
            self.taken.append(self.frames.popleft())
            return super().loss(x, y)

    module, _ = during_each_replay(lambda module: module.frames.append(module.frames[-1] + 1), Consuming, max_steps=2)
    assert (module.taken, list(module.frames)) == ([0, 1], [2, 3, 4, 5])


@pytest.mark.parametrize("kind", [list, deque])
def test_an_item_that_arrives_while_a_list_is_put_back_is_not_lost(kind, monkeypatch):
    class Logging(Healthy):
        def on_train_start(self):
            self.frames = kind()

        def loss(self, x, y):
            self.frames.append("step")
            return super().loss(x, y)

    def write_after_an_arrival(snapshot, now):
        snapshot.target.append("late")
        write_difference(snapshot, now)

    write_difference = Items.write_difference
    monkeypatch.setattr(Items, "write_difference", write_after_an_arrival)
    module, _ = during_each_replay(lambda module: module.frames.append("thread"), Logging)
    assert list(module.frames) == ["thread", "late", "thread", "late", "step"]


def test_what_a_logging_thread_has_taken_does_not_come_back():
    class Backlogged(Healthy):
        def on_train_start(self):
            self.frames += ["a", "b", "c"]

    module, taken = during_each_replay(lambda module: module.frames.pop(0), Backlogged)
    assert (taken, module.frames) == (["a", "b"], ["c"])


def test_a_task_that_a_pool_finishes_during_a_replay_keeps_its_write():
    class Waiting(Healthy):
        def on_train_start(self):
            self.rows = []
            pool.submit(turns.wait)
            pool.submit(self.rows.append, "row")
            pool.submit(turns.wait)

        def loss(self, x, y):
            if in_shadow() and not self.rows:
                let_the_other_thread_work(turns)
            return super().loss(x, y)

    turns = threading.Barrier(2, timeout=5)
    module = Waiting()
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    with ThreadPoolExecutor(1) as pool:
        fit(module, guard, max_steps=1)
    assert (module.rows, guard.report.skipped) == (["row"], [])


@contextmanager
def running(target, stop):
    thread = threading.Thread(target=target)
    thread.start()
    try:
        yield
    finally:
        stop()
        thread.join()


@contextmanager
def idle_pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield


def blocked_on_a_queue():
    jobs = queue.Queue()
    return running(jobs.get, stop=lambda: jobs.put(None))


def heartbeat():
    beats = []
    state = types.SimpleNamespace(is_running=True)

    def beat():
        while state.is_running:
            beats.append(random.Random(0).random())
            state.count = len(beats)
            time.sleep(0.001)

    return running(beat, stop=lambda: setattr(state, "is_running", False))


BYSTANDERS = [idle_pool, blocked_on_a_queue, heartbeat]


def append_from_c(items):
    deque(map(items.append, [1]), maxlen=0)
    return len(items)


def assign_from_c(state):
    name = "".join(["co", "unt"])
    deque(map(state.__setattr__, [name], [state.count + 1]), maxlen=0)
    return state.count


def draw_past_the_dispatcher():
    with torch.utils._python_dispatch._disable_current_modes():
        return torch.rand(()).item()


UNSEEN_EFFECTS = {
    "append from C": (list, append_from_c),
    "assign from C": (lambda: types.SimpleNamespace(count=0), assign_from_c),
    "Python's stream": (list, lambda _: random.gauss(0, 1) + random.random()),
    "NumPy's stream": (list, lambda _: np.random.rand()),
    "NumPy's stream from C": (logging.Filter, lambda holder: holder.draw()),
    "torch's stream from C": (logging.Filter, lambda holder: holder.draw_unseen()),
    "torch's stream": (list, lambda _: torch.rand(()).item()),
}


@pytest.fixture
def all_effects(monkeypatch):
    for name, effect in UNSEEN_EFFECTS.items():
        monkeypatch.setitem(EFFECTS, name, effect)
    monkeypatch.setattr(logging.Filter, "draw", np.random.rand, raising=False)  # The journal does not go there.
    monkeypatch.setattr(logging.Filter, "draw_unseen", staticmethod(draw_past_the_dispatcher), raising=False)
    return [("closure", name) for name in EFFECTS]


@pytest.mark.parametrize("bystander", BYSTANDERS)
def test_a_thread_that_has_nothing_to_do_with_the_step_does_not_weaken_isolation(bystander, all_effects):
    alone = [[("closure", name)] for name in UNSEEN_EFFECTS if name.endswith("from C")]
    for pairs in (all_effects, *alone):
        with bystander():
            assert_no_trace(pairs)


def test_torchs_hook_for_exceptions_does_not_make_an_idle_thread_a_user_of_torch(all_effects, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # `init_process_group` leaves its own.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.distributed.destroy_process_group()
    with idle_pool():
        assert_no_trace([("closure", "torch's stream from C")])


def test_a_main_thread_that_waits_for_the_fit_does_not_weaken_isolation(all_effects):
    with ThreadPoolExecutor(1) as pool:
        for pairs in (all_effects, [("closure", "append from C")]):
            pool.submit(assert_no_trace, pairs).result()


def test_a_watchdog_that_reads_the_trainer_does_not_weaken_isolation():
    class Watched(Subject):
        def on_train_start(self):
            self.rows = []
            watched.append(self)

        def loss(self, x, y):
            return super().loss(x, y) * append_from_c(self.rows)

    def watch():
        while not done.wait(0.001):
            steps.extend(module.global_step for module in watched)

    watched = []
    steps = []
    done = threading.Event()
    with running(watch, stop=done.set):
        assert len(run_without_trace(Watched, limit_val_batches=0).report.checks) == STEPS


def test_the_batch_is_put_back_even_if_a_busy_thread_holds_it():
    class Padding(Healthy):
        def training_step(self, batch, index):
            return self.loss(*batch["pair"]) * append_from_c(batch["tags"])

    def prefetch():
        while not done.wait(0.001):
            sizes.append(len(batches[0]["tags"]))

    batches = [{"pair": next(iter(loader())), "tags": []}]
    sizes = []
    done = threading.Event()
    module = Padding()
    module.transfer_batch_to_device = lambda batch, *args: batch
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    with running(prefetch, stop=done.set):
        make_trainer(guard).fit(module, DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch))
    assert (batches[0]["tags"], len(guard.report.checks)) == ([1], 1)


@pytest.mark.parametrize("bystander", BYSTANDERS)
def test_large_data_is_neither_walked_nor_refused_beside_a_bystander(bystander, monkeypatch):
    class Sampling(Healthy):
        def loss(self, x, y):
            return super().loss(x, y) + self.buffer[0][0] + int(self.pixels[0])

    monkeypatch.setattr(journal, "_MOST_OBJECTS", 10_000)
    module = Sampling()
    module.buffer = deque([index] for index in range(25_000))
    module.pixels = np.zeros(2**27 + 1, np.uint8)
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    with bystander():
        fit(module, guard, max_steps=1)
    assert (guard.report.skipped, len(guard.report.checks)) == ([], 1)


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
