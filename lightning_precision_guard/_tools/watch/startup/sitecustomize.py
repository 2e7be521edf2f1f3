"""Starts to wait for the functions that ``--watch`` names. Python imports this in each of the program's processes."""

import importlib
import importlib.util
import os
import sys


def _leave_search_path() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]


def _import_hidden_sitecustomize() -> None:
    """Import the ``sitecustomize`` that Python would have found without this one, if there is one."""
    this_module = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this_module)  # The import that is running this file looks it up at its end.


def _start() -> None:
    try:
        from lightning_precision_guard._tools.watch.definitions import wait_for_definitions
    except ImportError:  # The program has started a Python of another environment.
        return
    wait_for_definitions()


_leave_search_path()
try:
    _import_hidden_sitecustomize()
finally:
    _start()
