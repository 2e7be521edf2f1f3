"""What a comparison measured and concluded, and its table for a terminal, in Markdown or as CSV."""

import csv
import io
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from ..._utils.io import write_atomically
from .recipe import Recipe

Verdict = Literal["baseline", "same", "better", "worse", "differs", "cannot tell"]

_HEADINGS = ("policy", "ms/step", "speed-up", "metric", "scored in FP32", "scored as trained", "against FP32")
_CSV_COLUMNS = (
    "policy,seeds,emulated,seconds_per_step,speedup,metric,fp32_mean,fp32_std,as_trained_mean,as_trained_std,"
    "verdict,error"
)
_STYLES = {
    "same": "green",
    "better": "green",
    "cannot tell": "yellow",
    "worse": "red",
    "differs": "red",
    "failed": "red",
}


@dataclass(frozen=True)
class Run:
    """One training under one policy from one seed."""

    policy: str
    seed: int
    seconds_per_step: float | None = None
    """The median after warm-up, without data loading and validation."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The trained model's validation metrics, under the policy that trained it."""
    metrics_fp32: dict[str, float] = field(default_factory=dict)
    """The same model's validation metrics, in strict FP32."""
    error: str | None = None
    """Why the run failed, if it did."""


@dataclass(frozen=True)
class Spread:
    """A value over the seeds. ``std`` is None for a single seed."""

    mean: float
    std: float | None


@dataclass(frozen=True)
class Score:
    """One validation metric of the models that one policy trained."""

    in_fp32: Spread
    as_trained: Spread
    verdict: Verdict
    """How ``in_fp32`` compares with that of the FP32 runs: "baseline", "same", "better", "worse", "differs" (where
    it is not known which way is better) or "cannot tell"."""
    scoring_differs: bool
    """Whether the same model scores differently under the policy than in FP32."""


@dataclass(frozen=True)
class Summary:
    """The runs of one policy that finished."""

    policy: str
    seeds: int
    seconds_per_step: float | None
    speedup: float | None
    """The speed-up over FP32. None under emulation."""
    scores: dict[str, Score]


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of :func:`compare_policies`. It prints as a table."""

    runs: list[Run]
    """Every timed training, those that failed included."""
    summaries: dict[str, Summary]
    """The summary of each row by its name, such as "tf32" or "bf16-mixed+pins"."""
    recommended: str | None
    """The name of the recommended row, or None if there is no recommendation, as when the seeds cannot tell."""
    advice: str
    """The recommendation and its grounds, in words."""
    device: str
    """The name of the device that ran the trainings."""
    emulated: bool
    """Whether TF32 was emulated. The times then say nothing about a GPU."""
    notes: tuple[str, ...] = ()
    """What each search for pins found, what became of the Trainer's own precision, and what the device cannot show."""
    _recipe: Recipe | None = field(default=None, init=False)

    @property
    def config(self) -> str | None:
        """The recommendation as YAML for a LightningCLI, or None if there is no recommendation."""
        return self._recipe.as_yaml() if self._recipe else None

    @property
    def python(self) -> str | None:
        """The recommendation as Python code that builds ``trainer``, or None if there is no recommendation."""
        return self._recipe.as_python() if self._recipe else None

    def save_pins(self, path: str | os.PathLike[str] = ".") -> str | None:
        """Write the recommendation's pins, if it has any.

        Args:
            path: A ``.json`` file, or a folder, in which no file is overwritten.

        Returns:
            The path of the file, which ``config`` and ``python`` name from then on, or None if there are no pins.
        """
        return self._recipe.save_pins(path) if self._recipe else None

    def to_csv(self) -> str:
        """Return the table as CSV, with a line for each policy and metric, and one for each run that failed."""
        page = io.StringIO()
        writer = csv.DictWriter(page, _CSV_COLUMNS.split(","), lineterminator="\n")
        writer.writeheader()
        for summary in self.summaries.values():
            row = {
                "policy": summary.policy,
                "seeds": summary.seeds,
                "emulated": self.emulated,
                "seconds_per_step": summary.seconds_per_step,
                "speedup": summary.speedup,
            }
            for name, score in summary.scores.items():
                strict = {"fp32_mean": score.in_fp32.mean, "fp32_std": score.in_fp32.std}
                own = {"as_trained_mean": score.as_trained.mean, "as_trained_std": score.as_trained.std}
                writer.writerow({**row, "metric": name, **strict, **own, "verdict": score.verdict})
            if not summary.scores:
                writer.writerow(row)
        for run in _failed(self):
            error = f"seed {run.seed}: {run.error}"
            writer.writerow({"policy": run.policy, "emulated": self.emulated, "verdict": "failed", "error": error})
        return page.getvalue()

    def to_markdown(self) -> str:
        """Return the table as Markdown, followed by the notes, the advice and the config to paste."""
        rows = [_HEADINGS, ["---"] * len(_HEADINGS), *_rows(self)]
        table = "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
        code = [f"```yaml\n{self.config}```", f"```python\n{self.python}```"] if self._recipe else []
        return "\n\n".join([_caption(self), table, *_failures(self), *self.notes, self.advice, *code]) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table to a file, in the format that the suffix names.

        Args:
            path: A path that ends in ``.csv``, or in ``.md`` for Markdown.
        """
        write_atomically(path, renderer_for(path)(self).encode())

    def __repr__(self) -> str:
        page = io.StringIO()
        Console(file=page, width=120, force_terminal=False, force_jupyter=False).print(as_rich(self), crop=False)
        return "\n".join(line.rstrip() for line in page.getvalue().splitlines())

    _repr_markdown_ = to_markdown


def attach_recipe(comparison: Comparison, recipe: Recipe) -> None:
    """Set the recipe that ``config`` and ``python`` render. It is kept out of the class's public signature."""
    object.__setattr__(comparison, "_recipe", recipe)


