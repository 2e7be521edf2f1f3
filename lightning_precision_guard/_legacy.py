"""Keeps the pickles of release 0.1 loadable, although the private modules that they name have moved."""

import sys
from dataclasses import asdict
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any


class Released(SimpleNamespace):
    """The attributes of an object whose class is gone. Its owner takes from them what it needs."""


# For each old module, where its names are now.
_MOVED = {
    "_adapters.callback": {"PrecisionGuard": "_adapters.trainer.callback.PrecisionGuard"},
    "_monitor.monitor": {"Monitor": "_legacy.Released"},
    "_adapters.plugin": {name: f"_adapters.fabric.plugin.{name}" for name in ("PrecisionGuardPlugin", "_revive")},
    "_adapters.fabric_run": {"FabricRun": "_legacy.Released"},
    "_adapters.fabric_calls": {"Calls": "_legacy.Released"},
    "_adapters.fabric_clock": {"Clock": "_legacy.Released"},
    "_adapters.fabric_parts": {"Parts": "_legacy.Released"},
    "_monitor.courier": {"Courier": "_legacy.Released"},
    "_monitor.judge": {"Judge": "_check.verdict.ErrorHistory"},
    "_monitor.memory": {"Memory": "_guard.state.GuardState"},
    "_patches": {"_same": "_utils.patching._same"},
    "_records": {
        **{name: f"_report.records.{name}" for name in ("Check", "Culprit", "Event", "Limit", "Pin", "Site")},
        "PrecisionState": "_report.precision_state.PrecisionState",
        "Report": "_report.report.Report",
    },
}


def _find(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    module, _, attribute = names[name].rpartition(".")
    return getattr(import_module(f"{__package__}.{module}"), attribute)


def add_moved_modules(package: str) -> None:
    """Make the old modules that lay directly in a package importable."""
    for old, names in _MOVED.items():
        if (name := f"{__package__}.{old}").rpartition(".")[0] == package:
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name])["__getattr__"] = partial(_find, names)


def plain_guard(stored: dict[str, Any] | Released) -> dict[str, Any]:
    """Return a pickled guard as plain data. The first pickles hold the objects themselves."""
    if isinstance(stored, dict):
        return stored
    return {
        "options": asdict(stored.options),
        "state": stored._memory.to_state(),
        "time_share": stored._memory.report.time_share,
        "was_loaded": stored._was_loaded,
        "spawn_file": None,
    }
