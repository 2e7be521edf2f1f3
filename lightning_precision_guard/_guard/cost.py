"""The share of a run's time that goes to checks. It is reported, and never changes the schedule."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._replay.step import Step
from .._utils.wording import percent

_AFFORDABLE_SHARE = 0.05
_LONG_RUN_STEPS = 1000
_LONG_RUN_SECONDS = 1800


@contextmanager
def giving_memory_back(device: torch.device) -> Iterator[None]:
    """Free what the block added to CUDA's cache. NCCL and cuBLAS allocate outside it, and could find the card full."""
    reserved = torch.cuda.memory_reserved(device) if device.type == "cuda" else None
    try:
        yield
    finally:
        if reserved is not None and torch.cuda.memory_reserved(device) > reserved:
            torch.cuda.empty_cache()


class Cost:
    """The time that the checks of a run have taken."""

    def __init__(self) -> None:
        self._started_at = time.perf_counter()
        self._seconds = {"train": 0.0, "evaluate": 0.0}
        self._first_step: int | None = None
        self._has_advised = False

    @contextmanager
    def timing(self, step: Step) -> Iterator[None]:
        if step.device.type == "cuda":  # The last step's kernels are not the guard's time.
            torch.cuda.current_stream(step.device).synchronize()
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds["train" if step.position.stage == "train" else "evaluate"] += time.perf_counter() - start

    @property
    def share(self) -> float:
        return sum(self._seconds.values()) / (time.perf_counter() - self._started_at)

    def advice(self, step: int) -> str | None:
        """Return advice on how to spend less on checks, or None if they are affordable.

        It is given once, and only in a long run, since the early checks are dense on purpose.
        """
        self._first_step = step if self._first_step is None else self._first_step
        seconds = time.perf_counter() - self._started_at
        is_long = step - self._first_step >= _LONG_RUN_STEPS or (seconds >= _LONG_RUN_SECONDS and step > 256)
        if self._has_advised or not is_long or self.share <= _AFFORDABLE_SHARE:
            return None
        self._has_advised = True
        remedy = "Raise check_every_n_steps"
        if self._seconds["evaluate"] > self._seconds["train"]:
            remedy = "Validate less often, or pass strict_stages='validate',"
        return f"checks took {percent(self.share)} of the run so far. {remedy} to spend less."
