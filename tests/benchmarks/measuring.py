"""Clocks, memory gauges, and Trainers that take turns."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from lightning_precision_guard import _probe, precision_policy
from tests.helpers import make_trainer


def now(device):
    """On a CPU it is this process's own time, which other work on the machine disturbs less than wall time."""
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes(work, device="cpu"):
    """The most tensor memory that ``work`` holds at once, above what was held before it."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=0))


@contextmanager
def tf32_hardware():
    """On a CPU the guard would find nothing to check. It is told that there is TF32, and all arithmetic stays FP32.

    Emulation would instead slow the steps, and so flatter every ratio.
    """
    has_tf32 = _probe.has_tf32
    pretending = mock.patch.object(_probe, "has_tf32", lambda device: device.type == "cpu" or has_tf32(device))
    with pretending, precision_policy("tf32"):
        yield


@dataclass
class Entrant:
    make_module: Callable
    callbacks: list = field(default_factory=list)
    options: dict = field(default_factory=dict)


class _Batches:
    """One batch over and over, as one epoch."""

    def __init__(self, batch, steps, between):
        self.batch, self.steps, self.between = batch, steps, between

    def __len__(self):
        return self.steps

    def __iter__(self):
        for step in range(self.steps):
            self.between(step)
            yield self.batch


def fit(entrant, steps, device, between=lambda step: None):
    torch.manual_seed(0)
    module = entrant.make_module(device)
    trainer = make_trainer(*entrant.callbacks, accelerator=device, devices=1, **entrant.options)
    batches = _Batches(module.make_batch(device), steps, between)
    between(None)
    trainer.fit(module, batches)
    return module


def race(entrants, steps, turn, device):
    """Each entrant trains in its own thread, and only one runs at a time, so all meet the same load on the machine.

    Returns, for each entrant, the seconds of its start-up and then those of each ``turn`` steps.
    """
    batons = [threading.Semaphore(0) for _ in entrants]
    laps, failures = [[] for _ in entrants], []

    def run(index):
        started, following = 0.0, batons[(index + 1) % len(entrants)]

        def between(step):
            nonlocal started
            if step is not None and step % turn == 0:
                laps[index].append(now(device) - started)
                detects_anomalies = torch.is_anomaly_enabled()  # The switch is process-wide.
                torch.set_anomaly_enabled(False)
                following.release()
                batons[index].acquire()
                if failures:
                    raise RuntimeError("another entrant failed")
                torch.set_anomaly_enabled(detects_anomalies)
            if step is None or step % turn == 0:
                started = now(device)

        batons[index].acquire()
        try:
            fit(entrants[index], steps, device, between)
            laps[index].append(now(device) - started)
        except Exception as error:
            failures.append(error)
        following.release()

    threads = [threading.Thread(target=run, args=(index,), daemon=True) for index in range(len(entrants))]
    for thread in threads:
        thread.start()
    batons[0].release()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return laps


def typical_ratio(laps, base):
    """The median over neighbouring turns, leaving out the start-up, the first turn and the last."""
    return statistics.median(own / other for own, other in zip(laps[2:-1], base[2:-1], strict=True))


def over_races(make_entrants, races, steps, turn, device, ratio=typical_ratio):
    """Each entrant beside the first, as text: the median of several races, and their range.

    Two like entrants can differ by a few percent for a whole race, so the races start afresh and rotate the order.
    """
    ratios = []
    for index in range(races):
        entrants = make_entrants()
        first = index % len(entrants)
        laps = race(entrants[first:] + entrants[:first], steps, turn, device)
        base, *others = laps[-first:] + laps[:-first]
        ratios.append([ratio(own, base) for own in others])
    return [summarized(own) for own in zip(*ratios, strict=True)]


def summarized(ratios):
    spread = f" ({min(ratios):.3f} to {max(ratios):.3f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.3f}x{spread}"
