"""Validation of options that take one of a few words."""

from collections.abc import Iterable
from difflib import get_close_matches


def choose(option: str, value: object, choices: Iterable[str]) -> str:
    """Return the choice that ``value`` spells in any letter case, or raise ``ValueError`` with the valid choices."""
    choices = list(choices)
    word = value.strip().lower() if isinstance(value, str) else ""
    if word in choices:
        return word
    nearest = get_close_matches(word, choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"{option}={value!r} is not valid. Choose from {quoted(choices)}.{hint}")


def quoted(words: Iterable[str]) -> str:
    """Join words in quotes, with commas between them."""
    return ", ".join(map(repr, words))
