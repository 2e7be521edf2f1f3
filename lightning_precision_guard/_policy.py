"""Precision policies, as plain data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ._utils.choices import choose, quoted

_ALIASES = {"high": "tf32", "highest": "fp32", "ieee": "fp32"}


def _word(option: str, value: object, choices: tuple[str, ...]) -> str:
    if isinstance(value, bool) and option != "policy":
        return "tf32" if value else "fp32"
    word = choose(option, value, (*choices, *_ALIASES))
    return _ALIASES.get(word, word)


@dataclass(frozen=True)
class Policy:
    """How float32 matmuls and convolutions may be computed.

    Args:
        matmul: "tf32", "fp32", "medium" (TF32 on CUDA, bfloat16 on a CPU) or "inherit" (leave as it is).
        conv: "tf32", "fp32" or "inherit". It covers cuDNN's RNNs too.
        train_only: Whether it holds only for the training step and its backward pass. All else then runs in FP32.
    """

    matmul: str = "inherit"
    conv: str = "inherit"
    train_only: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "matmul", _word("matmul", self.matmul, ("tf32", "fp32", "medium", "inherit")))
        object.__setattr__(self, "conv", _word("conv", self.conv, ("tf32", "fp32", "inherit")))
        if not isinstance(self.train_only, bool):
            raise ValueError(f"train_only={self.train_only!r} is not valid. Pass True or False.")

    def __str__(self) -> str:
        names = [name for name, policy in _NAMED.items() if policy == self]
        return names[0] if names else f"matmul={self.matmul}, conv={self.conv}" + ", in training only" * self.train_only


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


def as_policy(value: object) -> Policy:
    """The policy for a name, a :class:`Policy`, or the mapping that a config file gives for one."""
    if isinstance(value, Policy):
        return value
    if isinstance(value, Mapping):
        return Policy(
            **{choose("a policy's key", key, ("matmul", "conv", "train_only")): word for key, word in value.items()}
        )
    if re.fullmatch(r"(bf|fp)?(16|64)(-true|-mixed)?|32-true", str(value).lower()):
        raise ValueError(
            f"policy={value!r} is a value for the Trainer's or Fabric's precision=, which stays yours to set. "
            f"The policy is about float32 alone: choose from {quoted(_NAMED)}."
        )
    return _NAMED[_word("policy", value, tuple(_NAMED))]


def as_block_policy(value: object) -> Policy:
    """The policy for a ``with`` block, which does not know a training step from other code."""
    if (policy := as_policy(value)).train_only:
        raise ValueError(
            f"policy={value!r} needs a PrecisionGuard or a PrecisionGuardPlugin. Here, choose from "
            f"{quoted(name for name, named in _NAMED.items() if not named.train_only)}."
        )
    return policy
