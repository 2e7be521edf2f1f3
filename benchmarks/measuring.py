"""Measures time and memory, and interleaves training runs so that their times can be compared."""

import ctypes
import gc
import itertools
import re
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from torch.profiler import ProfilerActivity, profile

from lightning_precision_guard import precision_policy
from lightning_precision_guard._flags import device_state

_M_MMAP_THRESHOLD = -3
_RESET_PEAK = "5"


def now(device):
    """Reads the clock. On a CPU it is the process's CPU time, which other work disturbs less than wall time."""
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


def peak_resident_bytes(work):
    """The most memory that the process holds during ``work``, above what it held before. It needs Linux and glibc.

    Unlike the profiler, this sees what other threads free, as gloo's do. It leaves the process's allocations slow.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 4096)  # Each freed tensor then goes back to the system at once.
    gc.collect()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    before = _resident_peak()
    work()
    return _resident_peak() - before


def _resident_peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def tf32_hardware():
    """Allows TF32, and tells the guard that a CPU has it, so that it makes checks while all arithmetic stays FP32.

    The only public way is ``emulate=True``, which slows the steps and so would lower every ratio.
    """
    has_tf32 = device_state.has_tf32
    pretending = mock.patch.object(device_state, "has_tf32", lambda device: device.type == "cpu" or has_tf32(device))
    with pretending, precision_policy("tf32"):
        yield


@dataclass
class Variant:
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


def make_trainer(callbacks, device, **options):
    return L.Trainer(
        callbacks=list(callbacks),
        accelerator=device,
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )


def fit(variant, steps, device, between=lambda step: None):
    torch.manual_seed(0)
    module = variant.make_module()
    trainer = make_trainer(variant.callbacks, device, **variant.options)
    batches = _Batches(module.make_batch(device), steps, between)
    between(None)
    trainer.fit(module, batches)
    return module


def interleave(variants, steps, turn, device):
    """Trains each variant in its own thread, in turns, so that all meet the same load on the machine.

    Returns, for each variant, the seconds of its start-up and then those of each ``turn`` steps.
    """
    gates = [threading.Semaphore(0) for _ in variants]
    times, failures = [[] for _ in variants], []

    def run(index):
        started, following = 0.0, gates[(index + 1) % len(variants)]

        def between(step):
            nonlocal started
            if step is not None and step % turn == 0:
                times[index].append(now(device) - started)
                detects_anomalies = torch.is_anomaly_enabled()  # The switch is process-wide.
                torch.set_anomaly_enabled(False)
                following.release()
                gates[index].acquire()
                if failures:
                    raise RuntimeError("another variant failed")
                torch.set_anomaly_enabled(detects_anomalies)
            if step is None or step % turn == 0:
                started = now(device)

        gates[index].acquire()
        try:
            fit(variants[index], steps, device, between)
            times[index].append(now(device) - started)
        except Exception as error:
            failures.append(error)
        following.release()

    threads = [threading.Thread(target=run, args=(index,), daemon=True) for index in range(len(variants))]
    for thread in threads:
        thread.start()
    gates[0].release()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return times


def typical_ratio(times, base):
    """The median over neighbouring turns, leaving out the start-up, the first turn and the last."""
    return statistics.median(own / other for own, other in zip(times[2:-1], base[2:-1], strict=True))


def interleaved_ratios(make_variants, repeats, steps, turn, device):
    """Each variant beside the first, as text: the median of several repeats, and their range.

    Two like variants can differ by a few percent for a whole run, so the repeats start afresh and rotate the order.
    """
    ratios = []
    for index in range(repeats):
        variants = make_variants()
        first = index % len(variants)
        times = interleave(variants[first:] + variants[:first], steps, turn, device)
        base, *others = times[-first:] + times[:-first]
        ratios.append([typical_ratio(own, base) for own in others])
    return [summarized(own) for own in zip(*ratios, strict=True)]


def summarized(ratios):
    spread = f" ({min(ratios):.3f} to {max(ratios):.3f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.3f}x{spread}"
