"""The guard's options, validated. They may come from Python, YAML, a command line or Hydra."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ._policy import TF32, Policy, as_policy
from ._utils.choices import choose

STAGES = ("train", "validate", "test", "predict")
REACTIONS = ("warn", "raise", "fallback", "pin")


@dataclass
class Options:
    policy: Any = TF32
    strict_stages: Any = ()
    strict_modules: Any = ()
    strict_functions: Any = ()
    schedule: Any = field(default_factory=dict)
    shadow: bool = True
    check_every_n_steps: Any = "auto"
    loss_tolerance: Any = None
    grad_tolerance: Any = None
    metric_tolerance: Any = None
    on_divergence: str = "warn"
    emulate: bool = False
    enabled: bool = True
    save_failure: bool = False

    def __post_init__(self) -> None:
        self.policy = as_policy(self.policy)
        stages = _names("strict_stages", self.strict_stages)
        self.strict_stages = tuple(dict.fromkeys(choose("strict_stages", stage, STAGES) for stage in stages))
        self.strict_modules = _names("strict_modules", self.strict_modules)
        self.strict_functions = _names("strict_functions", self.strict_functions)
        self.schedule = _schedule(self.schedule)
        self.check_every_n_steps = _interval(self.check_every_n_steps)
        self.on_divergence = choose("on_divergence", self.on_divergence, REACTIONS)
        for option in ("loss_tolerance", "grad_tolerance", "metric_tolerance"):
            setattr(self, option, _tolerance(option, getattr(self, option)))
        for option in ("shadow", "emulate", "enabled", "save_failure"):
            setattr(self, option, _switch(option, getattr(self, option)))

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        return cls(**{option.name: arguments[option.name] for option in fields(cls)})

    def policy_at(self, epoch: int) -> Policy:
        started = [first for first in self.schedule if first <= epoch]
        return self.schedule[max(started)] if started else self.policy


def _names(option: str, value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, (str, Mapping)) else [value]
    # YAML reads the name of an nn.Sequential's child as a number.
    if not all(type(item) is int or isinstance(item, str) for item in items):
        raise ValueError(f"{option}={value!r} is not valid. Pass a name or a list of names, as strings.")
    names = (name for item in items for name in _split(item if isinstance(item, str) else str(item)))
    return tuple(dict.fromkeys(names))


def _split(text: str) -> list[str]:
    """At the commas outside a glob's brackets."""
    if listed := re.fullmatch(r"\[([^\[\]]*\*[^\[\]]*)\]", text.strip()):  # A list that YAML could not read.
        text = listed[1]
    return [name.strip() for name in re.split(r",(?![^\[]*\])", text) if name.strip()]


def _number(value: Any) -> float:
    """NaN for what is no number. Plain YAML reads 1e-3 as a string."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def _tolerance(option: str, value: object) -> float | None:
    if value is None:
        return None
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    number = _number(str(value).strip()[:-1]) / 100 if is_percent else _number(value)
    if not number > 0:
        raise ValueError(
            f"{option}={value!r} is not valid. Pass a positive number, such as 0.1 for 10%, or None for the default."
        )
    return number


def _interval(value: object) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if not (_number(value) >= 1 and _number(value).is_integer()):
        raise ValueError(f"check_every_n_steps={value!r} is not valid. Pass 'auto' or a positive integer.")
    return int(_number(value))


def _switch(option: str, value: object) -> bool:
    return bool(value) if value in (True, False) else choose(option, value, ("true", "false")) == "true"


def _schedule(value: object) -> dict[int, Policy]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(_number(key) >= 0 and _number(key).is_integer() for key in value):
        raise ValueError(
            f"schedule={value!r} is not valid. Pass a mapping from epochs, counted from 0, to policies, "
            "such as {0: 'tf32', 90: 'fp32'}."
        )
    return {int(_number(epoch)): as_policy(policy) for epoch, policy in value.items()}
