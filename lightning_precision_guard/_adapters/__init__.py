"""The callback and the plugin. They describe a run and its steps to the monitor."""

import sys
from importlib import import_module
from types import ModuleType

from .._legacy import add_moved_modules

add_moved_modules(__name__)


def import_keeping_logger(name: str) -> ModuleType:
    """Import one of Lightning's packages, and keep the present rank-zero logger.

    Each package replaces that logger with its own, and the user may have silenced the present one.
    """
    shared = sys.modules.get("lightning_utilities.core.rank_zero")
    logger = getattr(shared, "log", None)
    try:
        return import_module(name)
    finally:
        if shared and logger:
            vars(shared)["log"] = logger
