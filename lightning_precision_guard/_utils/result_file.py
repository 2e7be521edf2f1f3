"""A file that carries a result from a child process to its parent, and outlasts a crash of the child."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from .io import write_atomically


class ResultFile:
    """One JSON object, which the child replaces whole each time, so the parent never reads half of it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, result: dict[str, Any]) -> None:
        """Store the result, unless the folder is gone. A child may outlive its parent, or run on another machine."""
        with suppress(OSError):
            if self.path.parent.is_dir():
                write_atomically(self.path, json.dumps(result).encode())

    def read(self) -> dict[str, Any] | None:
        """Return the latest result, or None if none was written."""
        try:
            result: dict[str, Any] = json.loads(self.path.read_bytes())
        except OSError:
            return None
        return result
