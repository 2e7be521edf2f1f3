"""The guard's options, validated. They may come from Python, YAML, a command line or Hydra."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, get_args

from ._policy import AUTO, Policy, as_policy, without_tf32
from ._report.pin_sources import read_pins
from ._report.records import Pin
from ._utils.choices import choose

StepStage = Literal["train", "validate", "test", "predict"]
Stage = Literal[StepStage, "transfer", "optimizer", "epoch_end"]
Reaction = Literal["auto", "warn", "raise", "fallback", "pin"]


@dataclass(frozen=True)
class Options:
    """The options of a guard, in normalized form. ``PrecisionGuard`` says what they mean."""

    policy: Policy = AUTO
    strict_stages: tuple[Stage, ...] = ()
    strict_modules: tuple[str, ...] = ()
    strict_functions: tuple[str, ...] = ()
    schedule: dict[int, Policy] = field(default_factory=dict)
    shadow: bool = True
    check_every_n_steps: int | Literal["auto"] = "auto"
    loss_tolerance: float | None = None
    grad_tolerance: float | None = None
    metric_tolerance: float | dict[str, float] | None = None
    """Infinity stands for "off"."""
    on_divergence: Reaction = "auto"
    emulate: bool = False
    enabled: bool = True
    save_failure: bool = False
    pins: tuple[Pin, ...] = ()

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "Options":
        """Validate the options among ``arguments``, which may hold other things too."""
        return cls(**{name: parse(name, arguments[name]) for name, parse in _PARSERS.items() if name in arguments})

    def policy_at(self, epoch: int) -> Policy:
        """Return the policy of the latest schedule entry that has started by ``epoch``, or else ``policy``."""
        started = [first for first in self.schedule if first <= epoch]
        return self.schedule[max(started)] if started else self.policy

    @property
    def strict_steps(self) -> tuple[Stage, ...]:
        """The strict stages that have a step. The others are the work around the steps."""
        return tuple(stage for stage in self.strict_stages if stage in get_args(StepStage))

    @property
    def policies(self) -> tuple[Policy, ...]:
        """The policies of all epochs."""
        return (self.policy, *self.schedule.values())

    @property
    def pins_or_falls_back(self) -> bool:
        """Whether a divergence may change the step's code and types, and not only the flags."""
        return self.on_divergence in ("pin", "fallback")

    @property
    def may_cure(self) -> bool:
        """Whether a divergence may change the precision of the run."""
        turns_tf32_on = any(policy != without_tf32(policy) for policy in self.policies)
        return self.pins_or_falls_back or (self.on_divergence == "auto" and self.shadow and turns_tf32_on)

    @property
    def switches_flags(self) -> bool:
        """Whether the flags differ between the parts of one batch, in any epoch."""
        return self.strict_steps != self.strict_stages or any(policy.train_only for policy in self.policies)

    def tolerance_of(self, metric: str) -> float | None:
        """Return the user's tolerance for a logged name: infinity for "off", and None if the user gave none."""
        given = self.metric_tolerance
        if not isinstance(given, dict):
            return given
        # A result with several values names them "<logged name>.<key>".
        names = [metric.rsplit(".", parts)[0] for parts in range(metric.count(".") + 1)]
        exact = [name for name in names if name in given]
        by_glob = [glob for glob in given if any(fnmatchcase(name, glob) for name in names)]
        matches = exact or by_glob
        return given[matches[0]] if matches else None


def _names(option: str, value: object) -> tuple[str, ...]:
    """Parse a name, a list of names or a comma-separated string into names without duplicates."""
    if value is None:
        return ()
    items: list[object] = [value]
    if isinstance(value, Iterable) and not isinstance(value, (str, Mapping)):
        items = list(value)
    # YAML reads the name of an nn.Sequential's child as a number.
    if not all(type(item) is int or isinstance(item, str) for item in items):
        raise ValueError(f"{option}={value!r} is not valid. Pass a name or a list of names, as strings.")
    names = (name for item in items for name in _split(item if isinstance(item, str) else str(item)))
    return tuple(dict.fromkeys(names))


def _split(text: str) -> list[str]:
    """Split a string at the commas that are outside a glob's brackets."""
    if listed := re.fullmatch(r"\[([^\[\]]*\*[^\[\]]*)\]", text.strip()):  # A list that YAML left as text.
        text = listed[1]
    return [name.strip() for name in re.split(r",(?![^\[]*\])", text) if name.strip()]


def _number(value: Any) -> float:
    """Convert a value to a float, or to NaN if it is no number. Strings count, as plain YAML reads 1e-3 as one."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def _tolerance(option: str, value: object, otherwise: str = "None for the default") -> float:
    """Parse a positive number or a percentage. ``otherwise`` names the other valid values in the error."""
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    number = _number(str(value).strip()[:-1]) / 100 if is_percent else _number(value)
    if not number > 0:
        raise ValueError(
            f"{option}={value!r} is not valid. Pass a positive number, such as 0.1 for 10%, or {otherwise}."
        )
    return number


def _tolerance_or_off(option: str, value: object, otherwise: str) -> float:
    """Parse a tolerance, with infinity for "off". False counts as "off", since plain YAML reads it that way."""
    is_off = value is False or (isinstance(value, str) and value.strip().lower() == "off")
    return math.inf if is_off else _tolerance(option, value, otherwise)


def _optional_tolerance(option: str, value: object) -> float | None:
    return None if value is None else _tolerance(option, value)


def _metric_tolerance(option: str, value: object) -> float | dict[str, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        mapping = "a mapping from names or globs to either, such as {'val_ece': 'off', '*_loss': 0.02}"
        return _tolerance_or_off(option, value, f"'off', or {mapping}, or None for the default")
    for name in value:
        if not (type(name) is int or isinstance(name, str)):
            raise ValueError(f"{option} has the key {name!r}, which is not valid. Pass names or globs, as strings.")
    return {str(name): _tolerance_or_off(f"{option}[{name!r}]", item, "'off'") for name, item in value.items()}


def _interval(option: str, value: object) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if not _is_whole_number(value, least=1):
        raise ValueError(f"check_every_n_steps={value!r} is not valid. Pass 'auto' or a positive integer.")
    return int(_number(value))


def _switch(option: str, value: object) -> bool:
    if value in ("0", "1"):
        return value == "1"
    if value in (True, False):
        return bool(value)
    return choose(option, value, ("true", "false")) == "true"


def _is_whole_number(value: object, least: int) -> bool:
    number = _number(value)
    return number >= least and number.is_integer()


def _schedule(option: str, value: object) -> dict[int, Policy]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(_is_whole_number(epoch, least=0) for epoch in value):
        raise ValueError(
            f"schedule={value!r} is not valid. Pass a mapping from epochs, counted from 0, to policies, "
            "such as {0: 'tf32', 90: 'fp32'}."
        )
    return {int(_number(epoch)): as_policy(policy) for epoch, policy in value.items()}


def _stages(option: str, value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(choose(option, stage, get_args(Stage)) for stage in _names(option, value)))


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "policy": lambda option, value: as_policy(value),
    "strict_stages": _stages,
    "strict_modules": _names,
    "strict_functions": _names,
    "pins": lambda option, value: () if value is None else tuple(read_pins(value)),
    "schedule": _schedule,
    "check_every_n_steps": _interval,
    "on_divergence": lambda option, value: choose(option, value, get_args(Reaction)),
    "loss_tolerance": _optional_tolerance,
    "grad_tolerance": _optional_tolerance,
    "metric_tolerance": _metric_tolerance,
    "shadow": _switch,
    "emulate": _switch,
    "enabled": _switch,
    "save_failure": _switch,
}