def as_rich(comparison: Comparison) -> Group:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in _HEADINGS:
        table.add_column(heading, overflow="fold")
    for *cells, verdict in _rows(comparison):
        table.add_row(*map(Text, cells), Text(verdict, _STYLES.get(verdict, "")))  # Text keeps names from being markup.
    failures = [Text(line, "red") for line in _failures(comparison)]
    words = [*map(Text, comparison.notes), Text(comparison.advice, "bold")]
    code = [Text(block, no_wrap=True, overflow="ignore") for block in _to_paste(comparison)]
    return Group(Text(_caption(comparison)), table, *failures, *words, *code)


def conclusion(comparison: Comparison) -> str:
    """Return the notes, the advice and the code to paste, for a format such as CSV that has no room for them."""
    return "\n".join([*comparison.notes, comparison.advice, *_to_paste(comparison)])


def _to_paste(comparison: Comparison) -> list[str]:
    blocks = {"In Python": comparison.python, "In a LightningCLI config": comparison.config}
    return [f"\n# {heading}:\n{code.rstrip()}" for heading, code in blocks.items() if code]


def renderer_for(path: str | os.PathLike[str]) -> Callable[[Comparison], str]:
    renderer = {".csv": Comparison.to_csv, ".md": Comparison.to_markdown}.get(Path(path).suffix.lower())
    if renderer is None:
        raise ValueError(f"Cannot save a comparison as {os.fspath(path)!r}. End the name in '.csv' or '.md'.")
    return renderer


def _caption(comparison: Comparison) -> str:
    seeds = len({run.seed for run in comparison.runs})
    spread = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    text = f"{comparison.device}; {spread}."
    if comparison.emulated:
        text += " TF32 is emulated, so the times say nothing about a GPU."
    return text


def _rows(comparison: Comparison) -> Iterator[list[str]]:
    for policy in dict.fromkeys(run.policy for run in comparison.runs):
        if summary := comparison.summaries.get(policy):
            time = "-" if summary.seconds_per_step is None else f"{1000 * summary.seconds_per_step:.2f}"
            speedup = "-" if summary.speedup is None else f"{summary.speedup:.2f}x"
            first_cells = [policy, time, speedup]
            for name, score in summary.scores.items():
                yield [*first_cells, name, _spread(score.in_fp32), _spread(score.as_trained), score.verdict]
                first_cells = ["", "", ""]
            if not summary.scores:
                yield [*first_cells, "-", "-", "-", "-"]
        for run in _failed(comparison):
            if run.policy == policy:
                yield [policy, "-", "-", f"(seed {run.seed})", "-", "-", "failed"]


def _failed(comparison: Comparison) -> list[Run]:
    return [run for run in comparison.runs if run.error is not None]


def _failures(comparison: Comparison) -> list[str]:
    runs_by_error: dict[str | None, list[str]] = {}
    for run in _failed(comparison):
        runs_by_error.setdefault(run.error, []).append(f"{run.policy} seed {run.seed}")
    return [f"Failed ({', '.join(runs)}): {error}" for error, runs in runs_by_error.items()]


def _spread(spread: Spread) -> str:
    if spread.std is None or not math.isfinite(spread.mean):
        return f"{spread.mean:.4g}"
    return f"{spread.mean:.4g} ± {spread.std:.2g}"
