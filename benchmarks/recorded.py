"""The cost of a check from a recording, beside that of one which runs the step's code again."""

import gc
import statistics
import threading
from contextlib import redirect_stderr
from io import StringIO

from benchmarks.measuring import now, peak_bytes, tf32_hardware
from lightning_precision_guard import LoopGuard

WAYS = ("run again", "loop recorded", "step recorded")


def _loss_function(module, guard, way):
    def with_a_thread(batch):
        thread = threading.Thread(target=int)
        thread.start()
        thread.join()
        return module.training_step(batch)

    if way == "loop recorded":
        return module.training_step
    return guard.watch(module.training_step if way == "run again" else with_a_thread)


def _train(make_module, way, steps, device, **options):
    """Returns the seconds of each step of a plain loop, in which every other step is checked."""
    module = make_module().to(device)
    batch = module.make_batch(device)
    optimizer = module.configure_optimizers()
    guard = LoopGuard(module.network, optimizer, check_every_n_steps=2, **options)
    seconds = []
    with tf32_hardware(), redirect_stderr(StringIO()), guard:
        loss_of = _loss_function(module, guard, way)
        for _ in range(steps):
            started = now(device)
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()
            seconds.append(now(device) - started)
    if options.get("shadow", True) and (guard.report.skipped or len(guard.report.checks) < steps // 2):
        raise RuntimeError(f"{steps // 2} checks were due:\n{guard.report}")
    return seconds


def _peak(make_module, way, device, shadow):
    gc.collect()  # What an earlier run frees meanwhile would count against this one.
    return peak_bytes(lambda: _train(make_module, way, 3, device, shadow=shadow), device)


def recorded(setting):
    """A quiet check in a plain loop: its time in steps, and its memory in copies of the parameters."""
    yield "model", "way", "check", "memory"
    for name, make in setting.models().items():
        if name not in ("ResNet-18", "transformer"):
            continue
        size = sum(weight.nbytes for weight in make().parameters())
        for way in WAYS:
            seconds = _train(make, way, 2 * setting.steps(12), setting.device)
            ratio = statistics.median(seconds[2::2]) / statistics.median(seconds[3::2])
            extra = _peak(make, way, setting.device, shadow=True) - _peak(make, way, setting.device, shadow=False)
            yield name, way, f"{ratio - 1:.2f} steps", f"{extra / size:.2f}"
