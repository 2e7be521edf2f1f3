"""All the trainings of a comparison: first the searches for pins, and then the timed runs."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import seed_everything
from rich.console import Console
from rich.progress import Progress

from ..._flags.device_state import has_tf32, precision_state
from ..._policy import FP32
from ..._report.records import portable
from ..._report.report import Report
from ..._utils.wording import listed, percent
from ..quiet import without_trace
from .candidates import Candidate
from .recipe import Recipe
from .results import Run
from .sources import BadSource, Job
from .training import Training, fell_back

_FLOAT32 = ("32", "32-true")


class Series:
    """Trains each candidate from each seed, and keeps what the table needs beside the runs."""

    def __init__(self, build: Callable[[int], Job], options: dict[str, Any], emulate: bool | None, show: bool) -> None:
        self._build = build
        self._options = options
        self._emulate = emulate
        self.device = "No device"
        self.emulated = bool(emulate)
        self._hardware: torch.device | None = None
        self.notes: list[str] = []
        self.recipes: dict[str, Recipe] = {}
        # The training loop redraws the bar between steps, since a thread of its own would disturb the timing.
        self._bar = Progress(console=Console(stderr=True), auto_refresh=False, disable=not show, redirect_stdout=False)
        self._task = self._bar.add_task("")
        self._done = 0

    def run(self, candidates: list[Candidate], seeds: list[int]) -> list[Run]:
        searches = sum(candidate.pinned for candidate in candidates)
        with self._bar as bar:
            bar.update(self._task, total=searches + len(candidates) * len(seeds))
            rows: dict[Candidate, Report | None] = {}
            for candidate in candidates:
                pins = self._search(candidate, seeds[0]) if candidate.pinned else None
                rows.setdefault(candidate if pins else candidate.unpinned, pins)
            bar.update(self._task, total=searches + len(rows) * len(seeds))
            # Policies take turns, so that a machine that warms up or gets busy slows all alike.
            runs = [self._run(candidate, pins, seed) for seed in seeds for candidate, pins in rows.items()]
            bar.update(self._task, description=f"{len(runs)} runs", completed=self._done)
        if self._hardware is not None and not self.emulated:
            self.notes += _on_hardware(self._hardware, list(rows))
        return runs

    def _search(self, candidate: Candidate, seed: int) -> Report | None:
        """Train a candidate once to find its pins, and return them in portable form, or None if there are none.

        Every outcome adds a note.
        """
        try:
            with self._training(candidate, seed, f"{candidate.unpinned}, looking for pins") as training:
                report = training.search(self._advance)
        except BadSource:
            raise
        except Exception as error:
            self.notes.append(f"No row for {candidate}: the search for pins raised {_one_line(error).rstrip('.')}.")
            return None
        given = training.own_pins.pins if training.own_pins else []
        found = [pin for pin in portable(report.pins) if pin not in given]
        if fell_back(report) or not found:
            self.notes.append(f"No row for {candidate}: {_why_no_pins(report)}.")
            return None
        names = listed(list(dict.fromkeys(pin.name for pin in found)))
        share = "" if report.fast_share is None else f" {percent(report.fast_share)} of the matmul work stays reduced."
        self.notes.append(f"{candidate} keeps {names} in FP32.{share}")
        return Report(pins=portable(report.pins))

    def _run(self, candidate: Candidate, pins: Report | None, seed: int) -> Run:
        try:
            with self._training(candidate, seed, f"{candidate}, seed {seed}") as training:
                if not self.recipes:
                    self.notes[:0] = _on_own_precision(training)
                self.recipes[str(candidate)] = training.recipe(pins)
                return training.run(pins, self._advance)
        except BadSource:
            raise
        except Exception as error:
            return Run(str(candidate), seed, error=_one_line(error))

    @contextmanager
    def _training(self, candidate: Candidate, seed: int, description: str) -> Iterator[Training]:
        self._bar.update(self._task, description=description, completed=self._done, refresh=True)
        try:
            with without_trace(), tempfile.TemporaryDirectory() as folder:
                seed_everything(seed, workers=True)
                job = self._build(seed)
                job.trainer.update(copy.deepcopy(self._options))  # Callbacks keep state.
                training = Training(job, candidate, seed, self._emulate, folder)
                self.device = precision_state(training.device).device_name
                self.emulated = training.emulated
                self._hardware = training.device
                yield training
        finally:
            self._done += 1

    def _advance(self, share: float) -> None:
        completed = self._done + int(50 * share) / 50
        self._bar.update(self._task, completed=completed, refresh=completed != self._bar.tasks[0].completed)


def _why_no_pins(report: Report) -> str:
    if fell_back(report):
        return "pins did not cure the run, and the guard fell back to FP32"
    if report.diverged:
        return "the run differs from FP32, and no pin helps"
    if not report.checks:
        reason = report.skipped[0].rstrip(".") if report.skipped else "nothing ran in reduced precision"
        return f"the guard checked no step ({reason})"
    return "the guard found nothing to pin"


def _on_hardware(device: torch.device, rows: list[Candidate]) -> list[str]:
    """Return notes on what this device cannot show."""
    notes = ["The times are this CPU's, and say nothing about a GPU."] if device.type == "cpu" else []
    if not has_tf32(device) and any(row.policy != FP32 for row in rows):
        notes.append("This device has no TF32 and the emulator is off, so the table says nothing about TF32.")
    return notes


def _on_own_precision(training: Training) -> list[str]:
    """Return a note on what became of the user's own ``precision``, unless that is float32."""
    if training.own_precision in _FLOAT32:
        return []
    if training.candidate.precision:
        return [f"Your Trainer's precision, {training.own_precision}, was set aside: each row trains as its name says."]
    return [
        f"Every row keeps your Trainer's precision, {training.trainer.precision}, so the baseline too was not trained "
        "in FP32. For one that is, add bf16-mixed or 16-mixed to the policies."
    ]


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
