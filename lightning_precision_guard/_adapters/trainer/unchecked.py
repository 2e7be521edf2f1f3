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
    """An epoch's end may also compute on the 16-bit results that the steps have collected."""
    for hook, stage in _EPOCH_ENDS[run.main_stage].items():
        rounds = run.half or (run.any_tf32 and run.is_fast("epoch_end"))
        if rounds and has_own(module, hook) and not run.is_strict(stage):
            yield hook


def has_own(owner: object, hook: str) -> bool:
    """Whether a hook is not Lightning's default."""
    code = getattr(getattr(owner, hook, None), "__code__", None)
    return code is not None and not is_plumbing(code.co_filename)
