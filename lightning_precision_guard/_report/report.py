"""The public report: its fields, with the methods that save, load and show it."""

import json
import os
from dataclasses import dataclass
from typing import Any

from .._utils.io import read_bytes, write_atomically
from .files import renderer_for
from .plain import parse_report
from .records import Pin, ReportData, portable
from .text import as_text


@dataclass(repr=False)
class Report(ReportData):
    """What a guard or an audit found. It prints as text, and a notebook shows it as a page.

    Args:
        diverged: Whether a difference from FP32 was confirmed.
        checks: The checks, in their order.
        skipped: The reasons for which checks were skipped, each once.
        culprits: The functions and submodules that have to run in FP32.
        message: The text of the divergence warning.
        events: The changes of the precision in force. Each has a ``step``, a ``text``, and a ``kind`` that is "start",
            "schedule", "flags", "pin" or "fallback".
        state: The flags, the hardware and what the probe measured.
        emulated: Whether TF32 was emulated.
        time_share: The share of the run's wall time that went to checks.
        unchecked: What ran in reduced precision and was not compared with FP32, in words.
        sites: The lines at fault. ``culprits`` has the scopes around them.
        fast_share: The share of the matmul and convolution work that stays in reduced precision once the fix is in.
        pins: The fix, for :func:`apply_pins` and the option ``pins``: what was pinned, or what a replay has shown to
            cure.

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import audit
        >>> report = audit(lambda x: (x @ x).sum(), torch.ones(8, 8))
        >>> report.diverged, len(report.checks)
        (False, 1)
    """

    __module__ = "lightning_precision_guard"  # The name that pickles get.

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle may be older than some of the fields. The fix was then to mark the culprits whole.
        defaults = Report(pins=portable(map(Pin, state["culprits"])))
        vars(self).update(vars(defaults) | state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a file, in the format that the suffix names.

        Args:
            path: A path that ends in ``.json``, in ``.html`` for one self-contained page, or in ``.png`` for a plot.

        Raises:
            ValueError: If the suffix names no format.

        Examples:
            >>> from pathlib import Path
            >>> from lightning_precision_guard import Report
            >>> Report().save("report.html")
            >>> Path("report.html").exists()
            True
        """
        render = renderer_for(path)
        write_atomically(path, render(self))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Report":
        """Read a report that was saved as JSON.

        Args:
            path: The path of the file.

        Returns:
            The report.

        Raises:
            ValueError: If the file is damaged, is not a report, or comes from a newer release.

        Examples:
            >>> from lightning_precision_guard import Report
            >>> Report(diverged=True).save("report.json")
            >>> Report.load("report.json").diverged
            True
        """
        content = read_bytes(path)
        try:
            data = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{os.fspath(path)}: damaged, or not a report in JSON ({error})") from None
        try:
            return from_plain(data)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        from .page import as_fragment  # Jinja is slow to import, and most runs never need it.

        return as_fragment(self)


def from_plain(data: object) -> Report:
    """Rebuild a report from what ``to_plain`` gave. Raises ValueError for foreign, newer or damaged data."""
    return Report(**vars(parse_report(data)))
