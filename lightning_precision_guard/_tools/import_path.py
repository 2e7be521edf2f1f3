"""Lets a tool import the user's modules."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def importing_from(*folders: Path) -> Iterator[None]:
    """Put folders on ``sys.path`` for a block, as running a script would. Entries that the block adds stay."""
    entries = [str(folder.resolve()) for folder in folders]
    sys.path[:0] = entries
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for entry in entries:
            if entry in sys.path:
                sys.path.remove(entry)
