"""Precision policies, as plain data."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from ._utils.choices import choose, quoted

PolicyName = Literal["auto", "tf32-train", "tf32", "fp32", "medium", "inherit", "high", "highest", "ieee"]
"""The names of the policies. "high" stands for "tf32", and "highest" and "ieee" for "fp32"."""
MatmulPrecision = Literal["tf32", "fp32", "medium", "inherit", "auto"]
ConvPrecision = Literal["tf32", "fp32", "inherit", "auto"]

SWITCHES = ("matmul", "conv")
_ALIASES = {"high": "tf32", "highest": "fp32", "ieee": "fp32"}


def _word(option: str, value: object, choices: tuple[str, ...]) -> str:
    """Validate one value of a policy, and resolve aliases such as "high" and True."""
    if isinstance(value, bool) and option != "policy":
        return "tf32" if value else "fp32"
    word = choose(option, value, (*choices, *_ALIASES))
    return _ALIASES.get(word, word)


@dataclass(frozen=True)
class Policy:
    """How float32 matmuls and convolutions may be computed.

    Args:
        matmul: "tf32", "fp32", "medium" (TF32 on CUDA, bfloat16 on a CPU), "inherit" (leave as it is) or, for a
            guard, "auto" (TF32 unless the program has itself turned it off).
        conv: "tf32", "fp32", "inherit" or "auto". It covers cuDNN's RNNs too.
        train_only: Whether the policy holds only for the training step and its backward pass. All else then runs
            in FP32.

    Examples:
        >>> from lightning_precision_guard import Policy
        >>> print(Policy(matmul="tf32", conv="fp32"))
        matmul=tf32, conv=fp32
        >>> print(Policy("tf32", "tf32", train_only=True))
        tf32-train
    """

    __module__ = "lightning_precision_guard"  # The name that pickles and configs get.

    # With a bare Literal, LightningCLI would refuse "TF32" and "high", and hide the error that suggests a spelling.
    matmul: MatmulPrecision | str = "inherit"
    conv: ConvPrecision | str = "inherit"
    train_only: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "matmul", _word("matmul", self.matmul, get_args(MatmulPrecision)))
        object.__setattr__(self, "conv", _word("conv", self.conv, get_args(ConvPrecision)))
        if not isinstance(self.train_only, bool):
            raise ValueError(f"train_only={self.train_only!r} is not valid. Pass True or False.")

    def __str__(self) -> str:
        names = [name for name, policy in _GUARD_POLICIES.items() if policy == self]
        if names:
            return names[0]
        text = f"matmul={self.matmul}, conv={self.conv}"
        return f"{text}, in training only" if self.train_only else text


AUTO = Policy("auto", "auto", train_only=True)
TF32 = Policy("tf32", "tf32")
FP32 = Policy("fp32", "fp32")
INHERIT = Policy("inherit", "inherit")
_NAMED = {
    "tf32": TF32,
    "fp32": FP32,
    "tf32-train": Policy("tf32", "tf32", train_only=True),
    "medium": Policy("medium", "tf32"),
    "inherit": INHERIT,
}
_GUARD_POLICIES = {"auto": AUTO, **_NAMED}


def switches_set_to(policy: Policy, *words: str) -> list[str]:
    """Return those of "matmul" and "conv" for which the policy has one of the words."""
    return [switch for switch in SWITCHES if getattr(policy, switch) in words]


def resolve_auto(policy: Policy, turned_off: Collection[str]) -> Policy:
    """Replace each "auto" by "fp32" where the program has turned that switch off, and by "tf32" elsewhere."""
    words: dict[str, Any] = {name: "fp32" if name in turned_off else "tf32" for name in switches_set_to(policy, "auto")}
    return replace(policy, **words)


def without_tf32(policy: Policy) -> Policy:
    """Turn off each switch that the policy turns on. A switch that it inherits stays the program's."""
    words: dict[str, Any] = dict.fromkeys(switches_set_to(policy, "tf32", "medium", "auto"), "fp32")
    return replace(policy, **words)


def as_policy(value: object) -> Policy:
    """Return the policy for a name, a :class:`Policy`, or the mapping that a config file gives for one."""
    if isinstance(value, Policy):
        return value
    if isinstance(value, Mapping):
        keys = (*SWITCHES, "train_only")
        arguments = {choose("a policy's key", key, keys): word for key, word in value.items()}
        return Policy(**arguments)
    _refuse_precision(value, tuple(_GUARD_POLICIES))
    return _GUARD_POLICIES[_word("policy", value, tuple(_GUARD_POLICIES))]


def _refuse_precision(value: object, choices: tuple[str, ...]) -> None:
    """Raise if the value is one of Lightning's words for a precision, which is easily taken for a policy."""
    if re.fullmatch(r"(bf|fp)?(16|64)(-true|-mixed)?|32-true", str(value).lower()):
        raise ValueError(
            f"policy={value!r} is a value for the Trainer's or Fabric's precision=, which stays yours to set. "
            f"The policy is about float32 alone: choose from {quoted(choices)}."
        )


def as_block_policy(value: object) -> Policy:
    """Return the policy for a ``with`` block, and refuse one that needs a guard.

    A block cannot tell a training step from other code.
    """
    names = tuple(name for name, named in _NAMED.items() if not named.train_only)
    if isinstance(value, str) and value.strip().lower().replace("_", "-") not in _GUARD_POLICIES:
        _refuse_precision(value, names)
        value = _word("policy", value, names)  # Its error lists only the choices that a block has.
    policy = as_policy(value)
    if policy.train_only or switches_set_to(policy, "auto"):
        raise ValueError(
            f"policy={value!r} needs a PrecisionGuard or a PrecisionGuardPlugin. Here, choose from {quoted(names)}."
        )
    return policy
