"""Reads the names of what to compare, such as "tf32", "bf16-mixed" or "tf32-train+pins"."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from ..._policy import _ALIASES, _NAMED, FP32, Policy, as_policy
from ..._utils.choices import choose

CandidateName = Literal["fp32", "tf32", "medium", "tf32-train", "inherit", "bf16-mixed", "16-mixed"]
"""The names of what can be compared. Each may end in "+pins" or "+nopins"."""

_MIXED = ("bf16-mixed", "16-mixed")
_BOTH_WAYS = (*_MIXED, "tf32-train")
_FLOAT32 = "32-true"


@dataclass(frozen=True)
class Candidate:
    """One way to train, and one row of the table."""

    policy: Policy
    precision: str | None = None
    """The Trainer's ``precision``. None keeps the user's."""
    pinned: bool = False

    @property
    def is_mixed(self) -> bool:
        return self.precision in _MIXED

    @property
    def unpinned(self) -> "Candidate":
        return replace(self, pinned=False)

    def __str__(self) -> str:
        name = str(self.precision if self.is_mixed else self.policy)
        return f"{name}+pins" if self.pinned else name


def read_candidates(names: str | Policy | Iterable[str | Policy]) -> list[Candidate]:
    """Return the FP32 baseline, and then the candidates that ``names`` ask for, each once."""
    found = [Candidate(FP32)]
    for name in [names] if isinstance(names, str | Policy) else names:
        if not isinstance(name, str):
            found.append(Candidate(as_policy(name)))
            continue
        word, plus, ending = name.partition("+")
        word = choose("policy", word, (*_NAMED, *_MIXED, *_ALIASES))
        # What autocast leaves in float32 stays exact, so that the row shows the 16-bit type alone.
        plain = Candidate(FP32, word) if word in _MIXED else Candidate(as_policy(word))
        if plus:
            whole = choose("policy", f"{word}+{ending.strip()}", (f"{word}+pins", f"{word}+nopins"))
            ways = [whole.endswith("+pins")]
        else:
            ways = [False, True] if word in _BOTH_WAYS else [False]
        if plain == found[0] and any(ways):
            raise ValueError(f"policy={name!r} is not valid. FP32 is the baseline, and takes no pins.")
        found += [replace(plain, pinned=pinned) for pinned in ways]
    if any(candidate.is_mixed for candidate in found):  # The baseline must not keep the user's precision.
        found = [replace(candidate, precision=candidate.precision or _FLOAT32) for candidate in found]
    return list(dict.fromkeys(found))
