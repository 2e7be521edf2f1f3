"""A step that hands work to another thread or process is replayed on the real data, or not at all."""

import asyncio
import multiprocessing
import queue
import sys
import threading
import time
from concurrent import futures
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.pool import ThreadPool

import pytest
import torch

from lightning_precision_guard import PrecisionGuard
from tests.helpers import Healthy, fit
from tests.replay.harness import frozen


def serve(jobs):
    while (job := jobs.get()) is not None:
        job()
        jobs.task_done()


class Workers:
    """Everything that a step may hand its work to. All of it is older than the step."""

    def __init__(self, undo):
        self.pool = undo.enter_context(ThreadPoolExecutor(1))
        self.initialized_pool = undo.enter_context(ThreadPoolExecutor(1, initializer=int))
        self.old_style_pool = undo.enter_context(ThreadPool(1))
        self.event = threading.Event()
        self.event.set()
        self.process_event = multiprocessing.Event()
        self.semaphore = threading.Semaphore(0)
        self.free_slots = threading.BoundedSemaphore(100)
        self.pending = []

        self.jobs = queue.Queue()
        server = threading.Thread(target=serve, args=(self.jobs,))
        server.start()
        undo.callback(server.join)
        undo.callback(self.jobs.put, None)

        self.loop = asyncio.new_event_loop()
        looper = threading.Thread(target=self.loop.run_forever)
        looper.start()
        undo.callback(self.loop.close)
        undo.callback(looper.join)
        undo.callback(self.loop.call_soon_threadsafe, self.loop.stop)


def then(first, second):
    return lambda: (first(), second())


def by_result(workers, fill):
    workers.pool.submit(fill).result()


def by_exception(workers, fill):
    workers.pool.submit(fill).exception()


def by_a_later_task(workers, fill):
    workers.pool.submit(fill)
    workers.pool.submit(int).result()


def by_wait(workers, fill):
    futures.wait([workers.pool.submit(fill)])


def by_as_completed(workers, fill):
    list(futures.as_completed([workers.pool.submit(fill)]))


def by_map(workers, fill):
    list(workers.pool.map(lambda _: fill(), [0]))


def by_done(workers, fill):
    future = workers.pool.submit(fill)
    while not future.done():
        pass


def by_a_callback(workers, fill):
    finished = threading.Event()
    workers.pool.submit(fill).add_done_callback(lambda future: finished.set())
    finished.wait()


def by_shutdown(workers, fill):
    with ThreadPoolExecutor(2) as pool:
        pool.submit(fill)


def by_an_event_that_was_set(workers, fill):
    workers.event.clear()
    workers.pool.submit(then(fill, workers.event.set))
    workers.event.wait()


def by_a_semaphore(workers, fill):
    workers.pool.submit(then(fill, workers.semaphore.release))
    workers.semaphore.acquire()


def by_sleeping(workers, fill):
    finished = []
    workers.pool.submit(then(fill, lambda: finished.append(True)))
    while not finished:
        time.sleep(0.001)


def by_spinning(workers, fill):
    finished = []
    workers.pool.submit(then(fill, lambda: finished.append(True)))
    while not finished:
        pass


def by_a_lock(workers, fill):
    lock = threading.Lock()
    lock.acquire()
    workers.pool.submit(then(fill, lock.release))
    lock.acquire()


def by_a_simple_queue(workers, fill):
    answers = queue.SimpleQueue()
    workers.pool.submit(then(fill, lambda: answers.put(True)))
    answers.get()


def by_an_event_loop(workers, fill):
    async def main():
        await asyncio.get_running_loop().run_in_executor(workers.pool, fill)

    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(main())
    finally:
        loop.close()


def by_a_pool_with_an_initializer(workers, fill):
    workers.initialized_pool.submit(fill).result()


def by_a_multiprocessing_pool(workers, fill):
    workers.old_style_pool.apply_async(fill).wait()


def by_joining_a_queue(workers, fill):
    workers.jobs.put(fill)
    workers.jobs.join()


def by_polling_a_queue(workers, fill):
    workers.jobs.put(fill)
    while workers.jobs.unfinished_tasks:
        time.sleep(0.001)


def by_a_queue_and_an_event(workers, fill):
    workers.event.clear()
    workers.jobs.put(then(fill, workers.event.set))
    workers.event.wait()


def by_a_queue_and_polling_an_event(workers, fill):
    workers.event.clear()
    workers.jobs.put(then(fill, workers.event.set))
    while not workers.event.is_set():
        time.sleep(0.001)


def by_a_queue_and_an_event_of_multiprocessing(workers, fill):
    workers.process_event.clear()
    workers.jobs.put(then(fill, workers.process_event.set))
    workers.process_event.wait()


def by_a_queue_and_a_semaphore(workers, fill):
    workers.jobs.put(then(fill, workers.semaphore.release))
    workers.semaphore.acquire()


def by_another_threads_event_loop(workers, fill):
    async def work():
        fill()

    coroutine = work()
    try:
        asyncio.run_coroutine_threadsafe(coroutine, workers.loop).result()
    finally:
        coroutine.close()


