"""What the command prints and writes once a comparison is done."""

import sys
from pathlib import Path
from typing import Literal

from rich.console import Console

from .results import Comparison, as_rich, conclusion, renderer_for

TableFormat = Literal["table", "csv", "markdown"]


def check_targets(table_file: Path | None, pins_file: Path | None) -> None:
    """Raise if an output file has a wrong suffix or no folder, so that this shows before hours of training."""
    if table_file:
        renderer_for(table_file)
    if pins_file and pins_file.suffix.lower() != ".json":
        raise ValueError(f"Cannot save pins as {str(pins_file)!r}. End the name in '.json'.")
    for path in filter(None, (table_file, pins_file)):
        if not path.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {str(path.parent)!r} for {path.name}.")


def deliver(comparison: Comparison, form: TableFormat, table_file: Path | None, pins_file: Path | None) -> None:
    """Print the comparison, and write its files. The pins come first, since the config names their file."""
    folder = table_file.parent if table_file else "."
    try:
        if saved := comparison.save_pins(pins_file or folder):
            print(f"The recommended pins are in {saved}.", file=sys.stderr)
    finally:  # The table is printed even if the pins cannot be saved.
        _print(comparison, form)
    if table_file:
        comparison.save(table_file)


def _print(comparison: Comparison, form: TableFormat) -> None:
    if form == "csv":
        print(comparison.to_csv(), end="")
        print(conclusion(comparison), file=sys.stderr)
    elif form == "markdown":
        print(comparison.to_markdown(), end="")
    elif sys.stdout.isatty():
        Console().print(as_rich(comparison), crop=False)
    else:
        print(comparison)
