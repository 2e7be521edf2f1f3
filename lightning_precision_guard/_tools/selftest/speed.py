"""Times a training step in FP32, under TF32, and under TF32 with the guard."""

from itertools import repeat
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ... import PrecisionGuard, precision_policy
from ..quiet import bare_trainer, clock
from .models import Perceptron
from .rows import Result
from .target import Target

_LAYERS = 4
_BATCH_SIZE = 4096
_WIDTHS = (64, 128, 256, 512, 1024, 2048, 4096)
_SHORTEST_STEP = 0.015
"""The least time that an FP32 step should take, in seconds. A shorter step would time Python and not the GPU."""
_WARM_UP = 5
_CHECKED_STEP = 25


class _StretchTimer(Callback):
    """A callback that times stretches of steps. Within one the host runs ahead of the device, as in training."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if trainer.global_step in (_WARM_UP, _CHECKED_STEP, _CHECKED_STEP + 1):
            self.times.append(clock(pl_module.device))


def of_policies(target: Target) -> Result:
    """Time a step in FP32, under TF32 and with the guard, and time one check."""
    device = target.device
    guard = PrecisionGuard(check_every_n_steps=_CHECKED_STEP)
    width = _choose_width(device)
    with precision_policy("fp32"):
        fp32, _ = _time_steps(device, width)
    with precision_policy("tf32"):
        tf32, _ = _time_steps(device, width)
    guarded, checked = _time_steps(device, width, guard)

    steps = [check.step for check in guard.report.checks]
    if _CHECKED_STEP not in steps or any(_WARM_UP <= step < _CHECKED_STEP for step in steps):
        problem = f"the guard checked steps {steps}, and was asked for 0 and {_CHECKED_STEP}"
        return Result("fail", "; ".join([problem, *guard.report.skipped]))
    check = max(0.0, checked - guarded)
    detail = (
        f"a step takes: FP32 {fp32:.1f} ms, TF32 {tf32:.1f} ms ({fp32 / tf32:.2f}x), guarded TF32 {guarded:.1f} ms "
        f"({fp32 / guarded:.2f}x) plus {check:.0f} ms for a check; {_LAYERS} layers of {width}, batch {_BATCH_SIZE}"
    )
    figures = {"FP32 ms": fp32, "TF32 ms": tf32, "guarded TF32 ms": guarded, "check ms": check, "width": width}
    return Result("pass", detail, figures) if tf32 < fp32 else Result("note", f"TF32 is no faster; {detail}", figures)


def _choose_width(device: torch.device) -> int:
    """Find the narrowest layer that keeps this GPU busy, which also spares a small GPU's time and memory."""
    with precision_policy("fp32"):
        for width in _WIDTHS:
            batch = torch.ones(_BATCH_SIZE, width, device=device)
            weight = torch.ones(width, width, device=device)
            durations = []
            for _ in range(3):
                start = clock(device)
                batch @ weight
                durations.append(clock(device) - start)
            if 3 * _LAYERS * min(durations) >= _SHORTEST_STEP:  # A layer has one matmul forward and two backward.
                break
    return width


def _time_steps(device: torch.device, width: int, *callbacks: Callback) -> tuple[float, float]:
    """Return the milliseconds of a mean step after the warm-up, and of the last step, which a guard checks."""
    torch.manual_seed(0)
    with device:
        model = Perceptron(width, _LAYERS)
        batch = torch.randn(_BATCH_SIZE, width)
    timer = _StretchTimer()
    bare_trainer(device, _CHECKED_STEP + 1, *callbacks, timer).fit(model, repeat(batch))
    warm, before_check, end = timer.times
    return 1000 * (before_check - warm) / (_CHECKED_STEP - _WARM_UP), 1000 * (end - before_check)
