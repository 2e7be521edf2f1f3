"""Keeps the pins of a run in force in plain PyTorch."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from reprlib import repr as brief
from typing import Any

from torch import nn

from .._adapters.lightning_private import is_fabric_module, original_of
from .._locate.pinner import Pinner, describe_lost
from .._report.pin_sources import read_pins
from .._report.records import Pin
from .._report.report import Report
from .._utils.choices import quoted


class PinHandle:
    """What :func:`apply_pins` returns. Its ``pins`` are in force until :meth:`remove`, or the end of its block."""

    def __init__(self, pins: list[Pin], undo: ExitStack) -> None:
        self.pins = pins
        self._undo = undo

    def remove(self) -> None:
        """Take the pins out. A second call does nothing."""
        self._undo.close()

    def __enter__(self) -> "PinHandle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def apply_pins(
    model: nn.Module | Sequence[nn.Module], source: Report | str | os.PathLike[str] | Sequence[Pin]
) -> PinHandle:
    """Keep the lines, functions and submodules that a guard found at fault in FP32. It needs no Trainer and no guard.

    Use it in a ``with`` block, or call ``remove()`` on what it returns. A pinned line or function is pinned for all
    of its callers in the process.

    Args:
        model: The module that was trained, or a list of those that Fabric set up.
        source: A :class:`Report`, the path of a report file or a checkpoint, or some of ``report.pins``. Reading a
            file runs no code from it.

    Returns:
        A handle whose ``remove()`` takes the pins out. It is also a context manager.

    Raises:
        ValueError: If a pin matches nothing, in which case none is applied.

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import Culprit, Pin, Report, apply_pins
        >>> pin = Pin(Culprit("head", "model.py", 12, kind="module", target="head"))
        >>> Report(pins=[pin]).save("precision_report.json")  # A guard writes this file when it finds a fault.
        >>> model = torch.nn.ModuleDict({"head": torch.nn.Linear(4, 4)})
        >>> with apply_pins(model, "precision_report.json"), torch.autocast("cpu"):
        ...     model["head"](torch.ones(4)).dtype
        torch.float32
    """
    models: list[Any] = list(model) if isinstance(model, (list, tuple)) else [model]
    if not all(isinstance(one, nn.Module) for one in models):
        raise TypeError(f"apply_pins takes a torch.nn.Module or a list of them, not {brief(model)}.")
    pinner = Pinner([_unwrapped(one) for one in models])
    stored = read_pins(source)
    pins = pinner.own_among(stored)
    if stored and not pins:
        classes = quoted(dict.fromkeys(str(pin.model) for pin in stored))
        raise ValueError(f"apply_pins: the pins are for {classes}, and the model is of another class.")
    with ExitStack() as undo:
        if lost := [pin for pin in pins if not pinner.pin(pin, undo)]:
            raise ValueError(f"apply_pins: {describe_lost(lost)} No pin was applied.")
        return PinHandle(pins, undo.pop_all())


def _unwrapped(model: nn.Module) -> nn.Module:
    """Strip the wrappers of Fabric, DDP and ``torch.compile``, since a pin names submodules as the bare model does."""
    if is_fabric_module(type(model)):
        return _unwrapped(original_of(model))
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return _unwrapped(model.module)
    return getattr(model, "_orig_mod", model)
