"""The entry points that Lightning calls for each new Trainer and Fabric.

Unless ``PRECISION_GUARD`` is set, they import nothing.
"""

import os
from typing import Any

from . import VARIABLE


def for_trainer() -> list[Any]:
    if not (options := _options()):
        return []
    from .._adapters.trainer.added_callbacks import callbacks_to_add

    return callbacks_to_add(options)


def for_fabric() -> list[Any]:
    """Hook a guard into the new Fabric's precision plugin, if the variable asks for one, and return no callbacks.

    Fabric calls no hook of a callback that the guard could use.
    """
    if options := _options():
        from .._adapters.fabric.added_adapter import add_guard

        add_guard(options)
    return []


def _options() -> Any:
    if (text := os.environ.get(VARIABLE, "")).strip().lower() in ("", "0", "false", "off", "no"):
        return None
    from .run.variable import options_in

    return options if (options := options_in(text)).enabled else None
