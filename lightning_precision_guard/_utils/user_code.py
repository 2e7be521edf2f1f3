"""Tells the user's own code from that of libraries, and finds the function that a piece of code belongs to."""

import os
import sysconfig
from functools import lru_cache
from typing import Literal

Origin = Literal["user", "library", "torch", "python", "guard"]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TOOLS = f"{_PACKAGE}_tools{os.sep}"
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_MOST_OBJECTS, _MOST_ITEMS = 200_000, 10_000


@lru_cache(maxsize=4096)
def origin_of(file: str) -> Origin:
    """Whose code a file holds. The models of the demo and the selftest count as a user's."""
    if file.startswith(_PACKAGE):
        return "user" if file.startswith(_TOOLS) and "model" in os.path.basename(file) else "guard"
    if "site-packages" in file or "dist-packages" in file:
        return "torch" if f"-packages{os.sep}torch{os.sep}" in file else "library"
    return "python" if file.startswith(_PYTHON) else "user"


def is_installed(file: str) -> bool:
    return origin_of(file) in ("library", "torch")
