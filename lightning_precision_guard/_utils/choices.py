"""Validation of options that take one of a few words."""

from collections.abc import Iterable
from difflib import get_close_matches


def choose(option: str, value: object, choices: Iterable[str]) -> str:
    """Return the choice that ``value`` spells in any letter case, or raise ``ValueError`` with the valid choices."""
    choices = list(choices)
    word = value.strip().lower() if isinstance(value, str) else ""
    if word in choices:
        return word
    hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(word, choices, n=1))
    raise ValueError(f"{option}={value!r} is not valid. Choose from {quoted(choices)}.{hint}")


def quoted(words: Iterable[str]) -> str:
    return ", ".join(map(repr, words))
