"""TF32 speed without the risk, for PyTorch Lightning and Fabric."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import _legacy

if TYPE_CHECKING:
    from ._adapters.fabric.plugin import PrecisionGuardPlugin
    from ._adapters.loop.loop_guard import LoopGuard
    from ._adapters.trainer.callback import PrecisionGuard
    from ._emulator import emulate_tf32
    from ._flags.device_state import precision_state
    from ._flags.override import precision_policy
    from ._policy import Policy
    from ._replay.thread_state import in_shadow, keep_writes
    from ._report.precision_state import PrecisionState
    from ._report.records import Check, Culprit, Limit, Pin, Site
    from ._report.report import Report
    from ._strict.region import strict_fp32
    from ._tools.apply_pins import apply_pins
    from ._tools.audit import assert_precision_safe, audit, replay_failure
    from ._tools.compare import compare_policies
    from ._utils.errors import PrecisionDivergenceError, PrecisionDivergenceWarning, PrecisionGuardWarning

__version__ = "0.2.0"

_legacy.add_moved_modules(__name__)

__all__ = [
    "Check",
    "Culprit",
    "Limit",
    "LoopGuard",
    "Pin",
    "Policy",
    "PrecisionDivergenceError",
    "PrecisionDivergenceWarning",
    "PrecisionGuard",
    "PrecisionGuardPlugin",
    "PrecisionGuardWarning",
    "PrecisionState",
    "Report",
    "Site",
    "apply_pins",
    "assert_precision_safe",
    "audit",
    "compare_policies",
    "emulate_tf32",
    "in_shadow",
    "keep_writes",
    "precision_policy",
    "precision_state",
    "replay_failure",
    "strict_fp32",
]

# Names load on first use, so that `precision-guard --help` needs no torch and `strict_fp32` no Lightning.
_HOMES = {
    "._adapters.trainer.callback": ["PrecisionGuard"],
    "._adapters.fabric.plugin": ["PrecisionGuardPlugin"],
    "._adapters.loop.loop_guard": ["LoopGuard"],
    "._emulator": ["emulate_tf32"],
    "._utils.errors": ["PrecisionDivergenceError", "PrecisionDivergenceWarning", "PrecisionGuardWarning"],
    "._flags.override": ["precision_policy"],
    "._policy": ["Policy"],
    "._flags.device_state": ["precision_state"],
    "._report.precision_state": ["PrecisionState"],
    "._report.records": ["Check", "Culprit", "Limit", "Pin", "Site"],
    "._report.report": ["Report"],
    "._replay.thread_state": ["in_shadow", "keep_writes"],
    "._strict.modules": ["StrictMethod"],  # Only pickles use this name, so it is not in __all__.
    "._strict.region": ["strict_fp32"],
    "._tools.apply_pins": ["apply_pins"],
    "._tools.audit": ["assert_precision_safe", "audit", "replay_failure"],
    "._tools.compare": ["compare_policies"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(import_module(home, __name__), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
