"""Names what a Trainer runs in reduced precision and no check sees."""

from collections.abc import Iterator
from typing import Any

from ..._monitor.run import PrecisionRun
from ..._utils.user_code import is_plumbing

_EPOCH_ENDS = {
    "train": {"on_train_epoch_end": "train", "on_validation_epoch_end": "validate"},
    "validate": {"on_validation_epoch_end": "validate"},
    "test": {"on_test_epoch_end": "test"},
    "predict": {"on_predict_epoch_end": "predict"},
}


def unchecked_hooks(module: Any, run: PrecisionRun) -> Iterator[str]:
    """Yield the names of the module's own epoch-end hooks that run in reduced precision.

    Under 16 bits they all count, as such a hook may compute on the 16-bit results that the steps have collected.
    """
    for hook, stage in _EPOCH_ENDS[run.main_stage].items():
        rounds = run.half or (run.any_tf32 and run.is_fast("epoch_end"))
        if rounds and has_own(module, hook) and not run.is_strict(stage):
            yield hook


def has_own(owner: object, hook: str) -> bool:
    """Return whether ``owner`` defines a hook itself, in place of Lightning's default."""
    code = getattr(getattr(owner, hook, None), "__code__", None)
    return code is not None and not is_plumbing(code.co_filename)