COMPUTED = [
    *(by_result, by_exception, by_a_later_task, by_wait, by_as_completed, by_map, by_done, by_a_callback),
    *(by_shutdown, by_an_event_that_was_set, by_a_semaphore, by_sleeping),
]
REFUSED = [
    *(by_spinning, by_a_lock, by_a_simple_queue, by_an_event_loop, by_a_pool_with_an_initializer),
    *(by_a_multiprocessing_pool, by_joining_a_queue, by_polling_a_queue, by_a_queue_and_an_event),
    *(by_a_queue_and_polling_an_event, by_a_queue_and_an_event_of_multiprocessing, by_a_queue_and_a_semaphore),
    by_another_threads_event_loop,
]


def train(act, **options):
    """Train a step whose loss ``act(workers, fill)`` scales, and return the report and the real step's loss."""

    def run(shadow):
        class Delegating(Healthy):
            def loss(self, x, y):
                scale = torch.zeros(())

                def fill():
                    fills.append(1)
                    scale.fill_(3)

                loss = super().loss(x, y) * (1 + scale if act(workers, fill) is None else 1)
                losses.append(loss.item())
                return loss

        fills = []
        losses = []
        module = Delegating()
        guard = PrecisionGuard("tf32", emulate=not options, on_divergence="warn", shadow=shadow)
        with ExitStack() as undo:
            workers = Workers(undo)
            fit(module, guard, max_steps=2, **options)
        return guard.report, losses, (frozen(module.net), len(fills))

    _, _, expected = run(shadow=False)
    report, losses, state = run(shadow=True)
    assert state == expected
    return report, losses


@pytest.mark.parametrize("wait", COMPUTED)
def test_a_thread_pools_task_that_the_step_waits_for_is_computed(wait):
    report, losses = train(wait)
    assert report.skipped == []
    assert [check.loss for check in report.checks] == losses


@pytest.mark.parametrize("wait", REFUSED)
def test_any_other_wait_skips_the_check_and_names_the_line(wait):
    if wait is by_spinning and sys.gettrace():
        pytest.skip("only the trace hook can see a loop that calls nothing, and coverage or a debugger holds it")
    report, _ = train(wait)
    assert report.checks == []
    [reason] = report.skipped
    assert reason.startswith("test_hand_offs.py:")
    assert " waits for " in reason or "which a replay would change" in reason


def test_a_task_runs_outside_the_steps_autocast_as_it_does_on_a_worker():
    def multiply(workers, fill):
        product = workers.pool.submit(torch.mm, torch.ones(2, 2), torch.ones(2, 2)).result()
        assert product.dtype == torch.float32

    report, _ = train(multiply, precision="bf16-mixed")
    assert (report.skipped, len(report.checks)) == ([], 2)


@pytest.mark.parametrize("waits", [False, True])
def test_a_process_pool_may_be_sent_work_and_not_be_waited_for(waits):
    def send(workers, fill):
        future = pool.submit(int)
        if waits:
            futures.wait([future])

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        report, _ = train(send)
    assert len(report.checks) == (0 if waits else 2)
    assert ["waits for a process pool" in reason for reason in report.skipped] == ([True] if waits else [])


def upload(workers, fill):
    """Stands for work that a replay could not do."""

    def work():
        helper = threading.Thread(target=fill)
        helper.start()
        helper.join()

    return workers.pool.submit(work)


def upload_and_prune(workers, fill):
    workers.pending.append(upload(workers, fill))
    workers.pending = [future for future in workers.pending if not future.done()]
    return workers.pending


def upload_with_back_pressure(workers, fill):
    workers.free_slots.acquire()
    upload(workers, fill).add_done_callback(lambda future: workers.free_slots.release())
    return workers.free_slots


def enqueue(workers, fill):
    workers.jobs.put(fill)
    return workers.jobs.qsize()


@pytest.mark.parametrize("send", [upload, upload_and_prune, upload_with_back_pressure, enqueue])
def test_work_that_nobody_waits_for_is_left_out_and_the_step_is_checked(send):
    report, losses = train(send)
    assert report.skipped == []
    assert [check.loss for check in report.checks] == losses


def test_the_result_of_an_earlier_steps_task_is_isolated():
    class Prefetching(Healthy):
        def loss(self, x, y):
            scales = self.next_scales.result()
            self.next_scales = pool.submit(list, (2.0, 3.0))
            return super().loss(x, y) * scales.pop()

    def weights(shadow):
        module = Prefetching()
        module.next_scales = pool.submit(list, (2.0, 3.0))
        guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn", shadow=shadow)
        assert fit(module, guard) == []
        assert bool(guard.report.checks) == shadow
        return frozen(module.net)

    with ThreadPoolExecutor(1) as pool:
        assert weights(shadow=True) == weights(shadow=False)


def test_a_replay_neither_shuts_down_a_pool_nor_cancels_an_earlier_future():
    def shut_down(workers, fill):
        if not workers.pending:
            workers.pending.append(workers.pool.submit(fill))
            workers.pool.shutdown()

    def cancel(workers, fill):
        if workers.pending:
            assert not workers.pending[0].cancelled()
            workers.pending[0].cancel()
        workers.pending.append(futures.Future())

    assert "shuts down a pool" in train(shut_down)[0].skipped[0]
    assert "calls cancel on an earlier future" in train(cancel)[0].skipped[0]
