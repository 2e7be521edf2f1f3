"""A comparison as a terminal table, Markdown or CSV."""

import csv
import io
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from ..._utils.io import write_atomically
from .results import Comparison, Run, Spread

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


def as_rich(comparison: Comparison) -> Group:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in _HEADINGS:
        table.add_column(heading, overflow="fold")
    for *cells, verdict in _rows(comparison):
        table.add_row(*map(Text, cells), Text(verdict, _STYLES.get(verdict, "")))  # Text: names are not markup.
    failures = [Text(line, "red") for line in _failures(comparison)]
    return Group(Text(_caption(comparison)), table, *failures, Text(comparison.advice, "bold"))


def as_text(comparison: Comparison) -> str:
    page = io.StringIO()
    Console(file=page, width=120, force_terminal=False, force_jupyter=False).print(as_rich(comparison))
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def as_markdown(comparison: Comparison) -> str:
    rows = [_HEADINGS, ["---"] * len(_HEADINGS), *_rows(comparison)]
    table = "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
    return "\n\n".join([_caption(comparison), table, *_failures(comparison), comparison.advice]) + "\n"


def as_csv(comparison: Comparison) -> str:
    page = io.StringIO()
    writer = csv.DictWriter(page, _CSV_COLUMNS.split(","), lineterminator="\n")
    writer.writeheader()
    for summary in comparison.summaries.values():
        row = {
            "policy": summary.policy,
            "seeds": summary.seeds,
            "emulated": comparison.emulated,
            "seconds_per_step": summary.seconds_per_step,
            "speedup": summary.speedup,
        }
        for name, score in summary.scores.items():
            strict = {"fp32_mean": score.in_fp32.mean, "fp32_std": score.in_fp32.std}
            own = {"as_trained_mean": score.as_trained.mean, "as_trained_std": score.as_trained.std}
            writer.writerow({**row, "metric": name, **strict, **own, "verdict": score.verdict})
        if not summary.scores:
            writer.writerow(row)
    for run in _failed(comparison):
        error = f"seed {run.seed}: {run.error}"
        writer.writerow({"policy": run.policy, "emulated": comparison.emulated, "verdict": "failed", "error": error})
    return page.getvalue()


def renderer_for(path: str | os.PathLike[str]) -> Callable[[Comparison], str]:
    renderer = {".csv": as_csv, ".md": as_markdown}.get(Path(path).suffix.lower())
    if renderer is None:
        raise ValueError(f"Cannot save a comparison as {os.fspath(path)!r}. End the name in '.csv' or '.md'.")
    return renderer


def save(comparison: Comparison, path: str | os.PathLike[str]) -> None:
    write_atomically(path, renderer_for(path)(comparison).encode())


def _caption(comparison: Comparison) -> str:
    seeds = len({run.seed for run in comparison.runs})
    text = f"{comparison.device}; " + (f"mean ± standard deviation over {seeds} seeds." if seeds > 1 else "one seed.")
    return text + (" TF32 is emulated, so the times say nothing about a GPU." if comparison.emulated else "")


def _rows(comparison: Comparison) -> Iterator[list[str]]:
    for policy in dict.fromkeys(run.policy for run in comparison.runs):
        if summary := comparison.summaries.get(policy):
            time = "-" if summary.seconds_per_step is None else f"{1000 * summary.seconds_per_step:.2f}"
            lead = [policy, time, "-" if summary.speedup is None else f"{summary.speedup:.2f}x"]
            for name, score in summary.scores.items():
                yield [*lead, name, _spread(score.in_fp32), _spread(score.as_trained), score.verdict]
                lead = ["", "", ""]
            if not summary.scores:
                yield [*lead, "-", "-", "-", "-"]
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
