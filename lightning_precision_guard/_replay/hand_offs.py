"""Keeps a replay's work from other threads and processes, without letting the step go on as if it had been done.

What the step hands off is held back, as if the other side were slow. A step that does not wait for it computes the
same. One that waits has a thread pool's tasks run on its own thread, and is stopped in every other case.
"""

import asyncio
import contextvars
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch

from .._flags.autocast import no_autocast
from .._utils.torch_private import plain_torch
from .journal import Journal
from .thread_state import discard, refuse, thread, unless_kept, unwatched

BLOCKING_CALLS = frozenset(("acquire", "get", "poll", "select", "control"))
"""The names of the built-in functions that :meth:`HandOffs.screen_call` has to see."""
_LOCK = type(threading.Lock())
_MOST_REPEATS_OF_A_LINE = 100_000
_REMEDY = "Do that work before the step, or in the step's own thread"


class HandOffs:
    """What one replay has tried to hand to other threads and processes."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._tasks: deque[_Task] = deque()
        self._has_lost_work = False
        self._line_counts: Counter[tuple[int, int]] = Counter()
        self.is_outstanding = False
        """Whether any work is held back, in which case the step may wait for it in vain."""
        self.flags: dict[threading.Event, bool] = {}
        """The events that the replay has set or cleared, as it alone sees them."""
        self.counts: Counter[object] = Counter()
        """What the replay has added to each semaphore's count and to each queue's length."""

    @property
    def has_tasks(self) -> bool:
        return bool(self._tasks)

    def drop(self) -> None:
        """Note a message or a task that will never be acted on."""
        self._has_lost_work = True
        self._hold_back()

    def defer(self, task: "_Task") -> None:
        self._tasks.append(task)
        self._hold_back()

    def _hold_back(self) -> None:
        discard("a message to another thread or process")
        self.is_outstanding = True
        if thread.line_watch.is_free:
            thread.line_watch.start(self._count_line)

    def _count_line(self, frame: FrameType) -> None:
        """Count the runs of a line while work is held back, and stop the replay if there are too many.

        This catches a loop that polls a variable, and so calls nothing that shows it to be waiting.
        """
        if self.is_outstanding:
            line = id(frame.f_code), frame.f_lineno
            self._line_counts[line] += 1
            if self._line_counts[line] > _MOST_REPEATS_OF_A_LINE:
                _refuse_wait()

    def run_tasks(self) -> None:
        """Run all deferred tasks in their order, since a wait for one may stand for the earlier ones."""
        while self._tasks:
            task = self._tasks.popleft()
            self.is_outstanding = self._has_lost_work or self.has_tasks
            task.run()

    def before_wait(self) -> None:
        """Run the deferred tasks before a wait, and end the replay if other work is still held back."""
        self.run_tasks()
        if self.is_outstanding:
            _refuse_wait()

    def screen_call(self, function: Any, frame: FrameType) -> None:
        """Refuse a call of a built-in, one of :data:`BLOCKING_CALLS`, that may block while work is held back."""
        owner = function.__self__
        if type(owner) is queue.SimpleQueue:
            blocks = owner.empty()
        elif type(owner) is _LOCK:
            # A `threading.Condition` tests its lock with an `acquire` that does not block.
            blocks = owner.locked() and frame.f_globals is not vars(threading)
        else:
            blocks = "select" in (function.__module__, type(owner).__module__)
        if blocks:
            _refuse_wait()

    def is_older(self, value: object) -> bool:
        """Return whether the step found an object in place, so that other threads may use it."""
        return id(value) in self._journal.found

    def reach(self, value: Any) -> Any:
        with unwatched(), plain_torch():
            return self._journal.reach(value)


def _refuse_wait() -> NoReturn:
    refuse("waits for another thread or process, which a replay gives no work")


class _Task(Future[Any]):
    """The future of a task that an executor was never given."""

    def __init__(self, executor: Executor, work: Callable[[], Any]) -> None:
        super().__init__()
        self._executor = executor
        self._work = work
        self._was_polled = False

    def run(self) -> None:
        if self.cancelled():
            return
        if not isinstance(self._executor, ThreadPoolExecutor):
            refuse("waits for a process pool, whose work a replay cannot repeat", _REMEDY)
        if _has_initializer(self._executor):
            refuse("waits for a thread pool with an initializer, whose threads a replay cannot stand in for", _REMEDY)
        self.set_running_or_notify_cancel()
        try:
            # A worker has none of the step's thread-local modes.
            with no_autocast(), torch.inference_mode(False), torch.enable_grad():
                result = contextvars.Context().run(self._work)
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(result)

    def done(self) -> bool:
        """Return whether the task is done, and run the deferred tasks from the second call on.

        The first call runs nothing, so that a step which only prunes its list of futures runs none of them.
        """
        if self._was_polled and thread.isolating:
            thread.hand_offs.run_tasks()
        self._was_polled = True
        return super().done()


def _has_initializer(executor: ThreadPoolExecutor) -> bool:
    if hasattr(executor, "_create_worker_context"):  # From Python 3.14.
        return getattr(executor._create_worker_context(), "initializer", True) is not None
    return executor._initializer is not None


def _submit(original: Any, executor: Executor, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Task:
    task = _Task(executor, partial(work, *args, **kwargs))
    thread.hand_offs.defer(task)
    return task


def _shut_down(original: Any, executor: Executor, wait: bool = True, *, cancel_futures: bool = False) -> None:
    if thread.hand_offs.is_older(executor):
        refuse("shuts down a pool, which a replay could not undo")
    if cancel_futures:
        refuse("cancels a pool's tasks, and a replay cannot tell which of them would have run")
    if wait:
        thread.hand_offs.run_tasks()


def _read_future(original: Callable[..., Any], future: Future[Any], timeout: float | None = None) -> Any:
    if not thread.hand_offs.is_older(future):
        thread.hand_offs.run_tasks()
        return original(future, timeout)
    # A real worker fills this future, and the real step will get the same object, so the journal has to save it.
    return thread.hand_offs.reach(original(future, timeout))


def _change_future(original: Callable[..., Any], future: Future[Any], *args: Any, **kwargs: Any) -> Any:
    if thread.hand_offs.is_older(future):
        refuse(f"calls {original.__name__} on an earlier future, which a replay could not undo")
    return original(future, *args, **kwargs)


def _set_event(original: Any, event: threading.Event) -> None:
    thread.hand_offs.flags[event] = True
    if thread.hand_offs.is_older(event):
        thread.hand_offs.drop()


def _clear_event(original: Any, event: threading.Event) -> None:
    thread.hand_offs.flags[event] = False


def _is_event_set(original: Callable[..., bool], event: threading.Event) -> bool:
    return bool(thread.hand_offs.flags.get(event, original(event)))


def _wait_for_event(original: Callable[..., bool], event: threading.Event, timeout: float | None = None) -> bool:
    """Stand in for ``Event.wait``: run the deferred tasks, and end the replay if the wait may be in vain.

    ``concurrent.futures.wait`` and ``as_completed`` end up here too.
    """
    hand_offs = thread.hand_offs
    hand_offs.run_tasks()
    if hand_offs.flags.get(event):
        return True
    if event in hand_offs.flags or (hand_offs.is_outstanding and not event.is_set()):
        _refuse_wait()
    return original(event, timeout)


def _acquire_semaphore(original: Any, semaphore: Any, blocking: bool = True, timeout: float | None = None) -> bool:
    hand_offs = thread.hand_offs
    if blocking and semaphore._value + hand_offs.counts[semaphore] <= 0:
        hand_offs.run_tasks()
    if semaphore._value + hand_offs.counts[semaphore] > 0:
        hand_offs.counts[semaphore] -= 1
        return True
    if blocking:
        _refuse_wait()
    return False


def _release_semaphore(original: Any, semaphore: threading.Semaphore, n: int = 1) -> None:
    hand_offs = thread.hand_offs
    hand_offs.counts[semaphore] += n
    if hand_offs.counts[semaphore] > 0 and hand_offs.is_older(semaphore):
        hand_offs.drop()


def _wait_for_condition(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """Stand in for ``Condition.wait``, and end the replay if the wait may be for work that is held back.

    No task is run here, since the caller holds a lock that the task may need.
    """
    hand_offs = thread.hand_offs
    # In a `keep_writes` block messages get through, but a task from before the block is still held back.
    is_in_vain = hand_offs.has_tasks if thread.keeps_writes else hand_offs.is_outstanding
    if is_in_vain:
        _refuse_wait()
    return original(*args, **kwargs)


def _notify(original: Callable[..., None], condition: threading.Condition, n: int = 1) -> None:
    if thread.hand_offs.is_older(condition):
        thread.hand_offs.drop()
    else:
        original(condition, n)


def _wait(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    thread.hand_offs.before_wait()
    return original(*args, **kwargs)


def _call_in_loop(original: Callable[..., Any], loop: asyncio.AbstractEventLoop, *args: Any, **kwargs: Any) -> Any:
    if thread.hand_offs.is_older(loop):
        return thread.hand_offs.drop()
    return original(loop, *args, **kwargs)


def _start_thread(original: Any, new: threading.Thread) -> None:
    refuse("starts a thread, whose work a replay cannot watch")


_STUBS: list[tuple[Any, str, Callable[..., Any]]] = [
    *((executor, "submit", _submit) for executor in (ThreadPoolExecutor, ProcessPoolExecutor)),
    *((executor, "shutdown", _shut_down) for executor in (ThreadPoolExecutor, ProcessPoolExecutor)),
    *((Future, name, _read_future) for name in ("result", "exception")),
    *((Future, name, _change_future) for name in ("add_done_callback", "cancel", "set_result", "set_exception")),
    (threading.Event, "set", _set_event),
    (threading.Event, "clear", _clear_event),
    (threading.Event, "is_set", _is_event_set),
    (threading.Event, "wait", _wait_for_event),
    *((threading.Semaphore, name, _acquire_semaphore) for name in ("acquire", "__enter__")),
    *((semaphore, "release", _release_semaphore) for semaphore in (threading.Semaphore, threading.BoundedSemaphore)),
    (threading.Condition, "notify", _notify),
    (threading.Thread, "start", _start_thread),
    (threading.Thread, "join", _wait),
    (time, "sleep", _wait),
    (torch.futures.Future, "wait", _wait),
    (torch.futures, "wait_all", _wait),
    (asyncio.BaseEventLoop, "call_soon_threadsafe", _call_in_loop),
]
PATCHES = [
    *((owner, name, unless_kept(stub)) for owner, name, stub in _STUBS),
    (threading.Condition, "wait", _wait_for_condition),
]
