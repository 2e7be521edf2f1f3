"""Imports Lightning's packages without side effects on the user's program."""

import sys
from importlib import import_module
from types import ModuleType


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


def standalone_class(module: str, name: str) -> type:
    """Return a class of Lightning's standalone package, or an empty class if that cannot be imported.

    A subclass of both packages' classes is accepted by both.
    """
    try:
        cls: type = getattr(import_keeping_logger(module), name)
    except Exception:  # The package is absent, or too old for this torch.
        return type(name, (), {})
    return cls
